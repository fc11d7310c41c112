"""Working back from the requested output frames to the frames of every vertex."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from nnetbuild.config.descriptors import Term
from nnetbuild.errors import InputError, quoted
from nnetbuild.nnet.graph.availability import Availability
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.graph.frames import Frames, as_array, union
from nnetbuild.nnet.graph.wiring import Block
from nnetbuild.nnet.plan.reading import frames_read, summands_of


def needed_frames(
    graph: Graph, outputs: Sequence[str], frames: Frames, availability: Availability | None
) -> dict[str, Frames]:
    """By vertex. Those that no output depends on are left out."""
    requests: dict[str, list[Frames]] = defaultdict(list, {name: [frames] for name in outputs})
    needed: dict[str, Frames] = {}
    for block in reversed(graph.blocks):
        if block.is_recurrent and availability:
            _follow_cycles(block, requests, availability)
        own = {v.name: union(requests[v.name]) for v in block.vertices if v.name in requests}
        needed |= own
        for name, wanted in own.items():
            vertex = graph.vertices[name]
            if vertex.pooling and availability:
                pooled = availability.pooled_frames(vertex, vertex.pooling, wanted)
                requests[next(vertex.terms()).node].append(pooled)
                continue
            for part in vertex.parts:
                for summand in summands_of(part, wanted, availability):
                    if isinstance(term := summand.value, Term):
                        requests[term.node].append(frames_read(summand, term, wanted))
    return needed


def _follow_cycles(
    block: Block, requests: dict[str, list[Frames]], availability: Availability
) -> None:
    """Add every frame that the requested ones lead back to, within the recurrence."""
    window, names = availability.window, {vertex.name for vertex in block.vertices}
    links = {
        vertex.name: [
            (term, where if where is None else where.tolist())
            for part in vertex.parts
            for term, where in summands_of(part, window, availability)
            if isinstance(term, Term) and term.node in names
        ]
        for vertex in block.vertices
    }
    reached: dict[str, set[int]] = defaultdict(set)
    waiting = [
        (name, frame)
        for name in names & requests.keys()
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
        for term, where in links[name]:
            if where is None or where[frame - window.start]:
                waiting.append((term.node, term.frame(frame)))
    for name, frames in reached.items():
        requests[name] = [np.array(sorted(frames))]


def is_causal(graph: Graph) -> bool:
    """Whether no output frame would read more than its right context, however much were there."""
    if graph.modulus > 1 or graph.pins_its_input:
        return False
    left, right = graph.context(graph.main_output)
    offered = range(-left - graph.reach, right + 1 + graph.reach)
    availability = graph.availability(offered)
    needed = needed_frames(graph, [graph.main_output], range(1), availability)
    if any(graph.vertices[name].pooling for name in needed):
        return False
    return graph.main_input not in needed or bool(needed[graph.main_input][-1] <= right)
