"""Kaldi's x index, which only DistributeComponent gives a meaning.

A node that is read at an x other than 0 gets a copy for that x, which shares its component. After
that, frames are all that the plan has to know about.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from nnetbuild.config.descriptors import Descriptor, Term
from nnetbuild.config.limits import MAX_X_COPIES
from nnetbuild.errors import InputError, quoted
from nnetbuild.nnet.components.distribute import DistributeComponent
from nnetbuild.nnet.graph.nodes import ComponentsByName, DimRangeNode, InputNode, Node, component_of


def without_x(nodes: Mapping[str, Node], components: ComponentsByName) -> list[Node]:
    """Return the nodes and then the copies that they need, none of which mentions x."""
    copier = _Copier(nodes, components)
    copies = []
    while copier.waiting:
        name, x = copier.waiting.popleft()
        copies.append(copier.copy_at(nodes[name], x))
    return copies


class _Copier:
    """Copies nodes, and adds to `waiting` each (name, x) that a copy is the first to read."""

    def __init__(self, nodes: Mapping[str, Node], components: ComponentsByName) -> None:
        self._nodes = nodes
        self._components = components
        self.waiting = deque((name, 0) for name in nodes)
        self._requested = set(self.waiting)

    def copy_at(self, node: Node, x: int) -> Node:
        component = component_of(node, self._components)
        input_x = x
        if x and isinstance(component, DistributeComponent):
            # It deals the blocks of each input row out to consecutive values of x.
            block_dim = component.output_dim
            input_x, block = divmod(x, component.input_dim // block_dim)
            node = DimRangeNode(node.name, node.place, node.input, block * block_dim, block_dim)
        redirect = partial(self._redirected, node, input_x)
        parts = tuple(part.map_terms(redirect) for part in node.input.parts)
        return replace(node, name=_name_at(node.name, x), input=Descriptor(parts))

    def _redirected(self, reader: Node, reader_x: int, term: Term) -> Term:
        """Return the term, made to read the copy of its node that has the right x."""
        x = term.x if term.x_pinned else reader_x + term.x
        if (term.node, x) not in self._requested:
            self._request(reader, term.node, x)
        return replace(term, node=_name_at(term.node, x), x=0, x_pinned=False)

    def _request(self, reader: Node, name: str, x: int) -> None:
        if isinstance(self._nodes[name], InputNode):
            raise InputError(
                f"node {quoted(reader.name)} reads the input {quoted(name)} at x = {x}, "
                "but inputs have only x = 0",
                reader.place,
            )
        if len(self._requested) - len(self._nodes) >= MAX_X_COPIES:
            problem = f"nodes are read at more values of x than the limit of {MAX_X_COPIES:,}"
            raise InputError(problem, reader.place)
        self._requested.add((name, x))
        self.waiting.append((name, x))


def _name_at(name: str, x: int) -> str:
    return f"{name} at x={x}" if x else name
