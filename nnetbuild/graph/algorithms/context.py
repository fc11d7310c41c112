"""Putting the phones of a graph in context.

A state of the result is one of the graph with the phones that came last. Sequences of phones are
coded as the digits of a number, with the latest last.
"""

from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.errors import InputError
from nnetbuild.graph.algorithms.storage import (
    FIRST_SIZE,
    SLOT,
    ZERO,
    Graph,
    enlarged,
    finished,
    is_crowded,
    number_of,
    pair_digest,
    rehashed,
    set_arc,
)
from nnetbuild.io.fst import ARC, Fst

_ORIGIN = np.dtype([("history", "i8"), ("state", "i4")])


class ContextGraph(NamedTuple):
    """A graph whose input label `first_window + i` stands for `windows[i]`, a row of phones.

    The lower labels are epsilon and disambiguation symbols, as they were.
    """

    fst: Fst
    first_window: int
    windows: Array


def in_context(fst: Fst, width: int, centre: int, disambiguation: list[int]) -> ContextGraph:
    """Return the graph with a window of `width` phones in place of each, at index `centre`.

    A window comes where its last phone did, so the first ones can have no phone at the centre.
    """
    base = int(fst.arcs["input"].max(initial=0)) + 1
    if base**width > np.iinfo(np.int64).max:
        raise InputError(f"there are too many phones for a tree that looks at {width} at once")
    is_phone = ~np.isin(np.arange(base), [0, *disambiguation])
    graph, codes = _in_context(Graph.of(fst), is_phone, base ** (width - 1), width - 1 - centre)
    windows = codes[:, None] // base ** np.arange(width)[::-1] % base
    return ContextGraph(graph.fst(), base, windows)


@compiled
def _in_context(graph: Graph, is_phone: Array, num_histories: int, lag: int) -> tuple[Graph, Array]:
    """Return the graph, and the codes of its windows.

    After a final state come `lag` more, entered with no phone, to bring out the last windows.
    """
    base = len(is_phone)
    first_extra_state = len(graph.final_costs)
    first_arc = np.zeros(FIRST_SIZE, np.int64)
    arcs = np.empty(FIRST_SIZE, ARC)
    final_costs = np.empty(FIRST_SIZE, np.float32)
    origins = np.zeros(FIRST_SIZE, _ORIGIN)
    state_table = np.zeros(FIRST_SIZE, SLOT)
    codes = np.empty(FIRST_SIZE, np.int64)
    window_table = np.zeros(FIRST_SIZE, SLOT)
    num_windows = ZERO
    num_arcs = 0

    origins[0]["state"] = graph.start
    state = ZERO
    num_states = number_of(state_table, pair_digest(ZERO, graph.start), ZERO) + 1
    while state < num_states:
        origin = origins[state]["state"]
        history = origins[state]["history"]
        if origin < first_extra_state:
            first = graph.first_arc[origin]
            end = graph.first_arc[origin + 1]
            final_cost = graph.final_costs[origin]
            next_extra_state = first_extra_state
        else:
            first = end = 0
            final_cost = np.float32(0)
            next_extra_state = origin + 1

        most = end - first + 1
        if num_states + most >= len(origins):
            origins = enlarged(origins, num_states + most)
            first_arc = enlarged(first_arc, num_states + most)
            final_costs = enlarged(final_costs, num_states + most)
        if num_arcs + most > len(arcs):
            arcs = enlarged(arcs, num_arcs + most)
        if is_crowded(state_table, num_states + most):
            state_table = rehashed(state_table, num_states + most)
        if is_crowded(window_table, num_windows + most):
            window_table = rehashed(window_table, num_windows + most)
            codes = enlarged(codes, len(window_table))

        goes_on = final_cost < np.inf and next_extra_state < first_extra_state + lag
        final_costs[state] = np.inf if goes_on else final_cost
        for index in range(first, end + goes_on):
            arc = arcs[num_arcs]
            if index < end:
                arcs[num_arcs] = graph.arcs[index]
            else:
                set_arc(arc, 0, 0, final_cost, next_extra_state)
            num_arcs += 1

            next_history = history
            if index == end or is_phone[arc["input"]]:
                code = history * base + arc["input"]
                window = number_of(window_table, pair_digest(history, arc["input"]), num_windows)
                codes[window] = code
                num_windows = max(num_windows, window + 1)
                arc["input"] = base + window
                next_history = code % num_histories
            target = number_of(state_table, pair_digest(next_history, arc["target"]), num_states)
            if target == num_states:
                origins[target]["state"] = arc["target"]
                origins[target]["history"] = next_history
                num_states += 1
            arc["target"] = target
        state += 1
        first_arc[state] = num_arcs
    return finished(first_arc, arcs, final_costs, num_states), codes[:num_windows]
