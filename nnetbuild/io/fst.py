"""OpenFst's binary files (tropical weights, vector or const) as arrays."""

import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, quoted
from nnetbuild.io.atomic import atomic_write
from nnetbuild.io.reader import Reader
from nnetbuild.io.streams import open_file

ARC = np.dtype([("input", "<i4"), ("output", "<i4"), ("cost", "<f4"), ("target", "<i4")])
_CONST_STATE = np.dtype(
    [("final", "<f4"), ("first", "<u4"), ("count", "<u4"), ("epsilons", "<u4", 2)]
)
_VECTOR_STATE = np.dtype([("final", "<f4"), ("count", "<i8")])  # Its arcs follow it.
_FIELD = np.dtype("<u4")  # Both of those are a whole number of these.
_MAGIC = struct.pack("<i", 2125659606)
_HEADER = struct.Struct("<iiQqqq")
_ARC_COUNT = struct.Struct("<4xq")  # Of a `_VECTOR_STATE`.
_STRING_LENGTH = struct.Struct("<I")
_SYMBOL_COUNTS = struct.Struct("<qq")
_SYMBOL_ID = struct.Struct("<q")

_VECTOR_VERSION = 2
_ALIGNED_CONST_VERSION = 1
_ALIGNMENT = 16
_UNKNOWN_NUM_STATES = -1  # In a file that was written to a pipe.
_EXPANDED_AND_MUTABLE = 3  # The properties that every vector FST has.
_STATES_PER_PIECE = 1 << 16
_BYTES_PER_PIECE = 1 << 20

# The header's flags.
_HAS_INPUT_SYMBOLS = 1
_HAS_OUTPUT_SYMBOLS = 2
_IS_ALIGNED = 4

# Source, target, input, output and cost, in the order of OpenFst's text form.
Arc = tuple[int, int, int, int, float]


class _Header(NamedTuple):
    """The fields of `_HEADER`."""

    version: int
    flags: int
    properties: int
    start: int
    num_states: int
    num_arcs: int


@dataclass(frozen=True)
class Fst:
    """A weighted transducer, whose costs are negated log probabilities. Label 0 is epsilon.

    `arcs` holds `ARC` records, and those of state s are `arcs[first_arc[s]:first_arc[s + 1]]`.
    `final_costs` has shape (states,), and is infinite where a state is not final.
    """

    start: int
    first_arc: Array
    arcs: Array
    final_costs: Array

    @property
    def num_states(self) -> int:
        """The number of states, which are numbered from 0."""
        return len(self.final_costs)

    @property
    def sources(self) -> Array:
        """The state that each arc leaves, (arcs,)."""
        return np.repeat(np.arange(self.num_states), np.diff(self.first_arc))

    def input_acceptor(self) -> "Fst":
        """Return the acceptor of the input labels."""
        arcs = self.arcs.copy()
        arcs["output"] = arcs["input"]
        return replace(self, arcs=arcs)

    def sorted_by_output(self) -> "Fst":
        """Return the FST with each state's arcs in the order of their output labels."""
        order = np.argsort(self.arcs["output"], kind="stable")
        return Fst.from_arrays(self.start, self.sources[order], self.arcs[order], self.final_costs)

    @classmethod
    def from_arrays(cls, start: int, sources: Array, arcs: Array, final_costs: Array) -> "Fst":
        """Make an FST from `ARC` records in any order, and the state that each leaves."""
        order = np.argsort(sources, kind="stable")
        first_arc = np.searchsorted(sources[order], np.arange(len(final_costs) + 1))
        return cls(start, first_arc, arcs[order], final_costs.astype(np.float32))

    @classmethod
    def from_arcs(cls, arcs: Sequence[Arc], finals: Mapping[int, float]) -> "Fst":
        """Make an FST that starts in state 0, from its arcs and its final states' costs."""
        sources = []
        records = []
        last_state = max(finals, default=0)
        for source, target, input_label, output_label, cost in arcs:
            sources.append(source)
            records.append((input_label, output_label, cost, target))
            last_state = max(last_state, source, target)
        final_costs = np.full(last_state + 1, np.inf, np.float32)
        final_costs[list(finals)] = list(finals.values())
        return cls.from_arrays(0, np.array(sources, np.int64), np.array(records, ARC), final_costs)

    def to_bytes(self) -> bytes:
        """Return the file of a vector FST, OpenFst's usual kind."""
        return b"".join(_vector_pieces(self))


