"""Lattices, compiled by numba: making one from a search's tokens, and passes over one."""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled


@compiled
def links_within(
    graph: tuple[Array, Array, Array, Array, Array],
    history: tuple[Array, Array, Array, Array],
    last_costs: Array,
    scores: Array,
    scale: float,
    limit: float,
    least_arc_cost: float,
) -> Array:
    """Rows of (token, next token, arc), for every step of a path that costs at most `limit`.

    The search kept only its tokens. Going backward, the arcs between them are found again.
    """
    first_arc, first_emitting, pdfs, arc_costs, targets = graph
    states, costs, bounds, cutoffs = history
    remaining = np.full(len(states), np.inf)
    remaining[bounds[-2] :] = last_costs
    # By state, for this frame and the next: its token, if that is on such a path. Few are.
    now, later = np.full(len(first_emitting), -1), np.full(len(first_emitting), -1)
    links, waiting = [0][:0], np.empty(np.diff(bounds).max(), np.int64)
    least_remaining = 0.0
    for frame in range(len(scores), -1, -1):
        first, end, count = bounds[frame], bounds[frame + 1], 0
        now, later, highest = later, now, -np.inf
        if frame < len(scores):  # From a token above this, even the cheapest step goes over.
            cheapest = least_arc_cost - scale * scores[frame].max() + least_remaining
            highest = min(cutoffs[frame], limit - cheapest + 1e-3)
        for token in range(first, end):
            state = np.uint32(states[token])
            waiting[count] = token
            count += first_arc[state] < first_emitting[state]
            if costs[token] <= highest:
                for arc in range(first_emitting[state], first_arc[state + 1]):
                    other = later[targets[arc]]
                    if end <= other < bounds[frame + 2]:
                        cost = arc_costs[arc] - scale * scores[frame, pdfs[arc]] + remaining[other]
                        if costs[token] + cost <= limit:
                            remaining[token] = min(remaining[token], cost)
                            links.extend([token, other, np.int64(arc)])  # type: ignore[list-item]
            if remaining[token] < np.inf:
                now[state] = token
        changed, found = True, [0][:0]
        while changed:  # The last round, which changes nothing, leaves the right links.
            changed = False
            found.clear()
            for index in range(count - 1, -1, -1):
                token = waiting[index]
                for arc in range(first_arc[states[token]], first_emitting[states[token]]):
                    other = now[targets[arc]]
                    if first <= other < end:
                        cost = arc_costs[arc] + remaining[other]
                        if costs[token] + cost <= limit:
                            changed |= cost < remaining[token]
                            remaining[token], now[states[token]] = (
                                min(remaining[token], cost),
                                token,
                            )
                            found.extend([token, other, np.int64(arc)])  # type: ignore[list-item]
        links.extend(found)
        least_remaining = remaining[first:end].min()
    return np.array(links).reshape(-1, 3)


@compiled
def topological_order(first_arc: Array, targets: Array) -> Array:
    """From state 0. It is short if there is a cycle."""
    waiting = np.zeros(len(first_arc) - 1, np.int64)
    for target in targets:
        waiting[target] += 1
    order = [0] if waiting[0] == 0 else [0][:0]
    done = 0
    while done < len(order):
        for arc in range(first_arc[order[done]], first_arc[order[done] + 1]):
            waiting[targets[arc]] -= 1
            if not waiting[targets[arc]]:
                order.append(targets[arc])
        done += 1
    return np.array(order)


@compiled
def accumulate(sources: Array, targets: Array, costs: Array, totals: Array, summed: bool) -> None:
    """Carry `totals` along arcs that are in order: the least cost, or that of all paths."""
    for arc in range(len(costs)):
        old, new = totals[targets[arc]], totals[sources[arc]] + costs[arc]
        totals[targets[arc]] = -np.logaddexp(-old, -new) if summed else min(old, new)
