"""Viterbi beam search, compiled by numba.

Each frame has a list of tokens, one for each active state. Token i of a frame is entry
`base + i` of the trace, whose two columns are the token before it and the arc that led here.
"""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled

# The last frame's states and costs, the trace, `base`, and the highest cost that a token may have.
Front = tuple[Array, Array, Array, int, float]
# For a lattice: each token's state and cost, each frame's first token and highest expanded cost.
History = tuple[Array, Array, Array, Array]

ALIVE, NO_PATH, NEGATIVE_CYCLE = range(3)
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


def first_front(start: int, size: int) -> Front:
    trace = np.empty((_FIRST_TRACE_SIZE + 2 * size, 2), np.int32)
    trace[0] = -1
    return np.array([start], np.uint32), np.zeros(1), trace, 0, np.inf


@compiled
def advance(
    front: Front,
    graph: tuple[Array, Array, Array, Array, Array],
    scores: Array,
    scale: float,
    beam: float,
    min_active: int,
    max_active: int,
    keeps_tokens: bool,
) -> tuple[int, Front, History]:
    """Through some frames. A state's epsilon arcs must come before its others."""
    first_arc, first_emitting, pdfs, arc_costs, targets = graph
    size, count, (_, _, trace, base, limit) = len(first_emitting), len(front[0]), front
    token_of = np.zeros(size, np.uint32)  # Right only where states[token_of[s]] == s.
    states, old_states = np.empty(size, np.uint32), np.empty(size, np.uint32)
    costs, old_costs = np.empty(size), np.empty(size)
    queue, queued = np.empty(size, np.uint32), np.zeros(size, np.int32)
    for token in range(count):
        states[token], costs[token], token_of[front[0][token]] = (
            front[0][token],
            front[1][token],
            token,
        )
    kept_states, kept_costs = np.empty(0, np.int32), np.empty(0)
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
                return NEGATIVE_CYCLE, front, history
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
            return NO_PATH, front, history

    history = kept_states[: bounds[-1]], kept_costs[: bounds[-1]], bounds, cutoffs
    return ALIVE, (states[:count], costs[:count], trace, base, limit), history


@compiled
def traced_back(trace: Array, entry: int) -> Array:
    """The arcs that lead to an entry."""
    path = [trace[0, 1]][:0]
    while trace[entry, 1] >= 0 and len(path) < len(trace):
        path.append(trace[entry, 1])
        entry = trace[entry, 0]
    return np.array(path[::-1])
