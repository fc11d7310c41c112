"""Removing those input epsilons whose removal does not make a graph larger.

Two arcs in a row can be joined if at most one has an input, and at most one an output.
"""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.graph.algorithms.storage import Graph, finished
from nnetbuild.io.fst import ARC, Fst


def skip_single_exits(fst: Fst) -> None:
    """Extend arcs in place past the states that have one arc out, wherever they can be joined.

    Every state must lead to a final one. Afterwards, some cannot be reached.
    """
    _skip_single_exits(Graph.of(fst))


def without_single_entries(fst: Fst) -> Fst:
    """Return the graph with the arcs of states that have one arc in joined to it, where all can be.

    It must come from `trimmed`. The states that are done without remain, with no arcs in or out.
    """
    return _without_single_entries(Graph.of(fst)).fst()


@compiled
def _can_absorb(graph: Graph, arc: Array) -> bool:
    """Return whether an arc can be joined with every way on from its target."""
    state = arc["target"]
    if graph.final_costs[state] < np.inf:
        return False
    for index in range(graph.first_arc[state], graph.first_arc[state + 1]):
        following = graph.arcs[index]
        if (arc["input"] and following["input"]) or (arc["output"] and following["output"]):
            return False
    return True


@compiled
def _join(arc: Array, following: Array) -> None:
    arc["input"] += following["input"]
    arc["output"] += following["output"]
    arc["cost"] += following["cost"]
    arc["target"] = following["target"]


@compiled
def _skip_single_exits(graph: Graph) -> None:
    first_arc = graph.first_arc
    for arc in graph.arcs:
        while first_arc[arc["target"] + 1] - first_arc[arc["target"]] == 1:
            if not _can_absorb(graph, arc):
                break
            _join(arc, graph.arcs[first_arc[arc["target"]]])


@compiled
def _without_single_entries(graph: Graph) -> Graph:
    num_states = len(graph.final_costs)
    num_entries = np.zeros(num_states, np.int32)
    num_entries[graph.start] = 1
    for arc in graph.arcs:
        num_entries[arc["target"]] += 1

    # States are numbered breadth first, so one is absorbed before its own turn comes.
    is_absorbed = np.zeros(num_states, np.bool_)
    first_arc = np.zeros(num_states + 1, np.int64)
    arcs = np.empty(len(graph.arcs), ARC)
    num_arcs = 0
    for state in range(num_states):
        if not is_absorbed[state]:
            for index in range(graph.first_arc[state], graph.first_arc[state + 1]):
                arcs[num_arcs] = graph.arcs[index]
                num_arcs += 1
        unchecked = first_arc[state]
        while unchecked < num_arcs:
            arc = arcs[unchecked]
            target = arc["target"]
            if num_entries[target] > 1 or not _can_absorb(graph, arc):
                unchecked += 1
                continue
            is_absorbed[target] = True
            first = graph.first_arc[target]
            for index in range(first + 1, graph.first_arc[target + 1]):
                arcs[num_arcs] = arc
                _join(arcs[num_arcs], graph.arcs[index])
                num_arcs += 1
            _join(arc, graph.arcs[first])
        first_arc[state + 1] = num_arcs
    return finished(first_arc, arcs, graph.final_costs, num_states)
