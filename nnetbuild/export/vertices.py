"""One vertex in ONNX: reading its descriptor, and applying its component.

The value of a vertex is (frames, sequences, dim), with a row for each frame of its grid.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from nnetbuild.config.descriptors import Choice, Part, Term
from nnetbuild.errors import located, quoted
from nnetbuild.export.availability import AvailabilityMasks
from nnetbuild.export.components import convert, convert_pooling
from nnetbuild.export.frame_grids import FrameArithmetic, Grid
from nnetbuild.export.onnx_graph import GraphBuilder, Value
from nnetbuild.nnet.graph.nodes import ComponentNode, DimRangeNode
from nnetbuild.nnet.graph.wiring import Vertex
from nnetbuild.nnet.network import Network


class Scope(NamedTuple):
    """Where a descriptor is computed: on a whole grid, or in a loop on one frame of it."""

    op: GraphBuilder
    grid: Grid
    read_term: Callable[[Term], Value]  # Without the term's scale.
    select_frames: Callable[[Value], Value]  # From a value for the whole grid, the scope's frames.


class VertexTranslator:
    """Holds the `values` of the vertices that are translated so far, and builds on them."""

    def __init__(self, op: GraphBuilder, network: Network, grids: dict[str, Grid]) -> None:
        self.op = op
        self.graph = network.graph
        self.grids = grids
        self.values: dict[str, Value] = {}
        self._components = network.components
        self._num_sequences = op.size(self.graph.main_input, 0)
        input_length = op("Squeeze", op.size(self.graph.main_input, 1))
        self.arithmetic = FrameArithmetic(op, self.graph, input_length)
        self._availability = AvailabilityMasks(op, self.graph, self.arithmetic)

    def add_input(self, name: str) -> None:
        """Take in an input of the model: (sequences, frames, dim), or else (sequences, dim)."""
        if name in self.graph.timed_inputs:
            self.values[name] = self.op("Transpose", name, perm=[1, 0, 2])
            self.grids[name] = self.arithmetic.input_grid
        else:
            self.values[name] = self.op("Unsqueeze", name, [0])
            self.grids[name] = Grid(first=0, step=0, overhang=0)

    def add_vertex(self, vertex: Vertex) -> None:
        """Compute all the frames of a vertex that is in no recurrence."""
        grid = self.grids[vertex.name]
        frames = self.arithmetic.frames_of(grid)
        if vertex.pooling:
            source = next(vertex.terms()).node
            sums = partial(
                self._availability.pooled_sums, vertex, grid=self.grids[source], frames=frames
            )
            value = convert_pooling(self.op, self.component_of(vertex), self.values[source], sums)
        else:
            parts = [self.part_on_grid(part, grid) for part in vertex.parts]
            if not parts:  # The component reads nothing, but needs the shape of its output.
                parts = [self.filled(self.op, 0, dim=1, frames=frames)]
            value = self.apply(self.op, vertex, parts)
        self.values[vertex.name] = value

    def component_of(self, vertex: Vertex) -> Any:
        """Return the component that the vertex applies, or None."""
        node = vertex.node
        if isinstance(node, ComponentNode) and not vertex.is_gathered_input:
            return self._components[node.component]
        return None

    def apply(self, op: GraphBuilder, vertex: Vertex, parts: Sequence[Value]) -> Value:
        """Return the vertex's value, from those of its descriptor's parts."""
        rows = op.join(parts)
        node = vertex.node
        if isinstance(node, DimRangeNode):
            return op("Slice", rows, [node.dim_offset], [node.dim_offset + node.dim], [2])
        component = self.component_of(vertex)
        if not component:
            return rows
        with located(node.place, f"node {quoted(node.name)}"):
            return convert(op, component, rows)

    def dim_of(self, part: Part) -> int:
        """Return the number of columns of a part."""
        if term := next(part.all_terms(), None):
            return self.graph.dims[term.node]
        return max(inner.constant_dim for inner in part.nested())

    def filled(self, op: GraphBuilder, value: float, dim: int, frames: Value) -> Value:
        """Return a value of shape (len(frames), sequences, dim) that is filled with a number."""
        shape = op.join([op.size(frames, 0), self._num_sequences, op.constant([dim])])
        return op("Expand", float(value), shape)

    def term_on_grid(self, term: Term, grid: Grid) -> Value:
        """Return what a term reads for each frame of the grid, without its scale."""
        frames = self.arithmetic.frames_of(grid)
        if term.node not in self.values:  # An option that is never taken.
            return self.filled(self.op, 0, self.graph.dims[term.node], frames)
        value = self.values[term.node]
        source_grid = self.grids[term.node]
        reads_same_frame = term == Term(term.node, scale=term.scale)
        if reads_same_frame and source_grid == grid:
            return value
        return self.arithmetic.pick(value, source_grid, self.arithmetic.read_by(term, frames))

    def part_on_grid(self, part: Part, grid: Grid) -> Value:
        """Return a part's value for each frame of the grid."""
        read_term = partial(self.term_on_grid, grid=grid)
        scope = Scope(self.op, grid, read_term, select_frames=lambda value: value)
        return self.part_in_scope(part, scope)

    def part_in_scope(self, part: Part, scope: Scope) -> Value:
        """Return the sum of a part's terms, choices and constant."""
        op = scope.op
        frames = self.arithmetic.frames_of(scope.grid)
        addends = [op.scaled(scope.read_term(term), term.scale) for term in part.terms]
        for choice in part.choices:
            masks = self._option_masks(choice, frames)
            # IfDefined has no second option.
            for option, mask in zip(choice.options, masks, strict=False):
                is_taken = scope.select_frames(self.op("Reshape", mask, [-1, 1, 1]))
                addends.append(op("Where", is_taken, self.part_in_scope(option, scope), 0.0))
        if part.constant or not addends:
            scope_frames = scope.select_frames(frames)
            addends.append(self.filled(op, part.constant, self.dim_of(part), scope_frames))
        return op.fold("Add", addends)

    def _option_masks(self, choice: Choice, frames: Value) -> list[Value]:
        """Return, for each option, whether it is the one taken at each of `frames`."""
        if choice.kind == "Switch":
            count = len(choice.options)
            return [self.arithmetic.has_phase(frames, count, phase) for phase in range(count)]
        takes_first = self._availability.of_part(choice.options[0], frames)
        return [takes_first, self.op("Not", takes_first)]
