"""OpenFst's binary files (tropical weights, vector or const) as arrays."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, quoted
from nnetbuild.io.atomic import atomic_write
from nnetbuild.io.reader import Reader
from nnetbuild.io.streams import open_file

ARC = np.dtype([("input", "<i4"), ("output", "<i4"), ("cost", "<f4"), ("target", "<i4")])
_CONST_STATE = np.dtype(
    [("final", "<f4"), ("first", "<u4"), ("count", "<u4"), ("epsilons", "<u4", 2)]
)
_MAGIC = struct.pack("<i", 2125659606)
_HEADER = struct.Struct("<iiQqqq")  # version, flags, properties, start, states, arcs
_VECTOR_STATE = struct.Struct("<fq")  # final cost, arcs
_HAS_INPUT_SYMBOLS, _HAS_OUTPUT_SYMBOLS, _IS_ALIGNED = 1, 2, 4
_EXPANDED_AND_MUTABLE = 3

Arc = tuple[int, int, int, int, float]  # source, target, input, output, cost


@dataclass(frozen=True)
class Fst:
    """The arcs of state s are `arcs[first_arc[s]:first_arc[s + 1]]`. Label 0 is epsilon."""

    start: int
    first_arc: Array
    arcs: Array
    final_costs: Array

    @property
    def num_states(self) -> int:
        return len(self.final_costs)

    @property
    def sources(self) -> Array:
        """The state that each arc leaves."""
        return np.repeat(np.arange(self.num_states), np.diff(self.first_arc))

    def inputs(self) -> "Fst":
        """The acceptor of the input labels."""
        arcs = self.arcs.copy()
        arcs["output"] = arcs["input"]
        return replace(self, arcs=arcs)

    @classmethod
    def from_arrays(cls, start: int, sources: Array, arcs: Array, final_costs: Array) -> "Fst":
        order = np.argsort(sources, kind="stable")
        first_arc = np.searchsorted(sources[order], np.arange(len(final_costs) + 1))
        return cls(start, first_arc, arcs[order], final_costs.astype(np.float32))

    @classmethod
    def from_arcs(cls, arcs: Sequence[Arc], finals: Mapping[int, float]) -> "Fst":
        """State 0 is the start."""
        ordered = sorted(arcs, key=lambda arc: arc[0])
        num_states = 1 + max([*finals, *(max(arc[:2]) for arc in arcs)])
        final_costs = np.full(num_states, np.inf, np.float32)
        final_costs[list(finals)] = list(finals.values())
        return cls(
            start=0,
            first_arc=np.searchsorted([arc[0] for arc in ordered], np.arange(num_states + 1)),
            arcs=np.array([(i, o, cost, target) for _, target, i, o, cost in ordered], ARC),
            final_costs=final_costs,
        )

    def to_bytes(self) -> bytes:
        pieces = [vector_header(b"standard", self.start, self.num_states)]
        arcs, bounds = self.arcs.tobytes(), self.first_arc.tolist()
        for final, first, end in zip(self.final_costs.tolist(), bounds, bounds[1:], strict=False):
            pieces.append(_VECTOR_STATE.pack(final, end - first))
            pieces.append(arcs[first * ARC.itemsize : end * ARC.itemsize])
        return b"".join(pieces)


def vector_header(arc_type: bytes, start: int, num_states: int) -> bytes:
    names = b"".join(struct.pack("<i", len(name)) + name for name in (b"vector", arc_type))
    return _MAGIC + names + _HEADER.pack(2, 0, _EXPANDED_AND_MUTABLE, start, num_states, 0)


def write_fst(path: Path, fst: Fst) -> None:
    with atomic_write(path) as file:
        file.write(fst.to_bytes())


def read_fst(path: Path) -> Fst:
    """Read and check an FST, so that compiled code can index with it safely."""
    with open_file(path) as file:
        reader = Reader(file, str(path))
        if reader.peek(4) != _MAGIC:
            raise InputError("this is not a binary OpenFst file", path)
        reader.take(4)
        kind, arc_type = _string(reader), _string(reader)
        if kind not in ("vector", "const") or arc_type != "standard":
            raise reader.error(
                f"a {quoted(kind)} FST with {quoted(arc_type)} arcs cannot be read; "
                "convert it to a vector or const FST with standard arcs"
            )
        version, flags, _, start, num_states, num_arcs = _HEADER.unpack(reader.take(_HEADER.size))
        for flag in (_HAS_INPUT_SYMBOLS, _HAS_OUTPUT_SYMBOLS):
            if flags & flag:
                _skip_symbols(reader)
        if kind == "vector":
            finals, counts, arcs = _vector_body(reader, num_states)
        else:
            aligned = version == 1 or bool(flags & _IS_ALIGNED)
            finals, counts, arcs = _const_body(reader, num_states, num_arcs, aligned)
    fst = Fst(start, np.concatenate([[0], np.cumsum(counts, dtype=np.int64)]), arcs, finals)
    _check(fst, path)
    return fst


def _string(reader: Reader) -> str:
    return reader.take(struct.unpack("<I", reader.take(4))[0]).decode(errors="replace")


def _skip_symbols(reader: Reader) -> None:
    reader.take(4)
    _string(reader)
    for _ in range(struct.unpack("<qq", reader.take(16))[1]):
        _string(reader)
        reader.take(8)


def _vector_body(reader: Reader, num_states: int) -> tuple[Array, Array, Array]:
    finals: list[float] = []
    counts, pieces = [], []
    # A file written to a pipe gives -1 states, and simply ends.
    while len(finals) < num_states or (num_states == -1 and reader.peek(1)):
        final, count = _VECTOR_STATE.unpack(reader.take(_VECTOR_STATE.size))
        if count < 0:
            raise reader.error("a state has a negative number of arcs; the file is damaged")
        finals.append(final)
        counts.append(count)
        pieces.append(reader.take(count * ARC.itemsize))
    arcs = np.frombuffer(b"".join(pieces), ARC).copy()
    return np.array(finals, np.float32), np.array(counts, np.int64), arcs


def _const_body(
    reader: Reader, num_states: int, num_arcs: int, aligned: bool
) -> tuple[Array, Array, Array]:
    if num_states < 0 or num_arcs < 0:
        raise reader.error("the header has a negative size; the file is damaged")
    tables = []
    for dtype, count in ((_CONST_STATE, num_states), (ARC, num_arcs)):
        if aligned:
            reader.take(-reader.offset % 16)
        tables.append(reader.array(dtype, count))
    states, arcs = tables
    return states["final"].copy(), states["count"], arcs


def _check(fst: Fst, path: Path) -> None:
    arcs = fst.arcs
    if not 0 <= fst.start < fst.num_states:
        raise InputError("the FST is empty: it has no start state", path)
    if (
        fst.first_arc[-1] != len(arcs)
        or ((arcs["target"] < 0) | (arcs["target"] >= fst.num_states)).any()
        or ((arcs["input"] < 0) | (arcs["output"] < 0)).any()
        or not (arcs["cost"] > -np.inf).all()
        or not (fst.final_costs > -np.inf).all()
    ):
        raise InputError("the FST is damaged: an arc has an impossible state, label or cost", path)
