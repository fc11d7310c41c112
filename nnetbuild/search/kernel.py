"""Viterbi beam search, compiled by numba.

Each frame has a list of tokens, one for each active state. Token i of a frame is entry
`base + i` of the trace, whose two columns are the token before it and the arc that led here.
"""

import numpy as np

from nnetbuild.compiled import compiled
from nnetbuild.io.reader import Array

REACHED_END, STOPPED_SHORT, NO_PATH, NEGATIVE_CYCLE = range(4)
_FIRST_TRACE_SIZE = 1 << 16


@compiled
def _count_up_to(costs: Array, highest: float) -> int:
    count = 0
    for index in range(len(costs)):  # By index, so that it becomes vector instructions.
        count += costs[index] <= highest
    return count


@compiled
def _cutoff(costs: Array, beam: float, min_active: int, max_active: int) -> tuple[float, float]:
    """The highest cost to expand, and the beam that this amounts to."""
    if len(costs) <= min_active:
        return np.inf, np.inf
    best = worst = costs[0]
    for cost in costs:
        best, worst = min(best, cost), max(worst, cost)
    within = _count_up_to(costs, best + beam)
    if min_active <= within <= max_active:
        return best + beam, beam
    keep = max_active if within > max_active else min_active
    low, high = best, worst
    for _ in range(20):  # Bisection compiles several times faster than np.partition.
        middle = (low + high) / 2
        within = _count_up_to(costs, middle)
        if within >= keep:
            high = middle
        else:
            low = middle
    return high, high - best + 0.5


@compiled
def _compacted(trace: Array, base: int, count: int, room: int) -> tuple[Array, int]:
    """Drop the entries that lead to no live token, which bounds the memory of long recordings."""
    moved = np.zeros(base + count, np.int32)
    for entry in range(base, base + count):
        while entry >= 0 and not moved[entry]:
            moved[entry] = 1
            entry = trace[entry, 0]
    kept = 0
    for entry in range(base + count):
        kept += moved[entry]
        moved[entry] = kept - 1 if moved[entry] else -1
    compact = np.empty((max(len(trace), 2 * kept + room), 2), np.int32)
    for entry in range(base + count):
        if moved[entry] >= 0:
            previous = trace[entry, 0]
            compact[moved[entry], 0] = moved[previous] if previous >= 0 else -1
            compact[moved[entry], 1] = trace[entry, 1]
    return compact, kept - count


