"""Frames, in a graph whose length is known only when it runs.

Each vertex is computed on an even grid that covers the frames it is needed at. A grid may hold
further frames, whose values mean nothing and reach no output.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from nnetbuild.config.descriptors import Part, Term
from nnetbuild.errors import InputError
from nnetbuild.export.builder import Builder, Value
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.graph.frames import as_array
from nnetbuild.nnet.graph.wiring import Vertex
from nnetbuild.nnet.plan.demand import needed_frames


class Grid(NamedTuple):
    first: int
    step: int  # 0 for a single frame.
    overhang: int  # How far it may reach beyond the output's last frame.


def grids_of(graph: Graph, outputs: Sequence[str], stride: int) -> dict[str, Grid]:
    """From the plans of some lengths: every phase, both short and long."""
    left, right = graph.context(graph.main_output)
    period = math.lcm(stride, graph.modulus)
    seen, overhangs = defaultdict(list), defaultdict(list)
    for length in (
        base + phase for base in (1, 2 * graph.reach + period) for phase in range(period)
    ):
        offered = range(-left, length + right)
        availability = graph.availability(offered) if graph.has_choices else None
        for name, frames in needed_frames(
            graph, outputs, range(0, length, stride), availability
        ).items():
            seen[name].append(as_array(frames))
            overhangs[name].append(int(frames[-1]) - (length - 1))
    grids: dict[str, Grid] = {}
    for block in graph.blocks:
        if names := [vertex.name for vertex in block.vertices if vertex.name in seen]:
            every = np.unique(np.concatenate([own for name in names for own in seen[name]]))
            overhang = max(max(overhangs[name]) for name in names)
            grid = Grid(int(every[0]), math.gcd(*np.diff(every).tolist()), overhang)
            grids |= dict.fromkeys(names, grid)
    return grids


class Clock:
    """Numbers of frames as tensors, and which of them a vertex can be computed at."""

    def __init__(self, op: Builder, graph: Graph, input_length: Value) -> None:
        self._op, self._graph = op, graph
        left, right = graph.context(graph.main_output)
        self._length = op("Sub", input_length, left + right)
        self.input_grid = Grid(-left, 1, right)
        self._window = Grid(-left - graph.reach, 1, right + graph.reach)
        self._frames: dict[Grid, Value] = {}
        self._masks: dict[str, Value | None] = {}

    def frames(self, grid: Grid) -> Value:
        op = self._op
        if grid not in self._frames:
            end = op("Max", op("Add", self._length, grid.overhang), grid.first + 1)
            self._frames[grid] = (
                op("Range", grid.first, end, grid.step) if grid.step else op.constant([grid.first])
            )
        return self._frames[grid]

    def pick(self, values: Value, grid: Grid, frames: Value) -> Value:
        """The rows at `frames`, or the nearest, of values that lie on `grid`."""
        op = self._op
        rows = op("Div", op("Sub", frames, grid.first), grid.step or 1)
        return op("Gather", values, op("Min", op("Max", rows, 0), op("Sub", op.size(values, 0), 1)))

    def read_by(self, term: Term, frames: Value) -> Value:
        for shift, modulus in term.rounds:
            frames = self.rounded(self._op("Add", frames, shift), modulus)
        return self._op("Add", self._op("Mul", frames, 0) if term.pinned else frames, term.offset)

    def rounded(self, frames: Value, modulus: int) -> Value:
        return self._op("Sub", frames, self._op("Mod", frames, modulus))

    def is_phase(self, frames: Value, modulus: int, phase: int = 0) -> Value:
        return self._op("Equal", self._op("Mod", frames, modulus), phase % modulus)

    def can_read(self, part: Part, frames: Value) -> Value:
        op = self._op
        masks = [self.is_phase(frames, 1)]
        masks += [self.has(t.node, self.read_by(t, frames)) for t in part.terms if not t.pinned]
        for choice in (choice for choice in part.choices if choice.kind != "IfDefined"):
            options = [self.can_read(option, frames) for option in choice.options]
            if choice.kind == "Switch":
                phases = (self.is_phase(frames, len(options), n) for n in range(len(options)))
                options = [op("And", *pair) for pair in zip(options, phases, strict=True)]
            masks.append(op.fold("Or", options))
        return op.fold("And", masks)

    def has(self, name: str, frames: Value) -> Value:
        if name not in self._masks:
            self._masks[name] = None
            self._masks[name] = self._mask(self._graph.vertices[name], self.frames(self._window))
        if (mask := self._masks[name]) is None:
            place = self._graph.vertices[name].node.place
            raise InputError("a recurrence through Failover has no ONNX form", place)
        return self.pick(mask, self._window, frames)

    def _mask(self, vertex: Vertex, frames: Value) -> Value:
        op = self._op
        if vertex.name in self._graph.timed_inputs:
            end = op("Add", self._length, self.input_grid.overhang)
            return op(
                "And", op("GreaterOrEqual", frames, self.input_grid.first), op("Less", frames, end)
            )
        if pooling := vertex.pooling:
            ones = op("Expand", 1.0, op.join([op.size(frames, 0), op.constant([1, 1])]))
            counts = op(
                "Cast", self.sum_ranges(vertex, ones, self._window, frames), to=TensorProto.BOOL
            )
            on_period = self.is_phase(frames, pooling.period if pooling.strict else 1)
            return op("And", op("Reshape", counts, [-1]), on_period)
        return op.fold("And", [self.can_read(part, frames) for part in vertex.parts or [Part()]])

    def where(self, mask: Value, rows: Value) -> Value:
        """Zero elsewhere. A product would keep a NaN."""
        return self._op("Where", self._op("Reshape", mask, [-1, 1, 1]), rows, 0.0)

    def sum_ranges(self, vertex: Vertex, rows: Value, grid: Grid, frames: Value) -> Value:
        """What a pooling vertex sums for each of `frames`, of rows that lie on `grid`."""
        op, pooling, own = self._op, vertex.pooling, self.frames(grid)
        assert pooling
        on_grid = self.is_phase(own, pooling.offsets.step, pooling.offsets.start)
        poolable = op("And", self.has(next(vertex.terms()).node, own), on_grid)
        padded = op("Pad", self.where(poolable, rows), [1, 0, 0, 0, 0, 0])
        totals = op("CumSum", op("Cast", padded, to=TensorProto.DOUBLE), 0)
        anchors, step = self.rounded(frames, pooling.period), grid.step or 1
        before = Grid(grid.first - step, step, 0)  # Row n of `totals` sums up to this grid's nth.
        ends = (op("Add", anchors, end) for end in (pooling.offsets[-1], pooling.offsets[0] - 1))
        return op("Sub", *(self.pick(totals, before, end) for end in ends))
