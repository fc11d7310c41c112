"""From the graph to steps, with convolutions run once along time.

Where a convolution's x is a splice of evenly spaced frames, its output at time t is a window of
slices, Append(s(t + o1), s(t + o2), ...), of a single sequence s. So the step computes s, and the
node's readers get that Append in place of its name. A convolution or pooling among those readers
then meets the same pattern, an element-wise component runs on s itself, and an affine layer reads
s at offsets. Anything else reads whole windows, so the result never changes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from nnetbuild.config.descriptors import Descriptor, Part
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.graph.nodes import ComponentNode, DimRangeNode, InputNode, Node
from nnetbuild.nnet.graph.wiring import Vertex


class Action(Enum):
    COPY = auto()  # The input as it is.
    NARROW = auto()  # Some of its columns.
    ROWS = auto()  # The component, on whole rows.
    SHARED = auto()  # The component, on each slice once.
    SWEEP = auto()  # The component's filter, along time.
    POOL = auto()  # The component, on ranges of frames.
    HOISTED = auto()  # An affine map in a recurrence, which first does all that it can at once.


@dataclass(frozen=True)
class Step:
    """Computes `value`. The node's row at t is `value` at t + each of `window`."""

    action: Action
    vertex: Vertex
    value: str
    parts: tuple[Part, ...]  # In terms of earlier values.
    window: tuple[int, ...] = (0,)
    taps: tuple[int, ...] = (0,)  # Frame t of the value reads `parts` at t + each of these.
    dims: tuple[int, ...] = ()  # Of the parts.
    recurrence: str | None = None  # The same for all steps of one.

    @property
    def node(self) -> Node:
        return self.vertex.node


def lower(graph: Graph, components: Mapping[str, Component[Any]], *, share: bool) -> list[Step]:
    """The steps of a recurrence come one after another."""
    lowering = _Lowering(graph)
    for block in graph.blocks:
        inputs = [
            tuple(piece for part in vertex.parts for piece in lowering.expand(part))
            for vertex in block.vertices
        ]
        for vertex, parts in zip(block.vertices, inputs, strict=True):
            node, step = vertex.node, None
            if isinstance(node, InputNode):
                continue
            if vertex.is_gathered_input or not isinstance(node, ComponentNode):
                action = Action.NARROW if isinstance(node, DimRangeNode) else Action.COPY
            else:
                action = Action.POOL if vertex.pooling else Action.ROWS
                if share and not block.is_recurrent:
                    step = lowering.shared_step(vertex, components[node.component], parts)
                elif share and components[node.component].affine_map():
                    action = Action.HOISTED
            step = step or Step(action, vertex, vertex.name, parts)
            if block.is_recurrent:
                step = replace(step, recurrence=block.vertices[0].name)
            lowering.add(step)
    return lowering.steps


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.steps: list[Step] = []
        self._dims = dict(graph.dims)
        self._windowed: dict[str, Step] = {}  # By node.
        self._assembled: set[str] = set()

    def add(self, step: Step) -> None:
        self.steps.append(replace(step, dims=tuple(map(self._dim, step.parts))))
        if step.value != step.vertex.name:
            self._windowed[step.vertex.name] = step
            self._dims[step.value] = self._dims[step.vertex.name] // len(step.window)

    def _dim(self, part: Part) -> int:
        term = next(part.all_terms(), None)
        return self._dims[term.node] if term else max(inner.constant_dim for inner in part.nested())

    def expand(self, part: Part) -> list[Part]:
        """A part with its windowed nodes replaced by their slices."""
        windowed = [self._windowed.get(term.node) for term in part.all_terms()]
        steps = [step for step in windowed if step]
        sliced_alike = len(steps) == len(windowed) and len({len(s.window) for s in steps}) == 1
        if part.choices or not sliced_alike:
            for step in steps:
                self._assemble(step)
            return [part]
        count = len(steps[0].window)
        return [
            Part(
                tuple(
                    replace(term, node=step.value, offset=term.offset + step.window[index])
                    for term, step in zip(part.terms, steps, strict=True)
                ),
                part.constant,
                part.constant_dim // count,
            )
            for index in range(count)
        ]

    def _assemble(self, step: Step) -> None:
        """Make a windowed node's whole rows, for a sum whose terms are not sliced alike."""
        if step.vertex.name not in self._assembled:
            self._assembled.add(step.vertex.name)
            (sequence,) = Descriptor.of_node(step.value).parts
            parts = tuple(sequence.shifted(offset) for offset in step.window)
            self.add(Step(Action.COPY, step.vertex, step.vertex.name, parts))

    def shared_step(
        self, vertex: Vertex, component: Component[Any], parts: tuple[Part, ...]
    ) -> Step | None:
        if component.is_random or any(part.choices for part in parts):
            return None
        if sweep := component.sweep():
            channels = self._split(parts, sweep.channels)
            splices = [_as_splice(channel, sweep.size) for channel in channels]
            spacings = {spacing for _, spacing in splices}
            if len(spacings) != 1 or not (spacing := spacings.pop()):
                return None
            starts = range(0, sweep.size - sweep.taps + 1, sweep.step)
            return _windowed_step(
                Action.SWEEP,
                vertex,
                tuple(part for first, _ in splices for part in first),
                window=tuple(start * spacing for start in starts),
                taps=tuple(tap * spacing for tap in range(sweep.taps)),
            )
        for count in range(len(parts), 1, -1):
            first, spacing = _as_splice(parts, count)
            if spacing and component.can_share(component.input_dim // count):
                window = tuple(index * spacing for index in range(count))
                return _windowed_step(Action.SHARED, vertex, first, window)
        return None

    def _split(self, parts: Sequence[Part], count: int) -> list[Sequence[Part]]:
        """`count` runs of parts of equal dimension, or none if a part straddles two."""
        dims = [self._dim(part) for part in parts]
        run_dim, runs, start, filled = sum(dims) // count, [], 0, 0
        for end, dim in enumerate(dims, 1):
            filled += dim
            if filled > run_dim:
                return []
            if filled == run_dim:
                runs.append(parts[start:end])
                start, filled = end, 0
        return runs


def _as_splice(parts: Sequence[Part], count: int) -> tuple[tuple[Part, ...], int]:
    """See parts as `count` copies of the first few, evenly spaced in time.

    Returns those few and the spacing, which is 0 if the parts are no such splice.
    """
    length, rest = divmod(len(parts), count)
    if rest or count < 2:
        return (), 0
    first = tuple(parts[:length])
    pairs = zip(Descriptor(first).terms(), Descriptor(tuple(parts[length:])).terms(), strict=False)
    spacing = next((later.offset - term.offset for term, later in pairs if not term.pinned), 0)
    expected = (part.shifted(index * spacing) for index in range(count) for part in first)
    matches = all(part == wanted for part, wanted in zip(parts, expected, strict=True))
    return first, spacing if matches else 0


def _windowed_step(
    action: Action,
    vertex: Vertex,
    parts: tuple[Part, ...],
    window: tuple[int, ...],
    taps: tuple[int, ...] = (0,),
) -> Step:
    # A window of one slice is the node itself. No node's name can hold a space.
    value = vertex.name if len(window) == 1 else f"{vertex.name} slices"
    return Step(action, vertex, value, parts, window, taps)
