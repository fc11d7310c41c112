"""Adding the HMMs' self-loops to a decoding graph.

As in Kaldi, an HMM state's self-loops come after the transition that leaves it. So a state of the
graph is split into a part for each self-loop that the arcs into it call for.
"""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.graph.algorithms.storage import Graph, set_arc
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import ARC, Fst

_LOOP_BITS = 32  # A part's key has its state, and then its self-loop in this many bits.


def with_self_loops(fst: Fst, transitions: TransitionModel, costs: Array) -> Fst:
    """Add the self-loops, and the `costs` of the transition-ids, to a trimmed graph.

    Each part of a state gets a copy of its arcs, or else an epsilon to a part without a loop
    that has them: whichever takes fewer arcs.
    """
    keys = fst.arcs["target"].astype(np.int64)
    keys <<= _LOOP_BITS
    keys |= transitions.self_loop_of.astype(np.int32)[fst.arcs["input"]]
    keys = np.append(keys, fst.start << _LOOP_BITS)
    keys.sort()
    keys = keys[np.append(True, keys[1:] != keys[:-1])]
    graph = Graph.of(fst)
    loops, first_part, is_shared = _parts(graph, keys)
    del keys
    return _add_loops(graph, loops, first_part, is_shared, transitions.self_loop_of, costs).fst()


@compiled
def _parts(graph: Graph, keys: Array) -> tuple[Array, Array, Array]:
    """Return each part's loop, each state's first part, and whether that alone has its arcs.

    `keys` are those of the parts that arcs lead to, in order.
    """
    num_states = len(graph.final_costs)
    loops = np.zeros(len(keys) + num_states, np.int32)
    first_part = np.zeros(num_states + 1, np.int64)
    is_shared = np.zeros(num_states, np.bool_)
    num_parts = 0
    end = 0
    for state in range(num_states):
        first = end
        while end < len(keys) and keys[end] >> _LOOP_BITS == state:
            end += 1
        lacks_plain_part = keys[first] != state << _LOOP_BITS
        num_arcs = graph.first_arc[state + 1] - graph.first_arc[state]
        num_epsilons = end - first - 1 + lacks_plain_part
        is_shared[state] = num_epsilons + num_arcs < (end - first) * num_arcs
        num_parts += is_shared[state] and lacks_plain_part
        for index in range(first, end):
            loops[num_parts] = keys[index] - (state << _LOOP_BITS)
            num_parts += 1
        first_part[state + 1] = num_parts
    return loops[:num_parts], first_part, is_shared


@compiled
def _part_with(loops: Array, first: int, end: int, loop: int) -> int:
    """Return the index of a loop in the sorted `loops[first:end]`."""
    while end - first > 1:
        middle = (first + end) // 2
        if loops[middle] > loop:
            end = middle
        else:
            first = middle
    return first


@compiled
def _add_loops(
    graph: Graph, loops: Array, first_part: Array, is_shared: Array, loop_of: Array, costs: Array
) -> Graph:
    num_parts = len(loops)
    first_arc = np.zeros(num_parts + 1, np.int64)
    # Arcs are copied only where that takes no more than an epsilon for each part would.
    arcs = np.empty(len(graph.arcs) + 2 * num_parts, ARC)
    final_costs = np.empty(num_parts, np.float32)
    num_arcs = 0
    for state in range(len(is_shared)):
        for part in range(first_part[state], first_part[state + 1]):
            loop = loops[part]
            if loop:
                set_arc(arcs[num_arcs], loop, 0, costs[loop], part)
                num_arcs += 1
            if loop and is_shared[state]:
                final_costs[part] = np.inf
                set_arc(arcs[num_arcs], 0, 0, 0.0, first_part[state])
                num_arcs += 1
            else:
                final_costs[part] = graph.final_costs[state]
                for index in range(graph.first_arc[state], graph.first_arc[state + 1]):
                    arcs[num_arcs] = graph.arcs[index]
                    arc = arcs[num_arcs]
                    num_arcs += 1
                    if arc["input"]:
                        arc["cost"] += costs[arc["input"]]
                    first = first_part[arc["target"]]
                    end = first_part[arc["target"] + 1]
                    arc["target"] = _part_with(loops, first, end, loop_of[arc["input"]])
            first_arc[part + 1] = num_arcs
    return Graph(first_part[graph.start], first_arc, arcs[:num_arcs], final_costs)
