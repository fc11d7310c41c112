"""An utterance's audio or features as the bytes of a file, without loss."""

import io
import struct
from typing import NamedTuple

import numpy as np
import soundfile

from nnetbuild.arrays import Array
from nnetbuild.data.audio import FULL_SCALE, AudioReader
from nnetbuild.data.audio_containers import irregular_parts
from nnetbuild.data.utterances import Audio, Utterance
from nnetbuild.io.compressed import COMPRESSED_KINDS, HEADER_FORMAT, CompressedHeader, payload_size
from nnetbuild.io.reader import Reader
from nnetbuild.io.streams import open_input
from nnetbuild.io.tables import entry_file
from nnetbuild.io.writer import Writer

_SUFFIXES = {"WAVEX": "wav", "RF64": "wav", "NIST": "sph"}  # Otherwise libsndfile's own name.
_WAV_FLOAT_FORMAT = 3


class Packed(NamedTuple):
    """The bytes of an utterance's file in a shard, and the suffix of its name."""

    data: bytes
    suffix: str
    duration: float  # Seconds of audio, or frames of features.


def pack_audio(audio: Audio, reader: AudioReader) -> Packed:
    """Return a whole recording's own bytes, or a file of just a segment or a channel."""
    samples, rate = reader.read_channels(audio)
    if audio.start or audio.end is not None or audio.channel is not None:
        data = _flac(samples, rate) or _float_wav(samples, rate)
    else:
        data = reader.encoded(audio)
    parts = irregular_parts(io.BytesIO(data))
    with soundfile.SoundFile(io.BytesIO(parts.files[0] if parts else data)) as file:
        suffix = _SUFFIXES.get(file.format, file.format.lower())
    return Packed(data, suffix, len(samples) / rate)


def _flac(samples: Array, rate: int) -> bytes | None:
    """Return a FLAC file of 16 bits, or None if that cannot hold the samples exactly."""
    integers = samples.clip(-FULL_SCALE, FULL_SCALE - 1).astype(np.int16)
    if not len(samples) or not np.array_equal(integers, samples):
        return None
    file = io.BytesIO()
    try:
        soundfile.write(file, integers, rate, "PCM_16", format="FLAC")
    except soundfile.LibsndfileError:  # FLAC does not take every rate.
        return None
    return file.getvalue()


def _float_wav(samples: Array, rate: int) -> bytes:
    """Return a WAV file of floats. libsndfile would write the time of day into it."""
    values = (samples / FULL_SCALE).astype("<f4")
    channels = samples.shape[1]
    frame_bytes = channels * values.itemsize
    bits = 8 * values.itemsize
    # After the rate come the bytes in a second, the bytes in a frame and the bits in a sample.
    layout = struct.pack(
        "<HHIIHH", _WAV_FLOAT_FORMAT, channels, rate, rate * frame_bytes, frame_bytes, bits
    )
    chunks = _riff_chunk(b"fmt ", layout) + _riff_chunk(b"data", values.tobytes())
    return _riff_chunk(b"RIFF", b"WAVE" + chunks)


def _riff_chunk(name: bytes, content: bytes) -> bytes:
    return name + struct.pack("<I", len(content)) + content


def pack_features(utterance: Utterance, features: Array) -> Packed:
    """Return the utterance's features, (frames, dim), as one of Kaldi's binary matrices.

    One that Kaldi compressed stays so, since as floats it would be four times the size.
    """
    if utterance.member:
        return Packed(utterance.member.read(), "mat", len(features))
    file = io.BytesIO()
    writer = Writer(file, binary=True)
    writer.start_object()
    if compressed := _read_if_compressed(utterance.features or ""):
        writer.raw(compressed)
    else:
        writer.matrix(features)
    return Packed(file.getvalue(), "mat", len(features))


def _read_if_compressed(entry: str) -> bytes | None:
    """Return the bytes that an scp entry points to, if they are a whole compressed matrix."""
    has_range = entry.endswith("]")
    is_in_file = entry != "-" and entry_file(entry) is not None
    if has_range or not is_in_file:
        return None
    with open_input(entry) as stream:
        reader = Reader(stream, entry)
        reader.start_object()
        if not reader.binary:
            return None
        kind = reader.token()
        if kind not in COMPRESSED_KINDS:
            return None
        header = CompressedHeader(*HEADER_FORMAT.unpack(reader.peek(HEADER_FORMAT.size)))
        size = HEADER_FORMAT.size + payload_size(kind, header.rows, header.columns)
        return f"{kind} ".encode() + reader.take(size)
