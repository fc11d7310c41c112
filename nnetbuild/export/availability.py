"""Which frames of a vertex can be computed, as ONNX operations.

IfDefined, Failover and pooling depend on that, and it depends on the length of the input.
"""

from onnx import TensorProto

from nnetbuild.config.descriptors import Choice, Part
from nnetbuild.errors import InputError
from nnetbuild.export.frame_grids import FrameArithmetic, Grid
from nnetbuild.export.onnx_graph import GraphBuilder, Value
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.graph.wiring import Vertex


class AvailabilityMasks:
    """Builds masks: for a vector of frames, a vector that says which of them can be computed."""

    def __init__(self, op: GraphBuilder, graph: Graph, arithmetic: FrameArithmetic) -> None:
        self._op = op
        self._graph = graph
        self._arithmetic = arithmetic
        inputs = arithmetic.input_grid
        # Nothing is read outside these frames.
        self._wide_grid = Grid(inputs.first - graph.reach, 1, inputs.overhang + graph.reach)
        self._masks: dict[str, Value | None] = {}  # On the wide grid. None while it is being built.

    def of_part(self, part: Part, frames: Value) -> Value:
        """Return whether a part of a descriptor can be computed at each of `frames`."""
        arithmetic = self._arithmetic
        conditions = [arithmetic.has_phase(frames, modulus=1)]  # True everywhere.
        for term in part.terms:
            if not term.pinned:
                conditions.append(self._of_vertex(term.node, arithmetic.read_by(term, frames)))
        for choice in part.choices:
            if choice.kind != "IfDefined":
                conditions.append(self._of_choice(choice, frames))
        return self._op.fold("And", conditions)

    def pooled_sums(self, vertex: Vertex, rows: Value, grid: Grid, frames: Value) -> Value:
        """Return the sums that a pooling vertex takes at `frames`, in double precision.

        `rows`, (frames, sequences, dim), lie on `grid`. Only those count at which the vertex's
        input can be computed.
        """
        op = self._op
        arithmetic = self._arithmetic
        pooling = vertex.pooling
        assert pooling
        row_frames = arithmetic.frames_of(grid)
        is_in_step = arithmetic.has_phase(row_frames, pooling.offsets.step, pooling.offsets.start)
        is_available = self._of_vertex(next(vertex.terms()).node, row_frames)
        is_pooled = op("Reshape", op("And", is_available, is_in_step), [-1, 1, 1])
        rows = op("Where", is_pooled, rows, 0.0)  # A product would keep a NaN.

        # Each sum is the difference of two running totals. They start a frame early, from 0.
        padded = op("Pad", rows, [1, 0, 0, 0, 0, 0])
        totals = op("CumSum", op("Cast", padded, to=TensorProto.DOUBLE), 0)
        step = grid.step or 1
        totals_grid = Grid(grid.first - step, step, overhang=0)
        anchors = arithmetic.round_down(frames, pooling.period)

        def totals_up_to(offset: int) -> Value:
            return arithmetic.pick(totals, totals_grid, op("Add", anchors, offset))

        return op("Sub", totals_up_to(pooling.offsets[-1]), totals_up_to(pooling.offsets[0] - 1))

    def _of_choice(self, choice: Choice, frames: Value) -> Value:
        """A Failover needs any of its options, and a Switch the one whose turn it is."""
        masks = [self.of_part(option, frames) for option in choice.options]
        if choice.kind == "Switch":
            masks = [
                self._op("And", mask, self._arithmetic.has_phase(frames, len(masks), phase))
                for phase, mask in enumerate(masks)
            ]
        return self._op.fold("Or", masks)

    def _of_vertex(self, name: str, frames: Value) -> Value:
        vertex = self._graph.vertices[name]
        if name not in self._masks:
            self._masks[name] = None
            self._masks[name] = self._on_wide_grid(vertex)
        mask = self._masks[name]
        if mask is None:
            raise InputError("a recurrence through Failover has no ONNX form", vertex.node.place)
        return self._arithmetic.pick(mask, self._wide_grid, frames)

    def _on_wide_grid(self, vertex: Vertex) -> Value:
        op = self._op
        arithmetic = self._arithmetic
        frames = arithmetic.frames_of(self._wide_grid)
        if vertex.name in self._graph.timed_inputs:
            end = arithmetic.end_of(arithmetic.input_grid)
            has_begun = op("GreaterOrEqual", frames, arithmetic.input_grid.first)
            return op("And", has_begun, op("Less", frames, end))
        if pooling := vertex.pooling:
            ones = op("Expand", 1.0, op.join([op.size(frames, 0), op.constant([1, 1])]))
            counts = self.pooled_sums(vertex, ones, self._wide_grid, frames)
            pools_any = op("Cast", counts, to=TensorProto.BOOL)
            is_on_period = arithmetic.has_phase(frames, pooling.period if pooling.strict else 1)
            return op("And", op("Reshape", pools_any, [-1]), is_on_period)
        return op.fold("And", [self.of_part(part, frames) for part in vertex.parts or [Part()]])
