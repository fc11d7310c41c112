"""Reading audio."""

import io
import logging
import re
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Audio
from nnetbuild.data.shards.sets import Member
from nnetbuild.errors import InputError
from nnetbuild.io.streams import open_file, open_input

log = logging.getLogger(__name__)

FULL_SCALE = 32768  # Kaldi's features are of 16-bit sample values.
_LONGEST_OVERSHOOT = 0.5  # Seconds that a segment may run past its recording, as in Kaldi.
_SPHERE_HEADER = 1024
_BLOCK = 1 << 20
_UNKNOWN_SIZE = 0x7FFF0000  # And above: what programs write when they cannot go back to the header.


class AudioReader:
    """Keeps the last command's output, since its segments usually come one after another."""

    def __init__(self) -> None:
        self._command, self._output = "", b""

    def read(self, audio: Audio) -> tuple[Array, int]:
        """Mono samples and their rate. Channels are averaged."""
        try:
            if isinstance(audio.source, Path):
                with open_file(audio.source) as file:
                    return _decode(file, audio)
            return _decode(io.BytesIO(self.encoded(audio)), audio)
        except soundfile.LibsndfileError as error:
            raise InputError(
                f"{audio.source} is not readable audio: {error.error_string}"
            ) from None
        except InputError as error:
            raise InputError(str(error)) from None  # So that the caller adds the utterance.

    def encoded(self, audio: Audio) -> bytes:
        """The whole recording, as a file."""
        if isinstance(audio.source, Member):
            return audio.source.read()
        if isinstance(audio.source, Path):
            with open_file(audio.source) as file:
                return file.read()
        if audio.source != self._command:
            with open_input(audio.source) as stream:
                output = stream.read()
            self._command, self._output = audio.source, output
        return self._output


def _decode(stream: BinaryIO, audio: Audio) -> tuple[Array, int]:
    head = stream.read(_SPHERE_HEADER) if stream.seekable() else b""
    if head.startswith(b"NIST") and b"shorten" in head:
        raise InputError(
            f"{audio.source} is SPHERE compressed with shorten; convert it, or give "
            "'sph2pipe -f wav FILE |' in wav.scp"
        )
    if head:
        stream.seek(0)
    with soundfile.SoundFile(stream) as file:
        if audio.end is None and not isinstance(audio.source, str) and _is_cut(file, head):
            log.warning("%s is truncated: it holds less than its header says", audio.source)
        rate, duration = file.samplerate, file.frames / file.samplerate
        if audio.start > duration or (audio.end or 0) > duration + _LONGEST_OVERSHOOT:
            raise InputError(
                f"the segment goes past the end of {audio.source}, at {duration:.2f} s"
            )
        first = round(audio.start * rate)
        end = file.frames if audio.end is None else round(audio.end * rate)
        skipped = file.seek(first) if first and file.seekable() else 0  # GSM, for one, cannot.
        samples = _mono(file, end - skipped)[first - skipped :] * FULL_SCALE
    if not np.isfinite(samples).all():
        raise InputError(f"{audio.source} holds NaN or infinity")
    return samples, rate


def _mono(file: soundfile.SoundFile, count: int) -> Array:
    """In blocks, since a damaged header can promise any length."""
    blocks = [np.zeros(0, np.float32)]
    while count > 0 and len(block := file.read(min(count, _BLOCK), "float32", always_2d=True)):
        blocks.append(block.mean(axis=1))
        count -= len(block)
    return np.concatenate(blocks)


def _is_cut(file: soundfile.SoundFile, head: bytes) -> bool:
    """libsndfile reads what there is, and says so only in its notes."""
    if file.format == "NIST":
        stated = re.search(rb"sample_count -i (\d+)", head)
        return bool(stated and int(stated[1]) > file.frames)
    if sizes := re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", file.extra_info):
        return int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE
    return "lacks an end-of-stream bit" in file.extra_info
