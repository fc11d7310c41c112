"""The checks on one node: that its names resolve, and that its dimensions agree."""

from collections.abc import Mapping, Sequence
from typing import Any

from nnetbuild.config.descriptors import Part
from nnetbuild.config.limits import MAX_DIM
from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.graph.nodes import (
    ComponentNode,
    ComponentsByName,
    DimRangeNode,
    Node,
    OutputNode,
)

_MOST_DIMS_SHOWN = 20


def check_names(node: Node, nodes: Mapping[str, Node], components: ComponentsByName) -> None:
    """Raise InputError unless the node's component exists, and it may read all that it names."""
    if isinstance(node, ComponentNode) and node.component not in components:
        hint = suggestion(node.component, components, list_all=False)
        raise InputError(f"there is no component {quoted(node.component)}{hint}")
    for term in node.input.terms():
        source = nodes.get(term.node)
        if source is None:
            if term.node in components:
                hint = "; that is a component, which needs a component-node line"
            else:
                hint = suggestion(term.node, nodes.keys() - {node.name}, list_all=False)
            raise InputError(f"there is no node {quoted(term.node)}{hint}")
        if isinstance(source, OutputNode):
            raise InputError(f"{quoted(term.node)} is an output-node, which nothing can read")
        if isinstance(source, DimRangeNode) and isinstance(node, DimRangeNode):
            raise InputError(f"take the range from {source.input} itself, not from a range")


def checked_input_dim(node: Node, dims: Mapping[str, int], components: ComponentsByName) -> int:
    """Return the dimension of what a node reads, or raise InputError if the node cannot take it.

    `dims` has the dimension of each node that it reads.
    """
    part_dims = [_checked_part_dim(part, dims) for part in node.input.parts]
    input_dim = sum(part_dims)
    match node:
        case DimRangeNode() if node.dim_offset + node.dim > input_dim:
            raise InputError(
                f"dim-offset={node.dim_offset} and dim={node.dim} go past the end of "
                f"{node.input}, which has dimension {input_dim}"
            )
        case ComponentNode():
            component = components[node.component]
            if component.input_dim and input_dim != component.input_dim:
                raise InputError(
                    f"its input has dimension {_describe_sum(part_dims)}, but component "
                    f"{quoted(node.component)} takes {_describe_input(component)}; "
                    "change one to match the other"
                )
        case OutputNode() if input_dim > MAX_DIM:
            raise InputError(f"the dimension is {input_dim}, above the limit of {MAX_DIM:,}")
    return input_dim


def _checked_part_dim(part: Part, dims: Mapping[str, int]) -> int:
    """Return the one dimension that all the terms and constants of a part must have."""
    argument_dims = {term.node: dims[term.node] for term in part.all_terms()}
    for index, option in enumerate(part.nested()):
        if option.constant_dim:
            argument_dims[f"Const {index}" if index else "Const"] = option.constant_dim
    if len(set(argument_dims.values())) > 1:
        listed = ", ".join(f"{name} has {dim}" for name, dim in argument_dims.items())
        raise InputError(f"the arguments of Sum, Failover or Switch differ in dimension: {listed}")
    return next(iter(argument_dims.values()))


def _describe_sum(dims: Sequence[int]) -> str:
    """Return, for example, '40', '120 (3 x 40)' or '140 (40 + 100)'."""
    total = sum(dims)
    if len(dims) <= 1:
        return str(total)
    if len(set(dims)) == 1:
        return f"{total} ({len(dims)} x {dims[0]})"
    return f"{total} ({' + '.join(map(str, dims[:_MOST_DIMS_SHOWN]))})"


def _describe_input(component: Component[Any]) -> str:
    """Return the component's input dimension, with its axes if it has any."""
    shapes = component.shapes()
    if not shapes:
        return str(component.input_dim)
    input_shape, _ = shapes
    axes = ", ".join(f"{axis}={size}" for axis, size in input_shape.items())
    return f"{component.input_dim} ({axes})"