def _vector_pieces(fst: Fst) -> Iterator[bytes]:
    """Yield the file of a vector FST in pieces, so that it need not be in memory all at once."""
    yield vector_header(b"standard", fst.start, fst.num_states)
    for first in range(0, fst.num_states, _STATES_PER_PIECE):
        bounds = fst.first_arc[first : first + _STATES_PER_PIECE + 1]
        states = np.empty(len(bounds) - 1, _VECTOR_STATE)
        states["final"] = fst.final_costs[first : first + _STATES_PER_PIECE]
        states["count"] = np.diff(bounds)
        is_state = _state_fields(states["count"])
        fields = np.empty(len(is_state), _FIELD)
        fields[is_state] = states.view(_FIELD)
        fields[~is_state] = np.ascontiguousarray(fst.arcs[bounds[0] : bounds[-1]]).view(_FIELD)
        yield fields.tobytes()


def _state_fields(arc_counts: Array) -> Array:
    """Return for each `_FIELD` of some states of a vector FST whether it is outside their arcs."""
    lengths = np.full((len(arc_counts), 2), _VECTOR_STATE.itemsize // _FIELD.itemsize)
    lengths[:, 1] = arc_counts * (ARC.itemsize // _FIELD.itemsize)
    return np.repeat(np.tile([True, False], len(arc_counts)), lengths.ravel())


def vector_header(arc_type: bytes, start: int, num_states: int) -> bytes:
    """Return all that comes before the first state in the file of a vector FST."""
    names = b"".join(_STRING_LENGTH.pack(len(name)) + name for name in (b"vector", arc_type))
    header = _Header(
        version=_VECTOR_VERSION,
        flags=0,
        properties=_EXPANDED_AND_MUTABLE,
        start=start,
        num_states=num_states,
        num_arcs=0,  # Only a const FST gives it.
    )
    return _MAGIC + names + _HEADER.pack(*header)


def write_fst(path: Path, fst: Fst) -> None:
    """Write a vector FST atomically."""
    with atomic_write(path) as file:
        for piece in _vector_pieces(fst):
            file.write(piece)


def read_fst(path: Path) -> Fst:
    """Read and check an FST, so that compiled code can index with it safely."""
    with open_file(path) as file:
        reader = Reader(file, str(path))
        kind = _read_kind(reader)
        header = _Header(*reader.unpack(_HEADER))
        for flag in (_HAS_INPUT_SYMBOLS, _HAS_OUTPUT_SYMBOLS):
            if header.flags & flag:
                _skip_symbols(reader)
        read_body = _read_vector_body if kind == "vector" else _read_const_body
        fst = read_body(reader, header)
    _check(fst, path)
    return fst


def _read_kind(reader: Reader) -> str:
    """Read what comes before the header, and return "vector" or "const"."""
    if reader.peek(len(_MAGIC)) != _MAGIC:
        raise InputError("this is not a binary OpenFst file", reader.name)
    reader.take(len(_MAGIC))
    kind = _read_string(reader)
    arc_type = _read_string(reader)
    if kind not in ("vector", "const") or arc_type != "standard":
        raise reader.error(
            f"a {quoted(kind)} FST with {quoted(arc_type)} arcs cannot be read; "
            "convert it to a vector or const FST with standard arcs"
        )
    return kind


def _read_string(reader: Reader) -> str:
    (length,) = reader.unpack(_STRING_LENGTH)
    return reader.take(length).decode(errors="replace")


def _skip_symbols(reader: Reader) -> None:
    reader.take(len(_MAGIC))  # A symbol table has a magic number too,
    _read_string(reader)  # and a name.
    _next_free_id, num_symbols = reader.unpack(_SYMBOL_COUNTS)
    for _ in range(num_symbols):
        _read_string(reader)
        reader.unpack(_SYMBOL_ID)


def _read_vector_body(reader: Reader, header: _Header) -> Fst:
    """Read states that are each followed by their arcs."""
    state_bytes = bytearray()
    arc_bytes = bytearray()
    runs_to_end = header.num_states == _UNKNOWN_NUM_STATES
    num_left = sys.maxsize if runs_to_end else header.num_states
    while num_left > 0 and (reader.peek(1) or not runs_to_end):
        arc_counts, size = _next_states(reader, num_left)
        fields = np.frombuffer(reader.take(size), _FIELD)
        is_state = _state_fields(np.array(arc_counts))
        state_bytes += fields[is_state].tobytes()
        arc_bytes += fields[~is_state].tobytes()
        num_left -= len(arc_counts)
    states = np.frombuffer(state_bytes, _VECTOR_STATE)
    arcs = np.frombuffer(arc_bytes, ARC)
    return Fst(header.start, _first_arcs(states["count"]), arcs, states["final"].copy())


def _next_states(reader: Reader, most: int) -> tuple[list[int], int]:
    """Look ahead at some states, and return their numbers of arcs and their size in bytes.

    If not even one is left, the size is more than the file has.
    """
    ahead = reader.peek(_BYTES_PER_PIECE)
    state_size = _VECTOR_STATE.itemsize
    arc_size = ARC.itemsize
    last_offset = len(ahead) - state_size
    arc_counts: list[int] = []
    size = 0
    while size <= last_offset and len(arc_counts) < most:
        (num_arcs,) = _ARC_COUNT.unpack_from(ahead, size)
        if num_arcs < 0:
            reader.take(size + state_size)
            raise reader.error("a state has a negative number of arcs; the file is damaged")
        arc_counts.append(num_arcs)
        size += state_size + num_arcs * arc_size
    return arc_counts, max(size, state_size)


def _read_const_body(reader: Reader, header: _Header) -> Fst:
    """Read an array of all the states, and then one of all the arcs."""
    if header.num_states < 0 or header.num_arcs < 0:
        raise reader.error("the header has a negative size; the file is damaged")
    is_aligned = header.version == _ALIGNED_CONST_VERSION or header.flags & _IS_ALIGNED

    def read_array(dtype: DTypeLike, count: int) -> Array:
        if is_aligned:
            reader.take(-reader.offset % _ALIGNMENT)
        return reader.array(dtype, count)

    states = read_array(_CONST_STATE, header.num_states)
    arcs = read_array(ARC, header.num_arcs)
    return Fst(header.start, _first_arcs(states["count"]), arcs, states["final"].copy())


def _first_arcs(arc_counts: Array) -> Array:
    return np.concatenate([[0], np.cumsum(arc_counts, dtype=np.int64)])


def _check(fst: Fst, path: Path) -> None:
    arcs = fst.arcs
    if not 0 <= fst.start < fst.num_states:
        raise InputError("the FST is empty: it has no start state", path)
    if (
        fst.first_arc[-1] != len(arcs)
        or ((arcs["target"] < 0) | (arcs["target"] >= fst.num_states)).any()
        or ((arcs["input"] < 0) | (arcs["output"] < 0)).any()
        or not (arcs["cost"] > -np.inf).all()  # Put this way round, it also catches NaN.
        or not (fst.final_costs > -np.inf).all()
    ):
        raise InputError("the FST is damaged: an arc has an impossible state, label or cost", path)
