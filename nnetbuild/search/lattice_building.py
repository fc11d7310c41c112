"""Making a lattice from the tokens of a search.

The search keeps only its tokens, each with the cost of the best path to it. A pass backward
through the frames finds the cost of the best path from each token to the end, and with it the
links: the arcs between tokens that lie on a path whose whole cost is within a limit.
"""

from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.graph.algorithms.storage import enlarged
from nnetbuild.search.arc_table import ArcTable, GraphArrays
from nnetbuild.search.kernel import History
from nnetbuild.search.lattice import LATTICE_ARC, Lattice

_LINK = np.dtype([("source", "i4"), ("target", "i4"), ("arc", "u4")])  # Two tokens, and an arc.
_FIRST_LINKS = 1 << 14
_ROUNDING_MARGIN = 1e-3


class _BackwardPass(NamedTuple):
    """What the steps of the backward pass share."""

    graph: GraphArrays
    history: History
    scores: Array
    best_scores: Array  # By frame.
    acoustic_scale: float
    limit: float
    remaining: Array  # By token, the cost to the end. Infinite if no path is within the limit.
    # By state, its earliest token so far that is on such a path. Few are. The entries are never
    # cleared, so a token counts only if it has that state, in the frame that is wanted.
    token_of: Array
    queued: Array  # Room to list the tokens of one frame that may have epsilon arcs.


def build_lattice(
    table: ArcTable,
    history: History,
    final_costs: Array,
    scores: Array,
    acoustic_scale: float,
    limit: float,
) -> Lattice:
    """Return the lattice of every step that is on a path of cost at most `limit`.

    `final_costs` are those of the last frame's tokens, and `scores`, (frames, pdfs), are the
    log likelihoods that were searched.
    """
    first_of_last_frame = history.first_token[-2]
    ending_costs = final_costs.astype(np.float64)
    ending_costs[history.costs[first_of_last_frame:] + ending_costs > limit] = np.inf
    remaining = np.full(len(history.states), np.inf)
    remaining[first_of_last_frame:] = ending_costs
    graph = table.arrays
    token_of = table.borrow_index()
    backward = _BackwardPass(
        graph=graph,
        history=history,
        scores=scores,
        best_scores=scores.max(axis=1),
        acoustic_scale=acoustic_scale,
        limit=limit,
        remaining=remaining,
        token_of=token_of,
        queued=np.empty(np.diff(history.first_token).max(), np.int32),
    )
    links = _find_links(backward)
    table.return_index(token_of)
    return _lattice_of_links(links, backward, ending_costs)


def _lattice_of_links(links: Array, backward: _BackwardPass, ending_costs: Array) -> Lattice:
    """Return the links as a lattice. `ending_costs` are those of the last frame's tokens."""
    history = backward.history
    num_tokens = len(history.states)
    sources = links["source"]
    targets = links["target"]

    # The lattice's states are the first token and those that have a link.
    is_used = np.zeros(num_tokens, bool)
    is_used[0] = is_used[sources] = is_used[targets] = True
    used_tokens = np.flatnonzero(is_used)
    state_of = np.empty(num_tokens, np.int32)
    state_of[used_tokens] = np.arange(len(used_tokens))

    frames = np.searchsorted(history.first_token, sources, "right") - 1
    arcs = _lattice_arcs(backward.graph.arcs.take(links["arc"]), frames, backward.scores)
    arcs["source"] = state_of[sources]
    arcs["target"] = state_of[targets]

    first_of_last_frame = history.first_token[-2]
    final_costs = np.full(len(used_tokens), np.inf)
    is_last = used_tokens >= first_of_last_frame
    final_costs[is_last] = ending_costs[used_tokens[is_last] - first_of_last_frame]
    return Lattice.from_unsorted(arcs, final_costs)


def _lattice_arcs(graph_arcs: Array, frames: Array, scores: Array) -> Array:
    """Return the labels and costs of arcs that are taken at these frames, without their states."""
    arcs = np.zeros(len(graph_arcs), LATTICE_ARC)
    arcs["input"] = graph_arcs["input"]
    arcs["output"] = graph_arcs["output"]
    arcs["graph"] = graph_arcs["cost"]
    arcs["frame"] = frames
    emits = graph_arcs["input"] != 0
    arcs["acoustic"][emits] = -scores[frames[emits], graph_arcs["pdf"][emits]]
    return arcs


