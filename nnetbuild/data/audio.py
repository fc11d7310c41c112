"""Reading audio from a file, a pipe, an archive or a shard, through libsndfile or FFmpeg."""

import io
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile
import soxr

from nnetbuild.arrays import Array
from nnetbuild.data.audio_containers import TRUNCATED, Parts, irregular_parts, read_archived
from nnetbuild.data.media import as_wav, container_of
from nnetbuild.data.shards.sets import Member
from nnetbuild.data.utterances import Audio
from nnetbuild.errors import InputError, located
from nnetbuild.io.streams import is_command, open_file, open_input

log = logging.getLogger(__name__)

FULL_SCALE = 32768  # Kaldi's features are of 16-bit sample values.
_LONGEST_OVERSHOOT = 0.5  # Seconds that a segment may run past its recording, as in Kaldi.
_LOWEST_RATE, _HIGHEST_RATE = 1000, 1_000_000  # Hz.
_SPHERE_HEADER_BYTES = 1024
_BLOCK_SAMPLES = 1 << 20
_UNKNOWN_SIZE = 0x7FFF0000  # And above: what programs write when they cannot go back to the header.

_Source = Path | str | Member
_Mix = Callable[[Array], Array]  # Takes what is wanted from a block, (samples, channels).


class AudioReader:
    """Reads audio. It keeps what is costly to get again, as a recording's segments come together.

    That is the last output of a command or a pipe, and the last recording that was decoded whole.
    """

    def __init__(self) -> None:
        self._last_output: dict[_Source, bytes] = {}
        self._last_decoded: dict[_Source, tuple[Array, int]] = {}
        self._regular: set[_Source] = set()  # Recordings whose segments libsndfile can find.

    def read(self, audio: Audio, default_channel: int | None = None) -> tuple[Array, int]:
        """Return the samples, (samples,), on the scale of 16 bits, and their rate in Hz.

        They are of the audio's channel, or else of `default_channel`, or else the channels' mean.
        """
        channel = default_channel if audio.channel is None else audio.channel
        return self._read(audio, partial(_one_channel, channel=channel))

    def read_channels(self, audio: Audio) -> tuple[Array, int]:
        """As `read`, but return (samples, channels): all of them, unless the audio names one."""
        if audio.channel is None:
            return self._read(audio, lambda block: block)
        samples, rate = self.read(audio)
        return samples[:, np.newaxis], rate

    def seconds(self, audio: Audio) -> float:
        """Return how long the audio lasts, without decoding it if its header can be believed."""
        self.read(replace(audio, end=audio.start))  # This finds out, and checks the file.
        if audio.source in self._last_decoded:
            samples, rate = self._last_decoded[audio.source]
            whole = len(samples) / rate
        else:
            with self._open(audio.source) as stream, soundfile.SoundFile(stream) as file:
                _warn_if_truncated(file, b"", audio.source)
                whole = file.frames / file.samplerate
        return min(whole, audio.end or whole) - audio.start

    def encoded(self, audio: Audio) -> bytes:
        """Return the bytes of the file that holds the whole recording."""
        with self._open(audio.source) as file:
            return file.read()

    def _read(self, audio: Audio, mix: _Mix) -> tuple[Array, int]:
        try:
            with located(audio.source):
                samples, rate = self._decode(audio, mix)
        except soundfile.LibsndfileError as error:
            raise InputError(
                f"{audio.source} is not readable audio: {error.error_string}"
            ) from None
        except InputError as error:
            raise InputError(str(error)) from None  # So that the caller adds the utterance.
        if not np.isfinite(samples).all():
            raise InputError(f"{audio.source} holds NaN or infinity")
        return samples * FULL_SCALE, rate

    def _decode(self, audio: Audio, mix: _Mix) -> tuple[Array, int]:
        """Return the samples, on a scale of -1 to 1, and their rate."""
        source = audio.source
        if source not in self._last_decoded:
            with self._open(source) as file:
                parts = None if source in self._regular else irregular_parts(file)
                if parts is None:
                    if audio.end is not None:
                        self._regular.add(source)
                    return _decode_regular(file, audio, mix)
            self._last_decoded = {source: _decode_parts(parts, source)}
        samples, rate = self._last_decoded[source]
        first, end = _sample_range(audio, len(samples), rate)
        return mix(samples[first:end]), rate

    @contextmanager
    def _open(self, source: _Source) -> Iterator[BinaryIO]:
        """Yield the file of a whole recording, which is seekable."""
        if source in self._last_output:
            output = self._last_output[source]
        elif isinstance(source, Member):
            output = source.read()
        elif isinstance(source, str):
            with open_input(source) as stream:
                output = stream.read() if is_command(source) else read_archived(stream)
        else:
            with open_file(source) as file:
                if not file.seekable():
                    output = file.read()
                elif container := container_of(file):
                    output = as_wav(file, container)
                else:
                    yield file
                    return
        if container := container_of(io.BytesIO(output)):
            output = as_wav(io.BytesIO(output), container)
        self._last_output = {source: output}  # Only once a command is known to have succeeded.
        yield io.BytesIO(output)


