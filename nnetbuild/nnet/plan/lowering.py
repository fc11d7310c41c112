"""From the graph to instructions, with convolutions run once along time.

Where a convolution's x is a splice of evenly spaced frames, its output at time t is a window of
slices, Append(s(t + o1), s(t + o2), ...), of a single sequence s. So the instruction computes s,
and the node's readers get that Append in place of its name. A convolution or pooling among those
readers then meets the same pattern, an element-wise component runs on s itself, and an affine
layer reads s at offsets. Anything else reads whole windows, so the result never changes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from nnetbuild.config.descriptors import Descriptor, Part
from nnetbuild.nnet.components.base import Component, Sweep
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.graph.nodes import (
    ComponentsByName,
    DimRangeNode,
    InputNode,
    Node,
    component_of,
)
from nnetbuild.nnet.graph.wiring import Block, Vertex


class Action(Enum):
    """What an instruction makes of its input."""

    COPY = auto()  # The input as it is.
    NARROW = auto()  # Some of its columns.
    ROWS = auto()  # The component, on whole rows.
    SHARED = auto()  # The component, on each slice once.
    SWEEP = auto()  # The component's filter, along time.
    POOL = auto()  # The component, on ranges of frames.
    HOISTED = auto()  # An affine map in a recurrence, which first does all that it can at once.


@dataclass(frozen=True)
class Instruction:
    """How to compute the tensor named `value`, at whichever frames a plan comes to need.

    The node's row at frame t is `value` at t + each of `window`, side by side.
    """

    action: Action
    vertex: Vertex
    value: str
    parts: tuple[Part, ...]  # The input, in terms of earlier values.
    window: tuple[int, ...] = (0,)
    taps: tuple[int, ...] = (0,)  # Frame t of the value reads `parts` at t + each of these.
    dims: tuple[int, ...] = ()  # Of the parts.
    recurrence: str | None = None  # A name that all the instructions of one recurrence share.

    @property
    def node(self) -> Node:
        """The node that it computes, or whose input it gathers."""
        return self.vertex.node


def lower(graph: Graph, components: ComponentsByName, *, share: bool) -> list[Instruction]:
    """Return the instructions in an order that can be run, with those of a recurrence together.

    Without `share`, nothing is rewritten: every component runs on whole rows.
    """
    lowering = _Lowering(graph, components, share=share)
    for block in graph.blocks:
        lowering.add_block(block)
    return lowering.instructions


class _Lowering:
    """The instructions so far. A node is windowed if its instruction computes only its slices."""

    def __init__(self, graph: Graph, components: ComponentsByName, *, share: bool) -> None:
        self.instructions: list[Instruction] = []
        self._components = components
        self._share = share
        self._dims = dict(graph.dims)
        self._windowed: dict[str, Instruction] = {}  # By node.
        self._assembled: set[str] = set()  # The windowed nodes that also exist as whole rows.

    def add_block(self, block: Block) -> None:
        # All inputs come first: they may add instructions, which must not split a recurrence.
        inputs = [self._input_of(vertex) for vertex in block.vertices]
        for vertex, parts in zip(block.vertices, inputs, strict=True):
            if isinstance(vertex.node, InputNode):
                continue
            instruction = self._instruction(vertex, parts, is_recurrent=block.is_recurrent)
            if block.is_recurrent:
                instruction = replace(instruction, recurrence=block.vertices[0].name)
            self._add(instruction)

    def _add(self, instruction: Instruction) -> None:
        dims = tuple(self._dim(part) for part in instruction.parts)
        self.instructions.append(replace(instruction, dims=dims))
        name = instruction.vertex.name
        if instruction.value != name:
            self._windowed[name] = instruction
            self._dims[instruction.value] = self._dims[name] // len(instruction.window)

    def _dim(self, part: Part) -> int:
        if term := next(part.all_terms(), None):
            return self._dims[term.node]
        return max(option.constant_dim for option in part.nested())

    def _input_of(self, vertex: Vertex) -> tuple[Part, ...]:
        return tuple(sliced for part in vertex.parts for sliced in self._in_slices(part))

    def _in_slices(self, part: Part) -> list[Part]:
        """Return one part for each slice, if all its terms are windowed alike, or else the part."""
        terms = list(part.all_terms())
        sources = [self._windowed[term.node] for term in terms if term.node in self._windowed]
        window_lengths = {len(source.window) for source in sources}
        if part.choices or len(sources) != len(terms) or len(window_lengths) != 1:
            for source in sources:
                self._assemble_rows(source)
            return [part]
        num_slices = window_lengths.pop()
        slices = []
        for index in range(num_slices):
            slice_terms = tuple(
                replace(term, node=source.value, offset=term.offset + source.window[index])
                for term, source in zip(terms, sources, strict=True)
            )
            slices.append(Part(slice_terms, part.constant, part.constant_dim // num_slices))
        return slices

    def _assemble_rows(self, windowed: Instruction) -> None:
        """Make a windowed node's whole rows, for a reader that cannot take it slice by slice."""
        vertex = windowed.vertex
        if vertex.name in self._assembled:
            return
        self._assembled.add(vertex.name)
        (sequence,) = Descriptor.of_node(windowed.value).parts
        parts = tuple(sequence.shifted(offset) for offset in windowed.window)
        self._add(Instruction(Action.COPY, vertex, vertex.name, parts))

    def _instruction(
        self, vertex: Vertex, parts: tuple[Part, ...], *, is_recurrent: bool
    ) -> Instruction:
        component = component_of(vertex.node, self._components)
        if isinstance(vertex.node, DimRangeNode):
            action = Action.NARROW
        elif component is None or vertex.is_gathered_input:
            action = Action.COPY
        else:
            action = Action.POOL if vertex.pooling else Action.ROWS
            if self._share and not component.has_hooks:  # A hook must see whole rows.
                if is_recurrent and component.affine_map():
                    action = Action.HOISTED
                elif not is_recurrent and (swept := self._along_time(vertex, component, parts)):
                    return swept
        return Instruction(action, vertex, vertex.name, parts)

    def _along_time(
        self, vertex: Vertex, component: Component[Any], parts: tuple[Part, ...]
    ) -> Instruction | None:
        """Return an instruction that computes each slice once, if component and input allow it."""
        if component.is_random or any(part.choices for part in parts):
            return None
        if sweep := component.sweep():
            return self._swept(vertex, sweep, parts)
        for num_slices in range(len(parts), 1, -1):
            splice = _as_even_splice(parts, num_slices)
            if splice and component.can_share(component.input_dim // num_slices):
                window = tuple(index * splice.spacing for index in range(num_slices))
                value = _value_name(vertex, window)
                return Instruction(Action.SHARED, vertex, value, splice.first, window)
        return None

    def _swept(self, vertex: Vertex, sweep: Sweep, parts: tuple[Part, ...]) -> Instruction | None:
        """Return a filter along time, if x is the same even splice of frames in every channel."""
        splices = []
        for channel in self._split_evenly(parts, sweep.channels):
            splice = _as_even_splice(channel, sweep.size)
            if splice is None:
                return None
            splices.append(splice)
        spacings = {splice.spacing for splice in splices}
        if len(spacings) != 1:
            return None
        spacing = spacings.pop()
        starts = range(0, sweep.size - sweep.taps + 1, sweep.step)
        window = tuple(start * spacing for start in starts)
        return Instruction(
            Action.SWEEP,
            vertex,
            _value_name(vertex, window),
            parts=tuple(part for splice in splices for part in splice.first),
            window=window,
            taps=tuple(tap * spacing for tap in range(sweep.taps)),
        )

    def _split_evenly(self, parts: Sequence[Part], count: int) -> list[Sequence[Part]]:
        """Return `count` runs of parts of equal dimension, or none if a part straddles two."""
        dims = [self._dim(part) for part in parts]
        run_dim = sum(dims) // count
        runs = []
        start = 0
        filled = 0
        for end, dim in enumerate(dims, 1):
            filled += dim
            if filled > run_dim:
                return []
            if filled == run_dim:
                runs.append(parts[start:end])
                start = end
                filled = 0
        return runs


class _EvenSplice(NamedTuple):
    """The parts `first`, followed by copies of them, each `spacing` frames after the last."""

    first: tuple[Part, ...]
    spacing: int


def _as_even_splice(parts: Sequence[Part], num_copies: int) -> _EvenSplice | None:
    """See the parts as `num_copies` of the first few, evenly spaced in time, if they are that."""
    if num_copies < 2 or len(parts) % num_copies:
        return None
    length = len(parts) // num_copies
    first = tuple(parts[:length])
    spacing = _shift_between(first, tuple(parts[length:]))
    expected = (part.shifted(copy * spacing) for copy in range(num_copies) for part in first)
    if spacing and all(part == wanted for part, wanted in zip(parts, expected, strict=True)):
        return _EvenSplice(first, spacing)
    return None


def _shift_between(earlier: tuple[Part, ...], later: tuple[Part, ...]) -> int:
    """Return how many frames the first term that moves with time lies from its counterpart."""
    pairs = zip(Descriptor(earlier).terms(), Descriptor(later).terms(), strict=False)
    for term, counterpart in pairs:
        if not term.pinned:
            return counterpart.offset - term.offset
    return 0


def _value_name(vertex: Vertex, window: Sequence[int]) -> str:
    # A window of one slice is the node itself. No node's name can hold a space.
    return vertex.name if len(window) == 1 else f"{vertex.name} slices"
