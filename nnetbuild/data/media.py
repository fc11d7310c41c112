"""The sound of M4A files, video and the like, which FFmpeg decodes through PyAV."""

import io
import re
from contextlib import ExitStack
from typing import BinaryIO

import numpy as np
import soundfile

from nnetbuild.errors import InputError

# FFmpeg's name for each container, and how it begins. FFmpeg is never left to guess, since it
# also takes playlists, and opens whatever they name.
_CONTAINERS = {
    "mp4": rb"....(ftyp|moov|mdat|wide)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI ",
    "asf": rb"\x30\x26\xb2\x75",
    "mpeg": rb"\x00\x00\x01\xba",
    "aac": rb"\xff[\xf0\xf1\xf8\xf9]",
    "amr": rb"#!AMR",
}
_HEAD_BYTES = 12


def container_of(file: BinaryIO) -> str | None:
    """Return the kind of container that a seekable file is, if it is one that needs FFmpeg."""
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    return next((name for name, start in _CONTAINERS.items() if re.match(start, head, re.S)), None)


def as_wav(file: BinaryIO, container: str) -> bytes:
    """Return a container's first sound track as a WAV file of 16 bits, of any length."""
    try:
        import av
    except ImportError:
        raise InputError("M4A and video need PyAV: pip install 'nnetbuild[media]'") from None
    wav = io.BytesIO()
    try:
        with ExitStack() as stack:
            source = stack.enter_context(av.open(file, "r", format=container))
            if not source.streams.audio or not source.streams.audio[0].codec_context:
                raise InputError("there is no sound track")
            track = source.streams.audio[0]
            rate, channels = track.rate, track.channels
            output = stack.enter_context(
                soundfile.SoundFile(wav, "w", rate, channels, "PCM_16", format="RF64")
            )
            # Subtitles count from the start of the picture, which may come before the sound.
            start = (track.start_time or 0) * (track.time_base or 0)
            delay = start - (source.start_time or 0) / av.time_base
            output.write(np.zeros((round(max(delay, 0) * rate), channels), np.int16))
            converter = av.AudioResampler("s16", track.layout, rate)
            for frame in source.decode(track):
                for converted in converter.resample(frame):
                    output.write(converted.to_ndarray().reshape(-1, channels))
    except (av.FFmpegError, ValueError) as error:
        problem = error.strerror if isinstance(error, av.FFmpegError) else error
        raise InputError(f"this is not readable audio: {problem}") from None
    return wav.getvalue()
