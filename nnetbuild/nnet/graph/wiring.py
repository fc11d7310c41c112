"""What each node really reads, once its component's context is counted, and in what order."""

import graphlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from nnetbuild.config.descriptors import Choice, Descriptor, Part, Term
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import Pooling, Splice
from nnetbuild.nnet.graph.nodes import ComponentsByName, Node, component_of

_MOST_NAMES_SHOWN = 11  # Of a cycle, in a message.


@dataclass(frozen=True)
class Vertex:
    """A node, or else the gathered input of a node whose component reads several frames.

    It reads `parts`, side by side. Their terms name other vertices.
    """

    name: str
    node: Node
    parts: tuple[Part, ...]
    pooling: Pooling | None = None

    @property
    def is_gathered_input(self) -> bool:
        """Whether it stands for the input of its node, and not for the node itself."""
        return self.name != self.node.name

    @property
    def pooled_source(self) -> str:
        """The name of the one vertex that a pooling vertex reads."""
        return next(self.terms()).node

    def terms(self) -> Iterator[Term]:
        """Yield every term that it may read."""
        return Descriptor(self.parts).terms()

    def required_terms(self) -> Iterator[Term]:
        """Yield the terms that have nothing to fall back on."""
        return (term for part in self.parts for term in part.required_terms())


@dataclass(frozen=True)
class Block:
    """One vertex, or all those of a recurrence."""

    vertices: tuple[Vertex, ...]
    is_recurrent: bool


def vertices_of(node: Node, components: ComponentsByName) -> Iterator[Vertex]:
    """Yield a node's vertex, after that of its gathered input if it needs one."""
    parts = node.input.parts
    component = component_of(node, components)
    if component is None:
        yield Vertex(node.name, node, parts)
        return
    splice = component.splice()
    pooling = component.pooling()
    if not component.input_dim:
        parts = ()
    elif pooling or (splice and not _is_one_node(node.input)):
        gathered = f"{node.name} input"  # No node's name can hold a space.
        yield Vertex(gathered, node, parts)
        parts = Descriptor.of_node(gathered).parts
    if splice:
        parts = _spliced(parts[0], splice)
    yield Vertex(node.name, node, parts, pooling)


def _is_one_node(descriptor: Descriptor) -> bool:
    """Whether the descriptor is no more than a node's name."""
    return descriptor == Descriptor.of_node(str(descriptor))


def _spliced(part: Part, splice: Splice) -> tuple[Part, ...]:
    """Return the part at each of the offsets, inside IfDefined where it is not required."""
    taps = {}
    for offset in splice.offsets:
        tap = part.shifted(offset)
        if offset not in splice.required:
            tap = Part(choices=(Choice("IfDefined", (tap,)),))
        taps[offset] = tap
    return tuple(taps.values())


def blocks_of(vertices: Mapping[str, Vertex]) -> list[Block]:
    """Return the strongly connected components, each after those that it reads.

    A cycle is refused unless it has both a delay and an optional link to start from.
    """
    undelayed = {}
    required = {}
    for name, vertex in vertices.items():
        undelayed[name] = [term.node for term in vertex.terms() if _is_undelayed(term)]
        required[name] = [term.node for term in vertex.required_terms()]
    _acyclic_order(undelayed, vertices)
    rank = {name: index for index, name in enumerate(_acyclic_order(required, vertices))}

    sources = {name: [term.node for term in vertices[name].terms()] for name in rank}
    blocks = []
    for names in _strong_components(sources):
        members = tuple(vertices[name] for name in sorted(names, key=rank.__getitem__))
        is_recurrent = len(names) > 1 or names[0] in sources[names[0]]
        for vertex in members:
            if is_recurrent and vertex.pooling:
                problem = "statistics cannot be pooled inside a recurrence"
                raise InputError(problem, vertex.node.place)
        blocks.append(Block(members, is_recurrent))
    return blocks


def _is_undelayed(term: Term) -> bool:
    return term == Term(term.node, scale=term.scale)


def _acyclic_order(
    sources: Mapping[str, Sequence[str]], vertices: Mapping[str, Vertex]
) -> list[str]:
    """Return the names, each after its sources, or raise InputError if they form a cycle."""
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        raise _cycle_error(error.args[1], vertices) from None


def _cycle_error(cycle: Sequence[str], vertices: Mapping[str, Vertex]) -> InputError:
    """Explain a cycle, in which each name is read by the next and the last repeats the first."""
    shown = cycle
    if len(cycle) > _MOST_NAMES_SHOWN:
        shown = [*cycle[: _MOST_NAMES_SHOWN - 1], "...", cycle[-1]]
    path = " -> ".join(shown)
    is_delayed = any(
        all(term.offset for term in vertices[reader].terms() if term.node == source)
        for source, reader in pairwise(cycle)
    )
    if is_delayed:
        problem = f"the recurrence {path} has no first frame; put IfDefined() around its Offset"
    else:
        problem = f"the cycle {path} makes a node depend on itself; check each input="
    return InputError(problem, vertices[cycle[0]].node.place)


def _strong_components(sources: Mapping[str, Sequence[str]]) -> Iterator[list[str]]:
    """Tarjan's algorithm, without recursion so that depth is no limit."""
    stack: list[str] = []  # Visited, and not yet in a component.
    position: dict[str, int] = {}  # Where on the stack each visited name was put.
    lowest: dict[str, int] = {}  # The lowest position on the stack that each name leads to.
    off_stack = len(sources)  # Above every position.
    for root in sources:
        if root in position:
            continue
        path = [(root, iter(sources[root]))]
        while path:
            name, untried = path[-1]
            if name not in position:
                position[name] = lowest[name] = len(stack)
                stack.append(name)
            unvisited = next((source for source in untried if source not in position), None)
            if unvisited is not None:
                path.append((unvisited, iter(sources[unvisited])))
                continue
            path.pop()
            for source in sources[name]:
                lowest[name] = min(lowest[name], lowest[source])
            if lowest[name] == position[name]:
                members = stack[position[name] :]
                del stack[position[name] :]
                lowest.update(dict.fromkeys(members, off_stack))
                yield members
