"""The checked graph: every name resolves, every dimension agrees, and every cycle can start."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.config.descriptors import Descriptor, Term, checked_modulus
from nnetbuild.config.limits import MAX_CONTEXT
from nnetbuild.errors import InputError, located, quoted
from nnetbuild.nnet.frames import as_array
from nnetbuild.nnet.graph.availability import Availability
from nnetbuild.nnet.graph.checks import check_names, checked_input_dim
from nnetbuild.nnet.graph.nodes import (
    ComponentNode,
    ComponentsByName,
    InputNode,
    Node,
    OutputNode,
)
from nnetbuild.nnet.graph.wiring import Block, Vertex, blocks_of, vertices_of
from nnetbuild.nnet.graph.x_index import without_x


class Graph:
    """A network's wiring, checked against its components. It holds no tensors and never changes.

    A mistake raises InputError, at the line of its node or else at `source`.
    """

    nodes: dict[str, Node]  # As they were given.
    vertices: dict[str, Vertex]  # The nodes, their copies at other x, and gathered inputs.
    blocks: list[Block]  # Each comes after those that it reads.
    order: list[Node]  # The nodes, in the order of the blocks.
    dims: dict[str, int]  # Of every vertex.
    inputs: dict[str, int]  # The dimension of each input node.
    outputs: dict[str, int]  # The dimension of each output node.
    timed_inputs: list[str]  # Those that exist only at the frames on offer: all but an i-vector.
    main_input: str
    main_output: str
    modulus: int  # The smallest shift in time that changes nothing about the wiring.
    has_choices: bool  # Whether what is read can depend on which frames are on offer.
    reach: int  # More frames than any path spans, unless it goes round a recurrence twice.

    def __init__(
        self, nodes: Mapping[str, Node], components: ComponentsByName, source: str
    ) -> None:
        self.nodes = dict(nodes)
        for node in nodes.values():
            with located(node.place, f"node {quoted(node.name)}"):
                check_names(node, nodes, components)

        self.vertices = {
            vertex.name: vertex
            for node in without_x(nodes, components)
            for vertex in vertices_of(node, components)
        }
        self.blocks = blocks_of(self.vertices)
        vertices = [vertex for block in self.blocks for vertex in block.vertices]
        self.order = [nodes[vertex.name] for vertex in vertices if vertex.name in nodes]
        self.dims = _checked_dims(vertices, self.order, components)
        self._find_inputs_and_outputs(source)

        parts = [part for vertex in vertices for part in vertex.parts]
        with located(source):
            self.modulus = checked_modulus(math.lcm(*(part.modulus for part in parts)))
        has_pooling = any(vertex.pooling for vertex in vertices)
        self.has_choices = has_pooling or any(part.choices for part in parts)
        self.reach = _longest_span(self.blocks) + 1

    def _find_inputs_and_outputs(self, source: str) -> None:
        self.inputs = self._dims_of(InputNode)
        self.outputs = self._dims_of(OutputNode)
        if not self.outputs:
            raise InputError("there is no output; add 'output-node name=output input=...'", source)
        if not self.inputs:
            raise InputError("there is no input; add 'input-node name=input dim=...'", source)
        self.timed_inputs = [name for name in self.inputs if name != "ivector"] or list(self.inputs)
        self.main_input = "input" if "input" in self.inputs else self.timed_inputs[0]
        self.main_output = "output" if "output" in self.outputs else next(iter(self.outputs))

    def _dims_of(self, kind: type[Node]) -> dict[str, int]:
        return {
            name: self.dims[name] for name, node in self.nodes.items() if isinstance(node, kind)
        }

    def output_for(self, name: str) -> str:
        """Return the name of the output that gives a node's value, in `with_outputs_for`."""
        return name if name in self.outputs else f"{name} output"  # No node's name holds a space.

    def with_outputs_for(self, hidden: Sequence[str], components: ComponentsByName) -> "Graph":
        """Return a graph that also has an output for each of the named hidden nodes."""
        if not hidden:
            return self
        nodes = dict(self.nodes)
        for name in hidden:
            output = self.output_for(name)
            nodes[output] = OutputNode(
                output, nodes[name].place, Descriptor.of_node(name), "linear"
            )
        return Graph(nodes, components, "the network")

    def availability(self, offered: range) -> Availability:
        """Work out which frames of each vertex can be computed from the input frames `offered`."""
        return Availability(self.blocks, self.timed_inputs, offered, self.reach)

    def context(self, name: str) -> tuple[int, int]:
        """Return how many frames of input a node needs before and after each of its frames."""
        return self._contexts[name]

    def sources_of(self, name: str) -> set[str]:
        """Return the names of all the vertices that a vertex depends on, itself included."""
        sources = {name}
        waiting = [name]
        while waiting:
            unseen = {term.node for term in self.vertices[waiting.pop()].terms()} - sources
            sources |= unseen
            waiting += unseen
        return sources

    @cached_property
    def is_local(self) -> bool:
        """Whether an output frame is the same wherever a piece of input starts and ends."""
        return self.modulus == 1 and not self.has_choices and not self.pins_its_input

    @cached_property
    def pins_its_input(self) -> bool:
        """Whether a ReplaceIndex takes one fixed frame of the main input, or of what it feeds."""
        return any(
            term.pinned and self.main_input in self.sources_of(term.node)
            for vertex in self.vertices.values()
            for term in vertex.terms()
        )

    @cached_property
    def _contexts(self) -> dict[str, tuple[int, int]]:
        """As Kaldi finds them: offer some frames at each phase, and see what can be computed."""
        contexts = dict.fromkeys(self.nodes, (0, 0))
        for phase in range(self.modulus):
            offered = range(phase, phase + 2 * (self.reach + self.modulus))
            availability = self.availability(offered)
            for name, (left, right) in contexts.items():
                before, after = _lost_at_edges(availability.can_compute(name, as_array(offered)))
                if max(before, after) <= self.reach:
                    contexts[name] = max(left, before), max(right, after)
                elif name in self.outputs:
                    raise InputError(
                        f"node {quoted(name)} cannot be computed at every frame; read a "
                        "StatisticsPoolingComponent through Round(), with its input-period",
                        self.nodes[name].place,
                    )
        return contexts