@compiled
def _find_links(backward: _BackwardPass) -> Array:
    """Fill in `remaining`, and return the links as records of `_LINK`."""
    num_frames = len(backward.scores)
    links = np.empty(_FIRST_LINKS, _LINK)
    count = 0
    for frame in range(num_frames, -1, -1):
        for takes_frame in (True, False):
            while frame < num_frames or not takes_frame:
                if takes_frame:
                    added = _link_to_next_frame(backward, frame, links[count:])
                else:
                    added = _link_within_frame(backward, frame, links[count:])
                if count + added <= len(links):
                    count += added
                    break
                links = enlarged(links, count + added)  # Either step can be taken again.
    return links[:count]


@compiled
def _link_to_next_frame(backward: _BackwardPass, frame: int, links: Array) -> int:
    """Write the links that take one frame, as many as fit, and return the number of all."""
    graph = backward.graph
    history = backward.history
    remaining = backward.remaining
    scale = backward.acoustic_scale
    limit = backward.limit
    first = history.first_token[frame]
    next_first = history.first_token[frame + 1]
    next_end = history.first_token[frame + 2]

    least_remaining = np.inf
    for token in range(next_first, next_end):
        if remaining[token] < least_remaining:
            least_remaining = remaining[token]
    # From a token that costs more than `highest`, even the cheapest way on exceeds the limit.
    cheapest_step = graph.least_emitting_cost - scale * backward.best_scores[frame]
    highest = limit - (cheapest_step + least_remaining) + _ROUNDING_MARGIN
    highest = min(history.cutoffs[frame], highest)

    num_links = 0
    for token in range(first, next_first):
        cost_so_far = history.costs[token]
        if not cost_so_far <= highest:
            continue
        state = graph.states[history.states[token]]
        for index in range(state["first_emitting"], state["end_arc"]):
            arc = graph.arcs[index]
            reached = backward.token_of[arc["target"]]
            if next_first <= reached < next_end and history.states[reached] == arc["target"]:
                score = backward.scores[frame, arc["pdf"]]
                cost = arc["cost"] - scale * score + remaining[reached]
                if cost_so_far + cost <= limit:
                    remaining[token] = min(remaining[token], cost)
                    if num_links < len(links):
                        _write_link(links[num_links], token, reached, index)
                    num_links += 1
    return num_links


@compiled
def _link_within_frame(backward: _BackwardPass, frame: int, links: Array) -> int:
    """Write a frame's epsilon links, as many as fit, and return the number of all.

    This also enters the frame's tokens that are on a path in `token_of`.
    """
    graph = backward.graph
    history = backward.history
    remaining = backward.remaining
    token_of = backward.token_of
    queued = backward.queued
    first = history.first_token[frame]
    end = history.first_token[frame + 1]

    num_queued = 0
    for token in range(first, end):
        queued[num_queued] = token  # Without a branch, which could not be predicted.
        num_queued += history.was_queued[token]
        if remaining[token] < np.inf:
            token_of[history.states[token]] = token

    # The tokens are in no topological order, so this goes round until no cost falls. Only the
    # last round's links are kept.
    has_changed = True
    while has_changed:
        has_changed = False
        num_links = 0
        for position in range(num_queued - 1, -1, -1):
            token = queued[position]
            state = graph.states[history.states[token]]
            for index in range(state["first_arc"], state["first_emitting"]):
                arc = graph.arcs[index]
                reached = token_of[arc["target"]]
                if first <= reached < end and history.states[reached] == arc["target"]:
                    cost = arc["cost"] + remaining[reached]
                    if history.costs[token] + cost <= backward.limit:
                        has_changed |= cost < remaining[token]
                        remaining[token] = min(remaining[token], cost)
                        token_of[history.states[token]] = token
                        if num_links < len(links):
                            _write_link(links[num_links], token, reached, index)
                        num_links += 1
    return num_links


@compiled
def _write_link(link: Array, source: int, target: int, arc: int) -> None:
    link["source"] = source
    link["target"] = target
    link["arc"] = arc
