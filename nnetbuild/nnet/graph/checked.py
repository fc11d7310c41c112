"""The checked graph: every name resolves, every dimension agrees, and every cycle can start."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from nnetbuild.config.descriptors import Part, checked_modulus
from nnetbuild.config.limits import MAX_CONTEXT, MAX_DIM
from nnetbuild.errors import InputError, located, quoted, suggestion
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.graph.availability import Availability
from nnetbuild.nnet.graph.frames import as_array
from nnetbuild.nnet.graph.nodes import ComponentNode, DimRangeNode, InputNode, Node, OutputNode
from nnetbuild.nnet.graph.wiring import blocks_of, vertices_of
from nnetbuild.nnet.graph.x_index import without_x


class Graph:
    def __init__(
        self, nodes: Mapping[str, Node], components: Mapping[str, Component[Any]], source: str
    ) -> None:
        self.nodes = dict(nodes)
        for node in nodes.values():
            with located(node.place, f"node {quoted(node.name)}"):
                self._check_names(node, components)
        self.vertices = {
            vertex.name: vertex
            for node in without_x(nodes, components)
            for vertex in vertices_of(node, components)
        }
        self.blocks = blocks_of(self.vertices)
        ordered = [vertex for block in self.blocks for vertex in block.vertices]
        self.order = [nodes[vertex.name] for vertex in ordered if vertex.name in nodes]
        self.dims: dict[str, int] = {}
        for vertex in ordered:
            if isinstance(node := vertex.node, ComponentNode):
                component = components[node.component]
                is_input = vertex.is_gathered_input
                self.dims[vertex.name] = component.input_dim if is_input else component.output_dim
            elif not isinstance(node, OutputNode):
                self.dims[vertex.name] = node.dim
        for node in self.order:
            with located(node.place, f"node {quoted(node.name)}"):
                self._check_dims(node, components)
        self.inputs = {n.name: n.dim for n in nodes.values() if isinstance(n, InputNode)}
        self.outputs = {
            n.name: self.dims[n.name] for n in nodes.values() if isinstance(n, OutputNode)
        }
        if not self.outputs:
            raise InputError("there is no output; add 'output-node name=output input=...'", source)
        if not self.inputs:
            raise InputError("there is no input; add 'input-node name=input dim=...'", source)
        self.timed_inputs = [name for name in self.inputs if name != "ivector"] or list(self.inputs)
        self.main_input = "input" if "input" in self.inputs else self.timed_inputs[0]
        self.main_output = "output" if "output" in self.outputs else next(iter(self.outputs))

        parts = [part for vertex in ordered for part in vertex.parts]
        with located(source):
            self.modulus = checked_modulus(math.lcm(*(part.modulus for part in parts)))
        self.has_choices = any(part.choices for part in parts) or any(v.pooling for v in ordered)
        self.reach = self._farthest_reach() + 1  # Frames, without going round a recurrence twice.

    def availability(self, offered: range) -> Availability:
        return Availability(self.blocks, self.timed_inputs, offered, self.reach)

    def context(self, name: str) -> tuple[int, int]:
        """The frames of input that a node needs before and after each of its own."""
        return self._contexts[name]

    def sources_of(self, name: str) -> set[str]:
        """All that a node depends on, itself included."""
        found, waiting = {name}, [name]
        while waiting:
            new = {term.node for term in self.vertices[waiting.pop()].terms()} - found
            found |= new
            waiting += new
        return found

    @cached_property
    def is_local(self) -> bool:
        """Whether an output frame is the same wherever a piece of input starts and ends."""
        return self.modulus == 1 and not self.has_choices and not self.pins_its_input

    @cached_property
    def pins_its_input(self) -> bool:
        return any(
            term.pinned and self.main_input in self.sources_of(term.node)
            for vertex in self.vertices.values()
            for term in vertex.terms()
        )

    @cached_property
    def _contexts(self) -> dict[str, tuple[int, int]]:
        """As Kaldi finds them: offer some frames at each phase, and see what can be computed."""
        contexts = dict.fromkeys(self.nodes, (0, 0))
        middle = self.reach + self.modulus
        for phase in range(self.modulus):
            offered = range(phase, phase + 2 * middle)
            availability = self.availability(offered)
            for name, (left, right) in contexts.items():
                gaps = np.flatnonzero(~availability.of(name, as_array(offered)))
                before = int(gaps[gaps < middle].max(initial=-1)) + 1
                after = 2 * middle - int(gaps[gaps >= middle].min(initial=2 * middle))
                if max(before, after) <= self.reach:
                    contexts[name] = max(left, before), max(right, after)
                elif name in self.outputs:
                    raise InputError(
                        f"node {quoted(name)} cannot be computed at every frame; read a "
                        "StatisticsPoolingComponent through Round(), with its input-period",
                        self.nodes[name].place,
                    )
        return contexts

    def _farthest_reach(self) -> int:
        """A bound on how far in time any path leads, going around no cycle twice."""
        reach: dict[str, int] = {}
        for block in self.blocks:
            inside = outside = 0
            for vertex in block.vertices:
                period = vertex.pooling.period if vertex.pooling else 0
                for term in vertex.terms():
                    distance = period + abs(term.offset) + sum(abs(s) + m for s, m in term.rounds)
                    if term.node in reach:
                        outside = max(outside, reach[term.node] + distance)
                    else:
                        inside += distance
            reach |= {vertex.name: inside + outside for vertex in block.vertices}
            if inside + outside > MAX_CONTEXT:
                node = block.vertices[0].node
                raise InputError(
                    f"node {quoted(node.name)}: its context is above the limit of "
                    f"{MAX_CONTEXT:,} frames",
                    node.place,
                )
        return max(reach.values())

    def _check_names(self, node: Node, components: Mapping[str, Component[Any]]) -> None:
        if isinstance(node, ComponentNode) and node.component not in components:
            hint = suggestion(node.component, components, list_all=False)
            raise InputError(f"there is no component {quoted(node.component)}{hint}")
        for term in node.input.terms():
            source = self.nodes.get(term.node)
            if source is None:
                hint = suggestion(term.node, self.nodes.keys() - {node.name}, list_all=False)
                if term.node in components:
                    hint = "; that is a component, which needs a component-node line"
                raise InputError(f"there is no node {quoted(term.node)}{hint}")
            if isinstance(source, OutputNode):
                raise InputError(f"{quoted(term.node)} is an output-node, which nothing can read")
            if isinstance(source, DimRangeNode) and isinstance(node, DimRangeNode):
                raise InputError(f"take the range from {source.input} itself, not from a range")

    def _part_dim(self, part: Part) -> int:
        dims = {term.node: self.dims[term.node] for term in part.all_terms()}
        dims |= {
            f"Const {i}" if i else "Const": p.constant_dim
            for i, p in enumerate(part.nested())
            if p.constant_dim
        }
        if len(set(dims.values())) > 1:
            listed = ", ".join(f"{name} has {dim}" for name, dim in dims.items())
            raise InputError(
                f"the arguments of Sum, Failover or Switch differ in dimension: {listed}"
            )
        return next(iter(dims.values()))

    def _check_dims(self, node: Node, components: Mapping[str, Component[Any]]) -> None:
        dims = [self._part_dim(part) for part in node.input.parts]
        given = sum(dims)
        match node:
            case DimRangeNode() if node.dim_offset + node.dim > given:
                raise InputError(
                    f"dim-offset={node.dim_offset} and dim={node.dim} go past the end of "
                    f"{node.input}, which has dimension {given}"
                )
            case ComponentNode():
                component = components[node.component]
                if component.input_dim and given != component.input_dim:
                    raise InputError(_mismatch(dims, node.component, component))
            case OutputNode():
                if given > MAX_DIM:
                    raise InputError(f"the dimension is {given}, above the limit of {MAX_DIM:,}")
                self.dims[node.name] = given


def _mismatch(dims: list[int], name: str, component: Component[Any]) -> str:
    given = str(sum(dims))
    if len(dims) > 1:
        alike = len(set(dims)) == 1
        given += f" ({len(dims)} x {dims[0]})" if alike else f" ({' + '.join(map(str, dims[:20]))})"
    wanted = str(component.input_dim)
    if shapes := component.shapes():
        wanted += f" ({', '.join(f'{axis}={size}' for axis, size in shapes[0].items())})"
    return (
        f"its input has dimension {given}, but component {quoted(name)} takes {wanted}; "
        "change one to match the other"
    )
