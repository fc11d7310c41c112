"""The checked graph: every name resolves, every dimension agrees, and nothing is circular."""

import graphlib
from collections.abc import Mapping
from typing import Any

from nnetbuild.config.descriptors import Part
from nnetbuild.config.limits import MAX_CONTEXT, MAX_DIM
from nnetbuild.errors import InputError, located, quoted, suggestion
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.nodes import ComponentNode, DimRangeNode, InputNode, Node, OutputNode

Span = tuple[int, int]  # The first and last frame, relative to t.


class Graph:
    def __init__(
        self, nodes: Mapping[str, Node], components: Mapping[str, Component[Any]], source: str
    ) -> None:
        self.nodes = dict(nodes)
        for node in nodes.values():
            with located(node.place, f"node {quoted(node.name)}"):
                self._check_names(node, components)
        self.order = self._sort()
        self.dims: dict[str, int] = {}
        # For each node, the frames of each input that one of its frames depends on.
        self.spans: dict[str, dict[str, Span]] = {}
        for node in self.order:
            with located(node.place, f"node {quoted(node.name)}"):
                self.dims[node.name] = self._dim(node, components)
                self.spans[node.name] = self._spans(node)
        self.inputs = {n.name: n.dim for n in nodes.values() if isinstance(n, InputNode)}
        self.outputs = {
            n.name: self.dims[n.name] for n in nodes.values() if isinstance(n, OutputNode)
        }
        if not self.outputs:
            raise InputError("there is no output; add 'output-node name=output input=...'", source)
        if not self.inputs:
            raise InputError("there is no input; add 'input-node name=input dim=...'", source)
        others = [name for name in self.inputs if name != "ivector"] or list(self.inputs)
        self.main_input = "input" if "input" in self.inputs else others[0]
        self.main_output = "output" if "output" in self.outputs else next(iter(self.outputs))

    def context(self, name: str) -> tuple[int, int]:
        """The frames of input that a node needs before and after each of its own."""
        spans = [
            span
            for source, span in self.spans[name].items()
            if source != "ivector" or source == self.main_input
        ]
        return max([0, *(-first for first, _ in spans)]), max([0, *(last for _, last in spans)])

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

    def _sort(self) -> list[Node]:
        sources = {name: [t.node for t in node.input.terms()] for name, node in self.nodes.items()}
        try:
            return [self.nodes[name] for name in graphlib.TopologicalSorter(sources).static_order()]
        except graphlib.CycleError as error:
            raise self._cycle_error(error.args[1]) from None

    def _cycle_error(self, cycle: list[str]) -> InputError:
        delayed = any(
            term.node == source and term.offset
            for source, reader in zip(cycle, cycle[1:], strict=False)  # noqa: RUF007
            for term in self.nodes[reader].input.terms()
        )
        path = " -> ".join(cycle if len(cycle) < 12 else [*cycle[:10], "...", cycle[-1]])
        if delayed:
            problem = (
                f"the recurrence {path} has no first frame; it needs IfDefined() around the "
                "Offset, and recurrence is not supported yet"
            )
        else:
            problem = f"the cycle {path} makes a node depend on itself; check each input="
        return InputError(problem, self.nodes[cycle[0]].place)

    def _part_dim(self, part: Part) -> int:
        dims = {term.node: self.dims[term.node] for term in part.terms}
        if part.constant_dim:
            dims["Const"] = part.constant_dim
        if len(set(dims.values())) > 1:
            listed = ", ".join(f"{name} has {dim}" for name, dim in dims.items())
            raise InputError(f"the arguments of Sum differ in dimension: {listed}")
        return next(iter(dims.values()))

    def _dim(self, node: Node, components: Mapping[str, Component[Any]]) -> int:
        dims = [self._part_dim(part) for part in node.input.parts]
        given = sum(dims)
        match node:
            case InputNode():
                return node.dim
            case DimRangeNode():
                if node.dim_offset + node.dim > given:
                    raise InputError(
                        f"dim-offset={node.dim_offset} and dim={node.dim} go past the end of "
                        f"{node.input}, which has dimension {given}"
                    )
                return node.dim
            case ComponentNode():
                component = components[node.component]
                if given != component.input_dim:
                    raise InputError(_mismatch(dims, node.component, component))
                return component.output_dim
        if given > MAX_DIM:
            raise InputError(f"the dimension is {given}, above the limit of {MAX_DIM:,}")
        return given

    def _spans(self, node: Node) -> dict[str, Span]:
        spans = {node.name: (0, 0)} if isinstance(node, InputNode) else {}
        for term in node.input.terms():
            if term.pinned:
                continue
            for source, (first, last) in self.spans[term.node].items():
                first, last = first + term.offset, last + term.offset
                known = spans.get(source, (first, last))
                spans[source] = min(known[0], first), max(known[1], last)
                if max(-first, last) > MAX_CONTEXT:
                    raise InputError(f"its context is above the limit of {MAX_CONTEXT:,} frames")
        return spans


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
