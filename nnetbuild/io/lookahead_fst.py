"""OpenFst's `olabel_lookahead` files: a const FST, and the outputs that can come next."""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.io.atomic import atomic_write
from nnetbuild.io.fst import Fst, const_pieces, read_body
from nnetbuild.io.fst_header import Header
from nnetbuild.io.mapped import MappedReader

INTERVAL = np.dtype([("begin", "<i4"), ("end", "<i4")])  # The end is one past the last label.

_KIND = "olabel_lookahead"
_VERSION = 1
_ADD_ON_MAGIC = struct.pack("<i", 446681434)
# There is an add-on. It has no part for inputs, and one for outputs, which is not for inputs.
_ONLY_OUTPUTS = bytes([True, False, True, False])
_SIZE = struct.Struct("<q")
_FINAL_LABEL_AND_SIZE = struct.Struct("<iq")
_FIELD = np.dtype("<i4")
# A state's set is stored as its size in two fields, its intervals, and its number of labels.
_FIELDS_AROUND_SET = 3
_SETS_PER_PIECE = 1 << 17


class LookaheadFst(NamedTuple):
    """An FST that knows, for each state, the first output label of every path from there.

    Those of state s lie in `intervals[first_interval[s]:first_interval[s + 1]]`, which are sorted
    records of `INTERVAL`. `final_label` is among them if a path can end with no more output.
    """

    fst: Fst
    first_interval: Array
    intervals: Array
    final_label: int


def read_lookahead_fst(path: Path) -> LookaheadFst:
    """Read and check such an FST. Its arcs stay in the file, which is mapped into memory."""
    reader = MappedReader(path)
    Header.read(reader, [_KIND])
    _expect(reader, _ADD_ON_MAGIC)
    fst = read_body(reader, Header.read(reader, ["const"]))
    reader.release()
    _expect(reader, _ONLY_OUTPUTS)
    has_relabelling = any(reader.take(1))
    if has_relabelling:
        reader.skip(reader.unpack(_SIZE)[0] * 2 * _FIELD.itemsize)
    final_label, num_sets = reader.unpack(_FINAL_LABEL_AND_SIZE)
    if num_sets != fst.num_states:
        raise reader.error(f"there are {num_sets} look-ahead sets for {fst.num_states} states")
    return LookaheadFst(fst, *_read_sets(reader, num_sets), final_label)


def write_lookahead_fst(path: Path, lookahead: LookaheadFst) -> None:
    """Write such an FST atomically. Its arcs must be sorted by their outputs."""
    fst, first_interval, intervals, final_label = lookahead
    counts = np.diff(first_interval)
    starts = _FIELDS_AROUND_SET * np.arange(fst.num_states) + 2 * first_interval[:-1]
    fields = np.zeros(_FIELDS_AROUND_SET * fst.num_states + 2 * len(intervals), _FIELD)
    fields[starts] = counts
    labels_before = np.append(0, np.cumsum(intervals["end"] - intervals["begin"], dtype=np.int64))
    fields[starts + 2 + 2 * counts] = np.diff(labels_before[first_interval])
    owners = np.repeat(np.arange(fst.num_states), counts)
    places = _FIELDS_AROUND_SET * owners + 2 + 2 * np.arange(len(intervals))
    fields[places] = intervals["begin"]
    fields[places + 1] = intervals["end"]
    with atomic_write(path) as file:
        file.write(Header(_KIND, _VERSION, 1, start=-1, num_states=0).to_bytes() + _ADD_ON_MAGIC)
        file.writelines(const_pieces(fst))
        file.write(_ONLY_OUTPUTS + bytes([False]))
        file.write(_FINAL_LABEL_AND_SIZE.pack(final_label, fst.num_states))
        file.write(fields.data)


def _expect(reader: MappedReader, expected: bytes) -> None:
    if reader.take(len(expected)) != expected:
        raise reader.error("expected the look-ahead data for outputs; the file is damaged")


def _read_sets(reader: MappedReader, num_sets: int) -> tuple[Array, Array]:
    """Return `first_interval` and `intervals`, which take half the memory of their stored form."""
    fields = reader.array(_FIELD, (len(reader.data) - reader.offset) // _FIELD.itemsize)
    first_interval = np.zeros(num_sets + 1, np.uint32)
    intervals = np.empty(max(len(fields) - _FIELDS_AROUND_SET * num_sets, 0) // 2, INTERVAL)
    for first in range(0, num_sets, _SETS_PER_PIECE):
        end = min(first + _SETS_PER_PIECE, num_sets)
        if not _copy_sets(fields, first, end, first_interval, intervals):
            raise reader.error("the file is truncated or damaged in its look-ahead sets")
        reader.release()
    return first_interval, intervals[: first_interval[-1]]


@compiled
def _copy_sets(
    fields: Array, first: int, end: int, first_interval: Array, intervals: Array
) -> bool:
    """Copy the sets of some states out of the stored fields, and return whether they are whole."""
    for state in range(first, end):
        done = np.int64(first_interval[state])
        place = _FIELDS_AROUND_SET * state + 2 * done
        if place + _FIELDS_AROUND_SET > len(fields):
            return False
        count = fields[place]
        if count < 0 or fields[place + 1] or done + count > len(intervals):
            return False
        for index in range(count):
            intervals[done + index]["begin"] = fields[place + 2 + 2 * index]
            intervals[done + index]["end"] = fields[place + 3 + 2 * index]
        first_interval[state + 1] = done + count
    return True
