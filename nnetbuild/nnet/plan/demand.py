"""Working back from the requested output frames to the frames of every vertex."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnetbuild.config.descriptors import Term
from nnetbuild.errors import InputError, quoted
from nnetbuild.nnet.frames import Frames, as_array, union
from nnetbuild.nnet.graph.availability import Availability
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.graph.wiring import Block, Vertex
from nnetbuild.nnet.plan.reading import frames_read, summands_of


def needed_frames(
    graph: Graph, outputs: Sequence[str], frames: Frames, availability: Availability | None
) -> dict[str, Frames]:
    """Return the frames of each vertex that it takes to compute `frames` of the outputs.

    Vertices that no output depends on are left out. `availability` may be None if the graph has
    no choices.
    """
    requests: dict[str, list[Frames]] = defaultdict(list, {name: [frames] for name in outputs})
    needed: dict[str, Frames] = {}
    for block in reversed(graph.blocks):
        if block.is_recurrent and availability:
            _follow_cycles(block, requests, availability)
        requested = [vertex for vertex in block.vertices if vertex.name in requests]
        for vertex in requested:
            needed[vertex.name] = union(requests[vertex.name])
        for vertex in requested:
            for source, source_frames in _reads(vertex, needed[vertex.name], availability):
                requests[source].append(source_frames)
    return needed


def _reads(
    vertex: Vertex, frames: Frames, availability: Availability | None
) -> Iterator[tuple[str, Frames]]:
    """Yield each source that a vertex reads to compute `frames`, with the frames that it reads."""
    if vertex.pooling and availability:
        is_pooled = availability.can_compute(vertex.name, as_array(frames))
        if not is_pooled.all():
            raise InputError(
                f"node {quoted(vertex.name)} has nothing to pool at frame "
                f"{frames[int(is_pooled.argmin())]}; give it a longer input"
            )
        yield vertex.pooled_source, availability.pooled_frames(vertex, vertex.pooling, frames)
        return
    for part in vertex.parts:
        for term, where in summands_of(part, frames, availability):
            if isinstance(term, Term):
                yield term.node, frames_read(term, frames, where)


class _Link(NamedTuple):
    """A term by which one member of a recurrence reads another."""

    term: Term
    is_read: list[bool] | None  # For each frame of the availability's window. None: at all.


def _links(vertex: Vertex, members: Collection[str], availability: Availability) -> list[_Link]:
    links = []
    for part in vertex.parts:
        for term, where in summands_of(part, availability.window, availability):
            if isinstance(term, Term) and term.node in members:
                links.append(_Link(term, None if where is None else where.tolist()))
    return links


def _follow_cycles(
    block: Block, requests: dict[str, list[Frames]], availability: Availability
) -> None:
    """Add to `requests` every frame of the recurrence that the requested ones lead back to."""
    window = availability.window
    members = {vertex.name for vertex in block.vertices}
    links = {vertex.name: _links(vertex, members, availability) for vertex in block.vertices}
    reached: dict[str, set[int]] = defaultdict(set)
    waiting = [
        (name, frame)
        for name in members & requests.keys()
        for frame in as_array(union(requests[name])).tolist()
    ]
    while waiting:
        name, frame = waiting.pop()
        if frame in reached[name]:
            continue
        if frame not in window:
            node = block.vertices[0].node
            raise InputError(
                f"the recurrence through {quoted(node.name)} never starts, because it needs no "
                "input; let it read one outside IfDefined()",
                node.place,
            )
        reached[name].add(frame)
        for term, is_read in links[name]:
            if is_read is None or is_read[frame - window.start]:
                waiting.append((term.node, term.frame(frame)))
    for name, frames in reached.items():
        requests[name] = [np.array(sorted(frames))]


def is_causal(graph: Graph) -> bool:
    """Whether no output frame would read more than its right context, however much were there."""
    if graph.modulus > 1 or graph.pins_its_input:
        return False
    left, right = graph.context(graph.main_output)
    ample = range(-left - graph.reach, right + 1 + graph.reach)
    needed = needed_frames(graph, [graph.main_output], range(1), graph.availability(ample))
    if any(graph.vertices[name].pooling for name in needed):
        return False
    return graph.main_input not in needed or bool(needed[graph.main_input][-1] <= right)
