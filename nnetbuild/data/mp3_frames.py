"""The frames of an MP3 file, which show what it really holds.

The format has no length. An encoder may state one in a first, silent frame (Xing, Info or VBRI),
and libsndfile stops there. Without that frame, it stops at a guess from the first bit rate.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

HEADER_BYTES = 4
TAG_HEADER_BYTES = 10
_MPEG_1 = 3
_RATES = {0: (11025, 12000, 8000), 2: (22050, 24000, 16000), _MPEG_1: (44100, 48000, 32000)}
_MPEG_1_KILOBITS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG_2_KILOBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_FRAME_OR_TAG = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]|ID3[\x02-\x04]")
_HAS_FRAME_COUNT = 1  # A flag of the Xing frame.
_VBRI_OFFSET = 36


class FrameKind(NamedTuple):
    """What all the frames of one encoding have in common."""

    rate: int
    is_mono: bool
    samples: int
    data_offset: int  # The bytes of the header and the side information.


class Frame(NamedTuple):
    """What a frame's header says. The size is in bytes, and includes the header."""

    kind: FrameKind
    size: int


@dataclass
class Run:
    """The frames of one encoding, which lie from the byte `start` to `end`."""

    kind: FrameKind
    start: int
    end: int
    stated_count: int | None  # If its first frame gives one. That frame is not counted.
    count: int = 0


@lru_cache(maxsize=1024)
def parse_header(header: bytes) -> Frame | None:
    """Return the frame of layer III that begins with these four bytes, or None if none does."""
    if len(header) < HEADER_BYTES or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return None
    version = header[1] >> 3 & 3
    bit_rate_index = header[2] >> 4
    rate_index = header[2] >> 2 & 3
    if version not in _RATES or rate_index == 3 or bit_rate_index in (0, 15):
        return None
    rate = _RATES[version][rate_index]
    is_mono = header[3] >> 6 == 3
    if version == _MPEG_1:
        kind = FrameKind(rate, is_mono, samples=1152, data_offset=21 if is_mono else 36)
        kilobits = _MPEG_1_KILOBITS[bit_rate_index - 1]
    else:
        kind = FrameKind(rate, is_mono, samples=576, data_offset=13 if is_mono else 21)
        kilobits = _MPEG_2_KILOBITS[bit_rate_index - 1]
    padding = header[2] >> 1 & 1
    return Frame(kind, kind.samples * kilobits * 1000 // (8 * rate) + padding)


def tag_size(head: bytes) -> int:
    """Return the size of the ID3v2 tag that begins with these bytes, or 0 if none does."""
    if not head.startswith(b"ID3"):
        return 0
    size = 0
    for byte in head[6:TAG_HEADER_BYTES]:
        size = size << 7 | byte & 0x7F
    return TAG_HEADER_BYTES + size


def find_runs(data: bytes) -> list[Run]:
    """Return the encodings that a file holds. The last ends beyond a file that is cut short."""
    runs: list[Run] = []
    for position, frame in _frames(data):
        end = position + frame.size
        stated_count = _stated_count(data[position:end], frame.kind)
        if stated_count is not None:
            # An encoder that writes to a pipe leaves the count at 0.
            runs.append(
                Run(frame.kind, position if stated_count else end, end, stated_count or None)
            )
            continue
        if not runs or runs[-1].kind != frame.kind or runs[-1].count == runs[-1].stated_count:
            runs.append(Run(frame.kind, position, end, stated_count=None))
        runs[-1].end = end
        runs[-1].count += 1
    return runs


def with_length(data: bytes, run: Run) -> bytes:
    """Return a run of the file `data` as a file of its own, whose first frame gives its length."""
    frames = data[run.start : run.end]
    if run.stated_count is not None:
        return frames
    # It is like the next frame, with no checksum and at a bit rate that leaves enough room.
    header = bytes([frames[0], frames[1] | 1, 0x90 | frames[2] & 0x0C, frames[3]])
    frame = parse_header(header)
    assert frame is not None
    count = struct.pack(">4sII", b"Xing", _HAS_FRAME_COUNT, run.count)
    return (header.ljust(run.kind.data_offset, b"\0") + count).ljust(frame.size, b"\0") + frames


def _frames(data: bytes) -> Iterator[tuple[int, Frame]]:
    """Yield each frame with its position, and pass over tags and whatever else lies between."""
    position = 0
    previous_end = 0
    while match := _FRAME_OR_TAG.search(data, position):
        position = match.start()
        frame = _frame_at(data, position)
        if frame and position != previous_end:
            # Other bytes can look like a header, but hardly like two in the right places.
            following = _frame_at(data, position + frame.size)
            frame = frame if following and following.kind == frame.kind else None
        if frame:
            yield position, frame
            position = previous_end = position + frame.size
        else:
            size = tag_size(data[position : position + TAG_HEADER_BYTES])
            position += size if 0 < size <= len(data) - position else 1


def _frame_at(data: bytes, position: int) -> Frame | None:
    return parse_header(data[position : position + HEADER_BYTES])


def _stated_count(frame: bytes, kind: FrameKind) -> int | None:
    """Return the number of frames that an encoder's own frame gives, or None for one of sound."""
    if frame.startswith((b"Xing", b"Info"), kind.data_offset):
        flags = int.from_bytes(frame[kind.data_offset + 4 : kind.data_offset + 8])
        count = int.from_bytes(frame[kind.data_offset + 8 : kind.data_offset + 12])
        return count if flags & _HAS_FRAME_COUNT else 0
    if frame.startswith(b"VBRI", _VBRI_OFFSET):
        return 0  # libsndfile does not read its count.
    return None
