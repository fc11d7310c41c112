"""OpenFst's binary files (tropical weights, vector or const) as arrays."""

import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.io.atomic import atomic_write
from nnetbuild.io.fst_header import Header
from nnetbuild.io.mapped import MappedReader

ARC = np.dtype([("input", "<i4"), ("output", "<i4"), ("cost", "<f4"), ("target", "<i4")])
_CONST_STATE = np.dtype(
    [("final", "<f4"), ("first", "<u4"), ("count", "<u4"), ("epsilons", "<u4", 2)]
)
_VECTOR_STATE = np.dtype([("final", "<f4"), ("count", "<i8")])  # Its arcs follow it.
_FIELD = np.dtype("<u4")  # Both of those are a whole number of these.
_ARC_COUNT = struct.Struct("<4xq")  # Of a `_VECTOR_STATE`.

PLAIN_KINDS = ("vector", "const")
_VECTOR_VERSION = 2
_CONST_VERSION = 2
_ALIGNED_CONST_VERSION = 1
_ALIGNMENT = 16
_UNKNOWN_NUM_STATES = -1  # In a file that was written to a pipe.
# Bits of the properties in a header.
_EXPANDED = 1
_EXPANDED_AND_MUTABLE = 3
_SORTED_BY = {"input": 1 << 28, "output": 1 << 30}

_STATES_PER_PIECE = 1 << 16
_ARCS_PER_PIECE = 1 << 18
_BYTES_PER_PIECE = 1 << 20

# Source, target, input, output and cost, in the order of OpenFst's text form.
Arc = tuple[int, int, int, int, float]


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
        return self.sorted_by("output")

    def sorted_by(self, label: str) -> "Fst":
        """Return the FST with each state's arcs in the order of their "input" or "output"."""
        if self.is_sorted_by(label):
            return self
        order = np.argsort(self.sources << 32 | self.arcs[label], kind="stable")
        return replace(self, arcs=self.arcs.take(order))

    def is_sorted_by(self, label: str) -> bool:
        """Return whether each state's arcs are in the order of their "input" or "output"."""
        return is_sorted_within(self.arcs[label], self.first_arc)

    def with_only(self, is_kept: Array) -> "Fst":
        """Return the FST with just the arcs that a mask, (arcs,), keeps."""
        first_arc = self.first_arc - np.searchsorted(np.flatnonzero(~is_kept), self.first_arc)
        return replace(self, first_arc=first_arc, arcs=self.arcs.compress(is_kept))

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


def distinct_labels(labels: Array) -> Array:
    """Return the labels that occur, in order and without epsilon. This takes little memory."""
    occurs = np.zeros(int(labels.max(initial=0)) + 1, bool)
    for first in range(0, len(labels), _ARCS_PER_PIECE):
        occurs[labels[first : first + _ARCS_PER_PIECE]] = True
    return np.flatnonzero(occurs[1:]) + 1


def is_sorted_within(values: Array, bounds: Array) -> bool:
    """Return whether no stretch `values[bounds[i]:bounds[i + 1]]` ever falls."""
    falls = np.zeros(len(values) + 1, bool)
    np.less(values[1:], values[:-1], out=falls[1:-1])
    falls[bounds] = False
    return not falls.any()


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
    header = Header("vector", _VECTOR_VERSION, _EXPANDED_AND_MUTABLE, start, num_states)
    return header.to_bytes(arc_type)


def const_pieces(fst: Fst, symbols: Mapping[int, str] | None = None) -> Iterator[bytes]:
    """Yield the file of a const FST. The `symbols` name its outputs."""
    states = np.empty(fst.num_states, _CONST_STATE)
    states["final"] = fst.final_costs
    states["first"] = fst.first_arc[:-1]
    states["count"] = np.diff(fst.first_arc)
    properties = _EXPANDED
    for side, label in enumerate(("input", "output")):
        labels = fst.arcs[label]
        states["epsilons"][:, side] = np.diff(
            np.searchsorted(np.flatnonzero(labels == 0), fst.first_arc)
        )
        properties |= _SORTED_BY[label] if fst.is_sorted_by(label) else 0
    sizes = fst.num_states, len(fst.arcs)
    yield Header("const", _CONST_VERSION, properties, fst.start, *sizes, symbols).to_bytes()
    yield states.tobytes()
    for first in range(0, len(fst.arcs), _ARCS_PER_PIECE):
        yield fst.arcs[first : first + _ARCS_PER_PIECE].tobytes()


def write_fst(path: Path, fst: Fst) -> None:
    """Write a vector FST atomically."""
    with atomic_write(path) as file:
        for piece in _vector_pieces(fst):
            file.write(piece)


def read_fst(path: Path) -> Fst:
    """Read and check an FST, so that compiled code can index with it safely.

    The arcs of a const FST stay in the file, which is mapped into memory.
    """
    reader = MappedReader(path)
    return read_body(reader, Header.read(reader, PLAIN_KINDS))


def read_body(reader: MappedReader, header: Header) -> Fst:
    """Read and check what follows the header of a vector or const FST."""
    read = _read_vector_body if header.kind == "vector" else _read_const_body
    fst = read(reader, header)
    _check(fst, reader.name)
    return fst


def _read_vector_body(reader: MappedReader, header: Header) -> Fst:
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
        reader.release()
    states = np.frombuffer(state_bytes, _VECTOR_STATE)
    arcs = np.frombuffer(arc_bytes, ARC)
    return Fst(header.start, _first_arcs(states["count"]), arcs, states["final"].copy())


def _next_states(reader: MappedReader, most: int) -> tuple[list[int], int]:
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


def _read_const_body(reader: MappedReader, header: Header) -> Fst:
    """Read an array of all the states, and then one of all the arcs."""
    if header.num_states < 0 or header.num_arcs < 0:
        raise reader.error("the header has a negative size; the file is damaged")
    is_aligned = header.version == _ALIGNED_CONST_VERSION or header.is_aligned

    def read_array(dtype: DTypeLike, count: int) -> Array:
        if is_aligned:
            reader.take(-reader.offset % _ALIGNMENT)
        return reader.array(dtype, count)

    states = read_array(_CONST_STATE, header.num_states)
    first_arc = _first_arcs(states["count"])
    final_costs = states["final"].copy()
    reader.release()
    return Fst(header.start, first_arc, read_array(ARC, header.num_arcs), final_costs)


def _first_arcs(arc_counts: Array) -> Array:
    first_arc = np.zeros(len(arc_counts) + 1, np.int64)
    first_arc[1:] = arc_counts
    return np.cumsum(first_arc, out=first_arc)


def _check(fst: Fst, path: str) -> None:
    arcs = fst.arcs
    if not 0 <= fst.start < fst.num_states:
        raise InputError("the FST is empty: it has no start state", path)
    if (
        fst.first_arc[-1] != len(arcs)
        or arcs["target"].max(initial=0) >= fst.num_states
        or any(arcs[field].min(initial=0) < 0 for field in ("input", "output", "target"))
        or not are_costs(arcs["cost"], fst.final_costs)
    ):
        raise InputError("the FST is damaged: an arc has an impossible state, label or cost", path)


def are_costs(*arrays: Array) -> bool:
    """Return whether all the values are numbers or positive infinity."""
    return all(array.min(initial=0) > -np.inf for array in arrays)  # NaN fails it too.
