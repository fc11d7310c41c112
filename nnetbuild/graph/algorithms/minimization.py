"""Merging the states of a graph that have the same future, and dropping those that have none."""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.graph.algorithms.storage import Graph, finished, mixed, with_cost
from nnetbuild.io.fst import ARC, Fst

_ROUNDS_PER_COUNT = 3  # Counting the classes takes longer than a round of refining them.
_UNSEEN = -1


def minimized(fst: Fst) -> Fst:
    """Return the graph with one state for all whose arcs have the same labels, costs and futures.

    Labels and costs stay on their arcs. This is Moore's algorithm: after n rounds, a state's
    digest stands for all its paths of n arcs, and rounds go on until they tell no more apart.
    """
    graph = Graph.of(fst)
    digests = np.zeros(fst.num_states, np.uint64)
    representatives = np.arange(fst.num_states, dtype=np.int32)
    # A state that is alone in its class stays so, and soon most are.
    undecided = representatives.copy()
    num_classes = 0  # Of those.
    while True:
        for _ in range(_ROUNDS_PER_COUNT):
            digests[undecided] = _refined(graph, digests, undecided)
        by_digest = undecided[np.argsort(digests[undecided])]
        num_before = num_classes
        num_classes, is_shared = _classify(digests, by_digest, representatives)
        if num_classes == num_before:
            return _rebuilt(graph, representatives).fst()
        undecided = undecided[is_shared[undecided]]
        num_classes -= len(by_digest) - len(undecided)


def trimmed(fst: Fst) -> Fst:
    """Return the graph without the states that are on no path from the start to a final state.

    The start itself is always kept, and the states are numbered breadth first from it.
    """
    return _rebuilt(Graph.of(fst), np.arange(fst.num_states, dtype=np.int32)).fst()


@compiled
def _refined(graph: Graph, digests: Array, states: Array) -> Array:
    """Return digests of some states that look one arc further, whatever the order of the arcs."""
    refined = np.empty(len(states), np.uint64)
    for position, state in enumerate(states):
        total = with_cost(digests[state], graph.final_costs[state])
        for index in range(graph.first_arc[state], graph.first_arc[state + 1]):
            arc = graph.arcs[index]
            labels = np.int64(arc["input"]) << 32 | arc["output"]
            total += with_cost(mixed(digests[arc["target"]], labels), arc["cost"])
        refined[position] = total
    return refined


@compiled
def _classify(digests: Array, by_digest: Array, representatives: Array) -> tuple[int, Array]:
    """Give one representative to all with the same digest, of some states in order of digest.

    Return the number of classes, and for each state of the graph whether it shares one of them.
    """
    is_shared = np.zeros(len(digests), np.bool_)
    num_classes = 0
    chosen = 0
    for state in by_digest:
        if num_classes and digests[state] == digests[chosen]:
            is_shared[state] = is_shared[chosen] = True
        else:
            chosen = state
            num_classes += 1
        representatives[state] = chosen
    return num_classes, is_shared


@compiled
def leads_to_an_end(is_final: Array, first_arc: Array, targets: Array) -> Array:
    """Return whether each state leads to a final one. Most arcs go forward, so this goes back."""
    can_finish = np.zeros(len(is_final), np.bool_)
    has_changed = True
    while has_changed:
        has_changed = False
        for state in range(len(can_finish) - 1, -1, -1):
            if can_finish[state]:
                continue
            leads_on = is_final[state]
            for index in range(first_arc[state], first_arc[state + 1]):
                leads_on |= can_finish[targets[index]]
            can_finish[state] = leads_on
            has_changed |= leads_on
    return can_finish


@compiled
def _rebuilt(graph: Graph, representatives: Array) -> Graph:
    """Return the trimmed graph in which each arc leads to the representative of its target."""
    can_finish = leads_to_an_end(graph.final_costs < np.inf, graph.first_arc, graph.arcs["target"])
    first_arc = np.zeros(len(graph.first_arc), np.int64)
    arcs = np.empty(len(graph.arcs), ARC)
    final_costs = np.empty_like(graph.final_costs)
    origins = np.empty(len(representatives), np.int32)  # By new state.
    numbers = np.full(len(representatives), _UNSEEN, np.int32)  # By old state.
    origins[0] = representatives[graph.start]
    numbers[origins[0]] = 0
    num_states = 1
    num_arcs = 0
    state = 0
    while state < num_states:
        origin = origins[state]
        for index in range(graph.first_arc[origin], graph.first_arc[origin + 1]):
            target = representatives[graph.arcs[index]["target"]]
            if not can_finish[target]:
                continue
            if numbers[target] == _UNSEEN:
                numbers[target] = num_states
                origins[num_states] = target
                num_states += 1
            arcs[num_arcs] = graph.arcs[index]
            arcs[num_arcs]["target"] = numbers[target]
            num_arcs += 1
        final_costs[state] = graph.final_costs[origin]
        state += 1
        first_arc[state] = num_arcs
    return finished(first_arc, arcs, final_costs, num_states)
