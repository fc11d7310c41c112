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
def _cutoff(costs: Array, beam: float, min_active: int, max_active: int) -> tuple[float, float]:
    """The highest cost to expand, and the beam that this amounts to."""
    if len(costs) <= min_active:
        return np.inf, np.inf
    best = costs.min()
    within = 0
    for cost in costs:
        within += cost <= best + beam
    if min_active <= within <= max_active:
        return best + beam, beam
    keep = max_active if within > max_active else min_active
    low, high = best, costs.max()
    for _ in range(20):  # Bisection compiles several times faster than np.partition.
        middle = (low + high) / 2
        within = 0
        for cost in costs:
            within += cost <= middle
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
    first_arc: Array,
    labels: Array,
    arc_costs: Array,
    targets: Array,
    final_costs: Array,
    pdf_of: Array,
    scores: Array,
    scale: float,
    beam: float,
    min_active: int,
    max_active: int,
) -> tuple[int, float, Array]:
    """A status, the cost, and the path's arcs in reverse order."""
    size = len(final_costs)
    token_of = np.zeros(size, np.int32)  # Right only where states[token_of[s]] == s.
    states, old_states = np.empty(size, np.int32), np.empty(size, np.int32)
    costs, old_costs = np.empty(size), np.empty(size)
    queue, queued = np.empty(size, np.int32), np.zeros(size, np.int32)
    trace = np.empty((_FIRST_TRACE_SIZE + 2 * size, 2), np.int32)
    states[0], costs[0], trace[0, 0], trace[0, 1] = start, 0.0, -1, -1
    base, count, limit = 0, 1, np.inf
    nothing = np.empty(0, np.int32)

    for frame in range(len(scores) + 1):
        # Follow epsilon arcs, first in first out. `queued` counts a token's entries and exits.
        for token in range(count):
            queue[token], queued[token] = token, 1
        head, waiting = 0, count
        while waiting:
            token = queue[head]
            head, waiting = (head + 1) % size, waiting - 1
            queued[token] += 1
            if queued[token] > 2 * count + 2:
                return NEGATIVE_CYCLE, 0.0, nothing
            for arc in range(first_arc[states[token]], first_arc[states[token] + 1]):
                if labels[arc]:
                    continue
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
                    queue[(head + waiting) % size] = other
                    queued[other] += 1
                    waiting += 1
        if frame == len(scores):
            break

        # Take one frame along the other arcs.
        if base + count + size > len(trace):
            trace, base = _compacted(trace, base, count, 2 * size)
        cutoff, width = _cutoff(costs[:count], beam, min_active, max_active)
        states, old_states, costs, old_costs = old_states, states, old_costs, costs
        old_base, old_count = base, count
        base, count, limit = base + count, 0, np.inf
        for token in range(old_count):
            if old_costs[token] > cutoff:
                continue
            for arc in range(first_arc[old_states[token]], first_arc[old_states[token] + 1]):
                if not labels[arc]:
                    continue
                cost = (
                    old_costs[token] + arc_costs[arc] - scale * scores[frame, pdf_of[labels[arc]]]
                )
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
            return NO_PATH, 0.0, nothing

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
    return status, total, path[:length]
