"""Audio files that hold more or less than their headers say, which libsndfile would misread.

They were joined with `cat`, cut short, or written by a program that never finished the header.
"""

import io
import os
import re
import struct
from itertools import pairwise
from typing import BinaryIO, NamedTuple

import soundfile

from nnetbuild.data import mp3_frames
from nnetbuild.errors import InputError

TRUNCATED = "is truncated: it holds less than its header says"

_CHUNK_HEADER = struct.Struct("<4sI")  # A name, and the size of what follows.
_WAV_HEADER_BYTES = 12
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_TO_THE_END = b"\xff\xff\xff\xff"  # As a chunk's size.
_MOST_PADDING_BYTES = 1024

_FLAC_START = re.compile(rb"fLaC[\x00\x80]\x00\x00\x22")  # With the header of STREAMINFO.
_FLAC_LENGTH_BYTES = slice(21, 26)
_FLAC_LENGTH_BITS = 36
_OGG_FIRST_PAGE = re.compile(rb"OggS\x00\x02\x00{8}")
_OGG_HEADER_BYTES = 27  # The last is the number of bytes in the table of sizes that follows.
_FEWEST_MP3_FRAMES = 3  # libsndfile does not open less.


class Parts(NamedTuple):
    """The contents of files that libsndfile reads to their ends, and that make up a recording."""

    files: list[bytes]
    warning: str = ""  # It follows the recording's name.


def irregular_parts(file: BinaryIO) -> Parts | None:
    """Return the parts of a seekable file, or None if libsndfile reads it well as it is."""
    start = mp3_frames.tag_size(file.read(mp3_frames.TAG_HEADER_BYTES))
    file.seek(start)
    magic = file.read(4)
    file.seek(start)
    if magic == b"RIFF":
        return _wav_parts(file)
    if magic == b"fLaC":
        return _flac_parts(file.read())
    if magic == b"OggS":
        return _ogg_parts(file.read())
    if mp3_frames.parse_header(magic):
        return _mp3_parts(file.read())
    return None


def read_archived(stream: BinaryIO) -> bytes:
    """Return the audio file that begins here in an archive, as Kaldi or kaldiio writes it."""
    head = stream.read(len(b"AUDIO"))
    if head == b"AUDIO":  # kaldiio's other formats: the size of the size, the size, the file.
        size_bytes = int.from_bytes(stream.read(1))
        size = int.from_bytes(stream.read(size_bytes), "little")
        return stream.read(min(size, int.from_bytes(_TO_THE_END)))
    if not head.startswith(b"RIFF"):
        raise InputError("no audio begins at this offset")
    head += stream.read(_CHUNK_HEADER.size - len(head))
    return head + stream.read(int.from_bytes(head[4:], "little"))


def _wav_parts(file: BinaryIO) -> Parts | None:
    """Follow the chunks, which reads little of a file that is in order."""
    starts = [file.tell()]
    end = file.seek(0, os.SEEK_END)
    position = starts[0] + _WAV_HEADER_BYTES
    last_name, last_size = b"", 0
    while position + _CHUNK_HEADER.size <= end:
        file.seek(position)
        name, size = _CHUNK_HEADER.unpack(file.read(_CHUNK_HEADER.size))
        following = position + _CHUNK_HEADER.size + size
        if name == b"RIFF":
            starts.append(position)
            position += _WAV_HEADER_BYTES
        elif name == b"data" or (_CHUNK_NAME.fullmatch(name) and following <= end):
            position = following + size % 2
        else:
            break
        last_name, last_size = name, size

    left_over = end - position if last_name == b"data" else 0
    is_unfinished = left_over > 0 and last_size == 0
    has_more = left_over > _MOST_PADDING_BYTES
    if len(starts) == 1 and not is_unfinished and not has_more:
        return None
    file.seek(0)
    data = file.read()
    if is_unfinished:
        data = data[: position - len(_TO_THE_END)] + _TO_THE_END + data[position:]
    elif has_more:
        warning = f"has {left_over} bytes more than its header says, which are left out"
        return Parts(_cut_at(starts, data), warning)
    return Parts(_cut_at(starts, data))


def _flac_parts(data: bytes) -> Parts | None:
    starts = [match.start() for match in _FLAC_START.finditer(data)]
    length = int.from_bytes(data[_FLAC_LENGTH_BYTES]) % 2**_FLAC_LENGTH_BITS  # 0 if unknown.
    if len(starts) > 1 or (starts and not length):
        return Parts(_cut_at(starts, data))
    return None


def _ogg_parts(data: bytes) -> Parts | None:
    starts = []
    previous_end = None
    for match in _OGG_FIRST_PAGE.finditer(data):
        # Streams that play at the same time have their first pages one after another.
        if match.start() != previous_end:
            starts.append(match.start())
        table = match.start() + _OGG_HEADER_BYTES
        table_end = table + int.from_bytes(data[table - 1 : table])
        previous_end = table_end + sum(data[table:table_end])
    return Parts(_cut_at(starts, data)) if len(starts) > 1 else None


def _mp3_parts(data: bytes) -> Parts | None:
    runs = [run for run in mp3_frames.find_runs(data) if run.count >= _FEWEST_MP3_FRAMES]
    if not runs:
        return None
    # Some encoders include their own frame in the count.
    is_cut = any(run.end > len(data) or run.count + 1 < (run.stated_count or 0) for run in runs)
    if len(runs) == 1 and not is_cut and _is_read_whole(data, runs[0]):
        return None
    return Parts([mp3_frames.with_length(data, run) for run in runs], TRUNCATED if is_cut else "")


def _is_read_whole(data: bytes, run: mp3_frames.Run) -> bool:
    """Say whether libsndfile knows or guesses the length of an MP3 file that has only this run."""
    if run.stated_count is not None:
        return True
    guessed_samples: int = soundfile.info(io.BytesIO(data)).frames
    return abs(guessed_samples - run.count * run.kind.samples) <= run.kind.samples


def _cut_at(starts: list[int], data: bytes) -> list[bytes]:
    return [data[start:end] for start, end in pairwise([*starts, len(data)])]
