"""The frames at which each vertex is computed, when the length is known only as the model runs.

Each vertex is computed on an even grid that covers the frames it is needed at. A grid may hold
further frames, whose values mean nothing and reach no output. Frame 0 is the first of the output.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnetbuild.config.descriptors import Term
from nnetbuild.export.onnx_graph import GraphBuilder, Value
from nnetbuild.nnet.frames import as_array
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.plan.demand import needed_frames


class Grid(NamedTuple):
    """Evenly spaced frames, from a fixed one to about the end of the output."""

    first: int
    step: int  # 0 for a single frame.
    overhang: int  # How far it may reach beyond the output's last frame.


def find_grids(graph: Graph, outputs: Sequence[str], stride: int) -> dict[str, Grid]:
    """Return a grid for each vertex that is needed for every `stride`-th frame of `outputs`.

    The grids cover what the planner asks for at some sample lengths. All the vertices of a
    recurrence get the same one.
    """
    left, right = graph.context(graph.main_output)
    needed = defaultdict(list)
    overhangs = defaultdict(list)
    for length in _sample_lengths(graph, shortest_output(graph, outputs), stride):
        offered = range(-left, length + right)
        availability = graph.availability(offered) if graph.has_choices else None
        wanted = range(0, length, stride)
        for name, frames in needed_frames(graph, outputs, wanted, availability).items():
            needed[name].append(as_array(frames))
            overhangs[name].append(int(frames[-1]) - (length - 1))

    grids: dict[str, Grid] = {}
    for block in graph.blocks:
        names = [vertex.name for vertex in block.vertices if vertex.name in needed]
        if not names:
            continue
        all_frames = np.unique(np.concatenate([part for name in names for part in needed[name]]))
        grid = Grid(
            first=int(all_frames[0]),
            step=math.gcd(*np.diff(all_frames).tolist()),
            overhang=max(max(overhangs[name]) for name in names),
        )
        grids |= dict.fromkeys(names, grid)
    return grids


def shortest_output(graph: Graph, outputs: Sequence[str]) -> int:
    """Return the fewest frames of the outputs that can be computed at once.

    That is 1, unless a pooling must look further than the context for a frame to pool.
    """
    left, right = graph.context(graph.main_output)
    for length in range(1, 2 * graph.reach):
        availability = graph.availability(range(-left, length + right))
        if all(availability.can_compute(name, np.arange(length)).all() for name in outputs):
            return length
    return 1


def _sample_lengths(graph: Graph, shortest: int, stride: int) -> Iterator[int]:
    """Yield a short and a long output length for each phase of the graph's period."""
    period = math.lcm(stride, graph.modulus)
    for base in (shortest, 2 * graph.reach + period):
        yield from range(base, base + period)


class FrameArithmetic:
    """ONNX operations on vectors of frame numbers. `input_length` is a scalar, with the context."""

    def __init__(self, op: GraphBuilder, graph: Graph, input_length: Value) -> None:
        left, right = graph.context(graph.main_output)
        self.input_grid = Grid(first=-left, step=1, overhang=right)
        self._op = op
        self._output_length = op("Sub", input_length, left + right)
        self._frames: dict[Grid, Value] = {}

    def end_of(self, grid: Grid) -> Value:
        """Return the first frame that the grid cannot reach, as a scalar."""
        return self._op("Add", self._output_length, grid.overhang)

    def frames_of(self, grid: Grid) -> Value:
        """Return the grid's frames, of which there is always one at least."""
        op = self._op
        if grid not in self._frames:
            end = op("Max", self.end_of(grid), grid.first + 1)
            if grid.step:
                self._frames[grid] = op("Range", grid.first, end, grid.step)
            else:
                self._frames[grid] = op.constant([grid.first])
        return self._frames[grid]

    def pick(self, values: Value, grid: Grid, frames: Value) -> Value:
        """Return the rows at `frames` of values that lie on `grid`. Past an end, that end's row."""
        op = self._op
        rows = op("Div", op("Sub", frames, grid.first), grid.step or 1)
        rows = op("Max", rows, 0)
        last_row = op("Sub", op.size(values, 0), 1)
        return op("Gather", values, op("Min", rows, last_row))

    def read_by(self, term: Term, frames: Value) -> Value:
        """Return the frame of its node that a term reads for each of `frames`."""
        op = self._op
        for shift, modulus in term.rounds:
            frames = self.round_down(op("Add", frames, shift), modulus)
        if term.pinned:
            frames = op("Mul", frames, 0)
        return op("Add", frames, term.offset)

    def round_down(self, frames: Value, modulus: int) -> Value:
        """Return each frame rounded down to a multiple of `modulus`."""
        return self._op("Sub", frames, self._op("Mod", frames, modulus))

    def has_phase(self, frames: Value, modulus: int, phase: int = 0) -> Value:
        """Return whether each frame equals `phase`, modulo `modulus`."""
        return self._op("Equal", self._op("Mod", frames, modulus), phase % modulus)
