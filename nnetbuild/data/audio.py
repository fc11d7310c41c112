"""Reading audio from a file, a command or a shard, in any format that libsndfile knows."""

import io
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile

from nnetbuild.arrays import Array
from nnetbuild.data.shards.sets import Member
from nnetbuild.data.utterances import Audio
from nnetbuild.errors import InputError, located
from nnetbuild.io.streams import open_file, open_input

log = logging.getLogger(__name__)

FULL_SCALE = 32768  # Kaldi's features are of 16-bit sample values.
_LONGEST_OVERSHOOT = 0.5  # Seconds that a segment may run past its recording, as in Kaldi.
_LOWEST_RATE, _HIGHEST_RATE = 1000, 1_000_000  # Hz.
_SPHERE_HEADER_BYTES = 1024
_BLOCK_SAMPLES = 1 << 20
_UNKNOWN_SIZE = 0x7FFF0000  # And above: what programs write when they cannot go back to the header.


class AudioReader:
    """Reads audio. It keeps the last command's output, whose segments usually come together."""

    def __init__(self) -> None:
        self._last_command = ""
        self._last_output = b""

    def read(self, audio: Audio, default_channel: int | None = None) -> tuple[Array, int]:
        """Return the samples, (samples,), on the scale of 16 bits, and their rate in Hz.

        They are of the audio's channel, or else of `default_channel`, or else the channels' mean.
        """
        if audio.channel is None:
            audio = replace(audio, channel=default_channel)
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
        """Return the bytes of the file that holds the whole recording."""
        if isinstance(audio.source, Member):
            return audio.source.read()
        if isinstance(audio.source, Path):
            with open_file(audio.source) as file:
                return file.read()
        if audio.source != self._last_command:
            with open_input(audio.source) as stream:
                output = stream.read()
            # Only once the command is known to have succeeded.
            self._last_command = audio.source
            self._last_output = output
        return self._last_output


def check_sample_rate(rate: float) -> None:
    """Refuse a rate, in Hz, that no recording of speech has. Resampling it could fill memory."""
    if not _LOWEST_RATE <= rate <= _HIGHEST_RATE:
        raise InputError(
            f"the sample rate is given as {rate} Hz, but must be from {_LOWEST_RATE} to "
            f"{_HIGHEST_RATE} Hz"
        )


def _decode(stream: BinaryIO, audio: Audio) -> tuple[Array, int]:
    """Return the samples of `audio` and their rate, from the file of its whole recording."""
    head = stream.read(_SPHERE_HEADER_BYTES) if stream.seekable() else b""
    if head.startswith(b"NIST") and b"shorten" in head:
        raise InputError(
            f"{audio.source} is SPHERE compressed with shorten; convert it, or give "
            "'sph2pipe -f wav FILE |' in wav.scp"
        )
    if head:
        stream.seek(0)
    with soundfile.SoundFile(stream) as file:
        is_command = isinstance(audio.source, str)  # Its header cannot know the length.
        if audio.end is None and not is_command and _is_truncated(file, head):
            log.warning("%s is truncated: it holds less than its header says", audio.source)
        if audio.channel is not None and audio.channel >= file.channels:
            raise InputError(f"{audio.source} has no channel {audio.channel}")
        rate = file.samplerate
        with located(audio.source):
            check_sample_rate(rate)
        samples = _read_segment(file, audio) * FULL_SCALE
    if not np.isfinite(samples).all():
        raise InputError(f"{audio.source} holds NaN or infinity")
    return samples, rate


def _read_segment(file: soundfile.SoundFile, audio: Audio) -> Array:
    """Return the samples from `audio.start` to `audio.end`, on a scale of -1 to 1."""
    duration = file.frames / file.samplerate
    if audio.start > duration or (audio.end or 0) > duration + _LONGEST_OVERSHOOT:
        raise InputError(f"the segment goes past the end of {audio.source}, at {duration:.2f} s")
    first = round(audio.start * file.samplerate)
    end = file.frames if audio.end is None else round(audio.end * file.samplerate)
    skipped = file.seek(first) if first and file.seekable() else 0  # GSM, for one, cannot.
    return _read_mono(file, end - skipped, audio.channel)[first - skipped :]


def _read_mono(file: soundfile.SoundFile, count: int, channel: int | None) -> Array:
    """Read up to `count` samples, in blocks, since a damaged header can promise any length."""
    blocks = [np.zeros(0, np.float32)]
    while count > 0:
        block = file.read(min(count, _BLOCK_SAMPLES), "float32", always_2d=True)
        if not len(block):
            break
        blocks.append(block.mean(axis=1) if channel is None else block[:, channel])
        count -= len(block)
    return np.concatenate(blocks)


def _is_truncated(file: soundfile.SoundFile, head: bytes) -> bool:
    """Say whether a file is shorter than its header says. libsndfile tells only in its notes."""
    if file.format == "NIST":
        sample_count = re.search(rb"sample_count -i (\d+)", head)
        return bool(sample_count and int(sample_count[1]) > file.frames)
    if sizes := re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", file.extra_info):
        stated, actual = map(int, sizes.groups())
        return actual < stated < _UNKNOWN_SIZE
    return "lacks an end-of-stream bit" in file.extra_info
