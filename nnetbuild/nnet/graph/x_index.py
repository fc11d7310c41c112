"""Kaldi's x index, which only DistributeComponent gives a meaning.

A node that is read at an x other than 0 gets a copy for that x, which shares its component. After
that, frames are all that the plan has to know about.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from nnetbuild.config.descriptors import Descriptor, Term
from nnetbuild.config.limits import MAX_X_COPIES
from nnetbuild.errors import InputError, quoted
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.components.distribute import DistributeComponent
from nnetbuild.nnet.graph.nodes import ComponentNode, DimRangeNode, InputNode, Node


def without_x(nodes: Mapping[str, Node], components: Mapping[str, Component[Any]]) -> list[Node]:
    waiting = [(name, 0) for name in nodes]
    seen = set(waiting)

    def resolve(reader: Node, x: int, term: Term) -> Term:
        wanted = term.node, term.x + (0 if term.x_pinned else x)
        if wanted not in seen:
            if isinstance(nodes[term.node], InputNode):
                raise InputError(
                    f"node {quoted(reader.name)} reads the input {quoted(term.node)} at x = "
                    f"{wanted[1]}, but inputs have only x = 0",
                    reader.place,
                )
            if len(seen) - len(nodes) >= MAX_X_COPIES:
                problem = f"nodes are read at more values of x than the limit of {MAX_X_COPIES:,}"
                raise InputError(problem, reader.place)
            seen.add(wanted)
            waiting.append(wanted)
        return replace(term, node=_name_at(*wanted), x=0, x_pinned=False)

    copies: list[Node] = []
    for name, x in waiting:  # It grows on the way.
        node = nodes[name]
        component = components[node.component] if isinstance(node, ComponentNode) else None
        if x and isinstance(component, DistributeComponent):
            source_x, block = divmod(x, component.input_dim // component.output_dim)
            size = component.output_dim
            node = DimRangeNode(name, node.place, node.input, block * size, size)
        else:
            source_x = x
        parts = tuple(part.map_terms(partial(resolve, node, source_x)) for part in node.input.parts)
        copies.append(replace(node, name=_name_at(name, x), input=Descriptor(parts)))
    return copies


def _name_at(name: str, x: int) -> str:
    return f"{name} at x={x}" if x else name