@compiled
def best_path(
    start: int,
    graph: tuple[Array, Array, Array, Array, Array],
    final_costs: Array,
    scores: Array,
    scale: float,
    beam: float,
    min_active: int,
    max_active: int,
    keeps_tokens: bool,
) -> tuple[int, float, Array, tuple[Array, Array, Array, Array]]:
    """A status, the cost, the path's arcs in reverse order, and a history for making a lattice.

    A state's epsilon arcs come before its others. The history has each token's state and cost,
    each frame's first token, and the highest cost that the frame expanded.
    """
    first_arc, first_emitting, pdfs, arc_costs, targets = graph
    size = len(final_costs)
    token_of = np.zeros(size, np.uint32)  # Right only where states[token_of[s]] == s.
    states, old_states = np.empty(size, np.uint32), np.empty(size, np.uint32)
    costs, old_costs = np.empty(size), np.empty(size)
    queue, queued = np.empty(size, np.uint32), np.zeros(size, np.int32)
    trace = np.empty((_FIRST_TRACE_SIZE + 2 * size, 2), np.int32)
    states[0], costs[0], trace[0, 0], trace[0, 1] = start, 0.0, -1, -1
    base, count, limit = 0, 1, np.inf
    nothing = np.empty(0, np.int32)
    kept_states, kept_costs = nothing, np.empty(0)
    bounds, cutoffs = np.zeros(len(scores) + 2, np.int64), np.zeros(len(scores))
    history = kept_states, kept_costs, bounds, cutoffs

    for frame in range(len(scores) + 1):
        # Follow epsilon arcs, first in first out. `queued` counts a token's entries and exits.
        head, waiting = 0, 0
        for token in range(count):
            queued[token] = first_arc[states[token]] < first_emitting[states[token]]
            queue[waiting] = token
            waiting += queued[token]
        while waiting:
            token = queue[head]
            head, waiting = head + 1 if head + 1 < size else 0, waiting - 1
            queued[token] += 1
            if queued[token] > 2 * count + 2:
                return NEGATIVE_CYCLE, 0.0, nothing, history
            for arc in range(first_arc[states[token]], first_emitting[states[token]]):
                cost, other = costs[token] + arc_costs[arc], token_of[targets[arc]]
                if cost >= limit:
                    continue
                if other >= count or states[other] != targets[arc]:
                    other, count = count, count + 1
                    token_of[targets[arc]], states[other], queued[other] = other, targets[arc], 0
                elif cost >= costs[other]:
                    continue
                costs[other] = cost
                trace[base + other, 0], trace[base + other, 1] = base + token, arc
                if queued[other] % 2 == 0:
                    queue[head + waiting - size] = other  # A negative index wraps round.
                    queued[other] += 1
                    waiting += 1
        if keeps_tokens:
            end = bounds[frame + 1] = bounds[frame] + count
            if end > len(kept_states):
                kept_states = np.concatenate((kept_states, np.empty(end, np.int32)))
                kept_costs = np.concatenate((kept_costs, np.empty(end)))
            for token in range(count):
                kept_states[end - count + token] = states[token]
                kept_costs[end - count + token] = costs[token]
        if frame == len(scores):
            break

        # Take one frame along the other arcs.
        if base + count + size > len(trace):
            trace, base = _compacted(trace, base, count, 2 * size)
        cutoff, width = _cutoff(costs[:count], beam, min_active, max_active)
        states, old_states, costs, old_costs = old_states, states, old_costs, costs
        old_base, old_count = base, count
        base, count, limit = base + count, 0, np.inf
        cutoffs[frame], row = cutoff, scores[frame]
        leader = old_costs[:old_count].argmin()  # Its arcs give a tight limit from the start.
        for arc in range(first_emitting[old_states[leader]], first_arc[old_states[leader] + 1]):
            limit = min(limit, old_costs[leader] + arc_costs[arc] - scale * row[pdfs[arc]] + width)
        for token in range(old_count):
            if old_costs[token] > cutoff:
                continue
            for arc in range(first_emitting[old_states[token]], first_arc[old_states[token] + 1]):
                cost = old_costs[token] + arc_costs[arc] - scale * row[pdfs[arc]]
                if not cost < limit:
                    continue
                limit, other = min(limit, cost + width), token_of[targets[arc]]
                if other >= count or states[other] != targets[arc]:
                    other, count = count, count + 1
                    token_of[targets[arc]], states[other] = other, targets[arc]
                elif cost >= costs[other]:
                    continue
                costs[other] = cost
                trace[base + other, 0], trace[base + other, 1] = old_base + token, arc
        if not count:
            return NO_PATH, 0.0, nothing, history

    best, total, status = 0, np.inf, REACHED_END
    for token in range(count):
        if costs[token] + final_costs[states[token]] < total:
            best, total = token, costs[token] + final_costs[states[token]]
    if total == np.inf:
        status = STOPPED_SHORT
        for token in range(count):
            if costs[token] < total:
                best, total = token, costs[token]
    path, length, entry = np.empty(base + count, np.int32), 0, base + best
    while trace[entry, 1] >= 0 and length < len(path):
        path[length], entry, length = trace[entry, 1], trace[entry, 0], length + 1
    history = kept_states[: bounds[-1]], kept_costs[: bounds[-1]], bounds, cutoffs
    return status, total, path[:length], history
