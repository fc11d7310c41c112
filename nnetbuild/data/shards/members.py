"""An utterance's audio or features as the bytes of a file, without loss."""

import io
import struct
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import soundfile

from nnetbuild.arrays import Array
from nnetbuild.data.audio import FULL_SCALE, AudioReader
from nnetbuild.data.corpus import Audio, Utterance
from nnetbuild.io.compressed import COMPRESSED_KINDS, payload_size
from nnetbuild.io.reader import Reader
from nnetbuild.io.streams import open_input
from nnetbuild.io.tables import entry_file
from nnetbuild.io.writer import Writer


class Packed(NamedTuple):
    data: bytes
    suffix: str
    duration: float


def pack_audio(audio: Audio, reader: AudioReader) -> Packed:
    """A whole recording keeps its bytes. A segment is stored as the samples that it gives."""
    samples, rate = reader.read(audio)
    if audio.start or audio.end is not None:
        data = _flac(samples, rate) or _float_wav(samples, rate)
    else:
        data = reader.encoded(audio)
    with soundfile.SoundFile(io.BytesIO(data)) as file:
        suffix = {"WAVEX": "wav", "NIST": "sph"}.get(file.format, file.format.lower())
    return Packed(data, suffix, len(samples) / rate)


def _flac(samples: Array, rate: int) -> bytes | None:
    whole = samples.clip(-FULL_SCALE, FULL_SCALE - 1).astype(np.int16)
    if len(samples) and np.array_equal(whole, samples):
        with suppress(soundfile.LibsndfileError):  # FLAC does not take every rate.
            soundfile.write(out := io.BytesIO(), whole, rate, "PCM_16", format="FLAC")
            return out.getvalue()
    return None


def _float_wav(samples: Array, rate: int) -> bytes:
    """libsndfile would write the time of day into it."""
    data = (samples / FULL_SCALE).astype("<f4").tobytes()
    layout = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, rate, 4 * rate, 4, 32)
    riff = struct.pack("<4sI4s", b"RIFF", 36 + len(data), b"WAVE")
    return riff + layout + struct.pack("<4sI", b"data", len(data)) + data


def pack_features(utterance: Utterance, features: Array) -> Packed:
    if utterance.member:
        return Packed(utterance.member.read(), "mat", len(features))
    writer = Writer(out := io.BytesIO(), binary=True)
    writer.start_object()
    if compressed := _compressed(utterance.features or ""):
        writer.raw(compressed)
    else:
        writer.matrix(features)
    return Packed(out.getvalue(), "mat", len(features))


def _compressed(entry: str) -> bytes | None:
    """A matrix that Kaldi compressed would be four times the size as floats."""
    if entry.endswith("]") or entry == "-" or not entry_file(entry):
        return None
    with open_input(entry) as stream:
        reader = Reader(stream, entry)
        reader.start_object()
        if not reader.binary or (kind := reader.token()) not in COMPRESSED_KINDS:
            return None
        rows, columns = struct.unpack("<8xII", reader.peek(16))
        return f"{kind} ".encode() + reader.take(16 + payload_size(kind, rows, columns))