def check_sample_rate(rate: float) -> None:
    """Refuse a rate, in Hz, that no recording of speech has. Resampling it could fill memory."""
    if not _LOWEST_RATE <= rate <= _HIGHEST_RATE:
        raise InputError(
            f"the sample rate is given as {rate} Hz, but must be from {_LOWEST_RATE} to "
            f"{_HIGHEST_RATE} Hz"
        )


def _one_channel(block: Array, channel: int | None) -> Array:
    """Return a channel of a block, (samples, channels), or for None their mean."""
    if channel is None:
        mean: Array = block.mean(axis=1)
        return mean
    if channel >= block.shape[1]:
        raise InputError(f"there is no channel {channel}: it has {block.shape[1]}, counted from 0")
    return block[:, channel]


def _decode_regular(stream: BinaryIO, audio: Audio, mix: _Mix) -> tuple[Array, int]:
    """Decode only the wanted stretch of a recording's file."""
    stream.seek(0)
    head = stream.read(_SPHERE_HEADER_BYTES)
    if head.startswith(b"NIST") and b"shorten" in head:
        raise InputError(
            "this is SPHERE compressed with shorten; convert it, or give "
            "'sph2pipe -f wav FILE |' in wav.scp"
        )
    stream.seek(0)
    with soundfile.SoundFile(stream) as file:
        check_sample_rate(file.samplerate)
        if audio.end is None:
            _warn_if_truncated(file, head, audio.source)
        first, end = _sample_range(audio, file.frames, file.samplerate)
        skipped = file.seek(first) if first and file.seekable() else 0  # GSM, for one, cannot.
        return _read_blocks(file, end - skipped, mix)[first - skipped :], file.samplerate


class _ForwardFile(soundfile.SoundFile):  # type: ignore[misc]
    """A file that is only read forward. Others seek after each read, which needs a known length."""

    def seekable(self) -> bool:
        return False


def _decode_parts(parts: Parts, source: _Source) -> tuple[Array, int]:
    """Return all of a recording, (samples, channels), at the highest rate of its parts."""
    if parts.warning:
        log.warning("%s %s", source, parts.warning)
    decoded = []
    for content in parts.files:
        with _ForwardFile(io.BytesIO(content)) as file:
            check_sample_rate(file.samplerate)
            _warn_if_truncated(file, b"", source)
            decoded.append((_read_blocks(file, file.frames, lambda block: block), file.samplerate))
    highest_rate = max(rate for _, rate in decoded)
    channels = max(samples.shape[1] for samples, _ in decoded)
    alike = []
    for samples, rate in decoded:
        if samples.shape[1] not in (1, channels):
            raise InputError(f"it joins recordings of {samples.shape[1]} and {channels} channels")
        resampled = samples if rate == highest_rate else soxr.resample(samples, rate, highest_rate)
        alike.append(np.broadcast_to(resampled, (len(resampled), channels)))
    return np.concatenate(alike), highest_rate


def _sample_range(audio: Audio, length: int, rate: int) -> tuple[int, int]:
    """Return the audio's first sample and the one after its last, in a recording of `length`."""
    duration = length / rate
    if audio.start > duration or (audio.end or 0) > duration + _LONGEST_OVERSHOOT:
        raise InputError(f"the segment goes past the end, at {duration:.2f} s")
    return round(audio.start * rate), length if audio.end is None else round(audio.end * rate)


def _read_blocks(file: soundfile.SoundFile, count: int, mix: _Mix) -> Array:
    """Read up to `count` samples, in blocks, since a damaged header can promise any length."""
    blocks = [mix(np.zeros((0, file.channels), np.float32))]
    while count > 0:
        block = file.read(min(count, _BLOCK_SAMPLES), "float32", always_2d=True)
        if not len(block):
            break
        blocks.append(mix(block))
        count -= len(block)
    return np.concatenate(blocks)


def _warn_if_truncated(file: soundfile.SoundFile, head: bytes, source: _Source) -> None:
    is_from_command = isinstance(source, str) and is_command(source)  # It cannot know the length.
    if not is_from_command and _is_truncated(file, head):
        log.warning("%s %s", source, TRUNCATED)


def _is_truncated(file: soundfile.SoundFile, head: bytes) -> bool:
    """Say whether a file is shorter than its header says. libsndfile tells only in its notes."""
    if file.format == "NIST":
        sample_count = re.search(rb"sample_count -i (\d+)", head)
        return bool(sample_count and int(sample_count[1]) > file.frames)
    if sizes := re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", file.extra_info):
        stated, actual = map(int, sizes.groups())
        return actual < stated < _UNKNOWN_SIZE
    return "lacks an end-of-stream bit" in file.extra_info
