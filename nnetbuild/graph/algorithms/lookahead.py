"""Finding, for each state of a graph, the output labels that can come next."""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.graph.algorithms.storage import FIRST_SIZE, Graph, enlarged
from nnetbuild.io.fst import Fst
from nnetbuild.io.lookahead_fst import INTERVAL, LookaheadFst

_END_BITS = 32  # An interval is held as its beginning, and then its end in this many bits.
_END_MASK = (1 << _END_BITS) - 1


def with_lookahead(fst: Fst, final_label: int) -> LookaheadFst:
    """Return the graph with its look-ahead sets. `final_label` must be no arc's output.

    The sets are small if words that begin with the same sounds have neighbouring labels.
    """
    fst = fst.sorted_by("output")
    graph = Graph.of(fst)
    order = _successors_first(graph)
    firsts, counts = np.zeros((2, fst.num_states), np.int64)
    pool, used, has_grown = np.empty(FIRST_SIZE, np.int64), 0, True
    while has_grown:  # Only a cycle needs more than one round.
        pool, used, has_grown = _gather(graph, final_label, order, firsts, counts, pool, used)

    first_interval = np.append(0, np.cumsum(counts))
    found = pool[np.repeat(firsts - first_interval[:-1], counts) + np.arange(first_interval[-1])]
    intervals = np.empty(len(found), INTERVAL)
    intervals["begin"] = found >> _END_BITS
    intervals["end"] = found & _END_MASK
    return LookaheadFst(fst, first_interval.astype(np.uint32), intervals, final_label)


@compiled
def _successors_first(graph: Graph) -> Array:
    """Return the states, each after those that its arcs with no output lead to, cycles apart."""
    num_states = len(graph.final_costs)
    order = np.empty(num_states, np.int32)
    stack = np.empty(num_states, np.int32)
    next_arc = np.full(num_states, -1, np.int64)
    count = 0
    for root in range(num_states):
        if next_arc[root] >= 0:
            continue
        next_arc[root] = graph.first_arc[root]
        stack[0] = root
        depth = 0
        while depth >= 0:
            state = stack[depth]
            if next_arc[state] == graph.first_arc[state + 1]:
                order[count] = state
                count += 1
                depth -= 1
                continue
            arc = graph.arcs[next_arc[state]]
            next_arc[state] += 1
            if not arc["output"] and next_arc[arc["target"]] < 0:
                next_arc[arc["target"]] = graph.first_arc[arc["target"]]
                depth += 1
                stack[depth] = arc["target"]
    return order


@compiled
def _gather(
    graph: Graph,
    final_label: int,
    order: Array,
    firsts: Array,
    counts: Array,
    pool: Array,
    used: int,
) -> tuple[Array, int, bool]:
    """Give each state the union of its own labels and its successors' sets.

    A state's set is `counts[s]` intervals of the `pool`, from `firsts[s]`. Return the pool, how
    much of it is used, and whether any set has grown.
    """
    has_grown = False
    for state in order:
        arcs = graph.arcs[graph.first_arc[state] : graph.first_arc[state + 1]]
        most = 1
        for arc in arcs:
            most += 1 if arc["output"] else counts[arc["target"]]
        if used + most > len(pool):
            pool = enlarged(pool, used + most)

        end = used
        if graph.final_costs[state] < np.inf:
            pool[end] = final_label << _END_BITS | final_label + 1
            end += 1
        for arc in arcs:
            label, target = np.int64(arc["output"]), arc["target"]
            if label:
                pool[end] = label << _END_BITS | label + 1
                end += 1
            elif target != state:
                for index in range(firsts[target], firsts[target] + counts[target]):
                    pool[end] = pool[index]
                    end += 1
        count = _join(pool[used:end])

        is_same = count == counts[state]
        for index in range(count):
            is_same = is_same and pool[used + index] == pool[firsts[state] + index]
        if not is_same:
            firsts[state], counts[state] = used, count
            used += count
            has_grown = True
    return pool, used, has_grown


@compiled
def _join(intervals: Array) -> int:
    """Sort intervals and join those that touch, in place. Return how many are left."""
    if len(intervals) > 1:
        intervals.sort()
    count = 0
    for interval in intervals:
        if count and interval >> _END_BITS <= intervals[count - 1] & _END_MASK:
            intervals[count - 1] += max(
                (interval & _END_MASK) - (intervals[count - 1] & _END_MASK), 0
            )
        else:
            intervals[count] = interval
            count += 1
    return count