def _checked_dims(
    vertices: Sequence[Vertex], nodes: Sequence[Node], components: ComponentsByName
) -> dict[str, int]:
    """Return the dimension of every vertex, having checked that each node's input suits it."""
    dims = {}
    for vertex in vertices:
        node = vertex.node
        if isinstance(node, ComponentNode):
            component = components[node.component]
            is_input = vertex.is_gathered_input
            dims[vertex.name] = component.input_dim if is_input else component.output_dim
        elif not isinstance(node, OutputNode):
            dims[vertex.name] = node.dim
    for node in nodes:
        with located(node.place, f"node {quoted(node.name)}"):
            input_dim = checked_input_dim(node, dims, components)
        if isinstance(node, OutputNode):
            dims[node.name] = input_dim
    return dims


def _lost_at_edges(can_compute: Array) -> tuple[int, int]:
    """Return how many frames lie before and after the unbroken run around a mask's middle."""
    length = len(can_compute)
    gaps = np.flatnonzero(~can_compute)
    last_gap_before = int(gaps[gaps < length // 2].max(initial=-1))
    first_gap_after = int(gaps[gaps >= length // 2].min(initial=length))
    return last_gap_before + 1, length - first_gap_after


def _longest_span(blocks: Sequence[Block]) -> int:
    """Return a bound on how far in time any path leads, going around no cycle twice."""
    spans: dict[str, int] = {}
    for block in blocks:
        up_to_block = 0
        within_block = 0
        for vertex in block.vertices:
            for term in vertex.terms():
                distance = _farthest_shift(vertex, term)
                if term.node in spans:
                    up_to_block = max(up_to_block, spans[term.node] + distance)
                else:
                    within_block += distance
        span = up_to_block + within_block
        if span > MAX_CONTEXT:
            node = block.vertices[0].node
            raise InputError(
                f"node {quoted(node.name)}: its context is above the limit of "
                f"{MAX_CONTEXT:,} frames",
                node.place,
            )
        spans |= {vertex.name: span for vertex in block.vertices}
    return max(spans.values())


def _farthest_shift(vertex: Vertex, term: Term) -> int:
    """Return a bound on the distance from a frame of the vertex to the one that the term reads."""
    period = vertex.pooling.period if vertex.pooling else 0
    rounding = sum(abs(shift) + modulus for shift, modulus in term.rounds)
    return period + abs(term.offset) + rounding
