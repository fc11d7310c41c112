"""What each node really reads, once its component's own context is counted, and in what order."""

import graphlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from nnetbuild.config.descriptors import Choice, Descriptor, Part, Term
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import Component, Pooling
from nnetbuild.nnet.graph.nodes import ComponentNode, Node


@dataclass(frozen=True)
class Vertex:
    """A node, or else the gathered input of a node whose component reads several frames."""

    name: str
    node: Node
    parts: tuple[Part, ...]
    pooling: Pooling | None = None

    @property
    def is_gathered_input(self) -> bool:
        return self.name != self.node.name

    def terms(self) -> Iterator[Term]:
        return Descriptor(self.parts).terms()

    def required_terms(self) -> Iterator[Term]:
        return (term for part in self.parts for term in part.required_terms())


@dataclass(frozen=True)
class Block:
    """One vertex, or all those of a recurrence."""

    vertices: tuple[Vertex, ...]
    is_recurrent: bool


def vertices_of(node: Node, components: Mapping[str, Component[Any]]) -> Iterator[Vertex]:
    parts = node.input.parts
    component = components[node.component] if isinstance(node, ComponentNode) else None
    splice, pooling = (component.splice(), component.pooling()) if component else (None, None)
    if component and not component.input_dim:
        parts = ()
    elif pooling or (splice and parts != Descriptor.of_node(str(node.input)).parts):
        gathered = f"{node.name} input"  # No node's name can hold a space.
        yield Vertex(gathered, node, parts)
        parts = Descriptor.of_node(gathered).parts
    if splice:
        taps = {offset: parts[0].shifted(offset) for offset in splice.offsets}
        parts = tuple(
            tap if offset in splice.required else Part(choices=(Choice("IfDefined", (tap,)),))
            for offset, tap in taps.items()
        )
    yield Vertex(node.name, node, parts, pooling)


def blocks_of(vertices: Mapping[str, Vertex]) -> list[Block]:
    """The strongly connected components, each after those that it reads."""
    at_once = {
        name: [term.node for term in vertex.terms() if term == Term(term.node, scale=term.scale)]
        for name, vertex in vertices.items()
    }
    required = {name: [t.node for t in v.required_terms()] for name, v in vertices.items()}
    _sorted(at_once, vertices)
    rank = {name: index for index, name in enumerate(_sorted(required, vertices))}
    sources = {name: [term.node for term in vertices[name].terms()] for name in rank}
    blocks = []
    for names in _strong_components(sources):
        members = tuple(vertices[name] for name in sorted(names, key=rank.__getitem__))
        is_recurrent = len(names) > 1 or names[0] in sources[names[0]]
        if is_recurrent and (pooled := [vertex.node for vertex in members if vertex.pooling]):
            raise InputError("statistics cannot be pooled inside a recurrence", pooled[0].place)
        blocks.append(Block(members, is_recurrent))
    return blocks


def _sorted(sources: Mapping[str, Sequence[str]], vertices: Mapping[str, Vertex]) -> list[str]:
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        cycle: list[str] = error.args[1]
    is_delayed = any(
        all(term.offset for term in vertices[reader].terms() if term.node == source)
        for source, reader in pairwise(cycle)
    )
    path = " -> ".join(cycle if len(cycle) < 12 else [*cycle[:10], "...", cycle[-1]])
    problem = f"the cycle {path} makes a node depend on itself; check each input="
    if is_delayed:
        problem = f"the recurrence {path} has no first frame; put IfDefined() around its Offset"
    raise InputError(problem, vertices[cycle[0]].node.place)


def _strong_components(sources: Mapping[str, Sequence[str]]) -> Iterator[list[str]]:
    """Tarjan's algorithm, without recursion so that depth is no limit."""
    position: dict[str, int] = {}  # On the stack, or past its end once finished.
    lowest: dict[str, int] = {}
    stack: list[str] = []
    for root in sources:
        walk = [] if root in position else [(root, iter(sources[root]))]
        while walk:
            name, remaining = walk[-1]
            if name not in position:
                position[name] = lowest[name] = len(stack)
                stack.append(name)
            if source := next((s for s in remaining if s not in position), None):
                walk.append((source, iter(sources[source])))
                continue
            walk.pop()
            lowest[name] = min([lowest[name], *(lowest[source] for source in sources[name])])
            if lowest[name] == position[name]:
                members, stack[position[name] :] = stack[position[name] :], []
                lowest.update(dict.fromkeys(members, len(sources)))
                yield members
