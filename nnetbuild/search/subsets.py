"""The compiled steps of determinizing a lattice.

A state of the word lattice stands for a subset: all the states of the search's lattice that some
words lead to, each with the best path to it. What these paths have in common has gone onto the
word arcs already. The rest of each, its residue of costs and transition-ids, stays in the subset.
Two subsets with the same states and residues have the same future, and so are one state.

Alignments are nodes of one tree, so that a path grows without being copied. A node's `digest` is a
sum over its frames, which makes that of a residue the difference of two.
"""

import heapq
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled

# A path to `state`. Its alignment is that of `node`, and then `input` unless that is 0.
PATH = np.dtype(
    [("graph", "f8"), ("acoustic", "f8"), ("state", "i4"), ("node", "i4"), ("input", "i4")],
    align=True,
)
NODE = np.dtype([("digest", "u8"), ("parent", "i4"), ("input", "i4"), ("length", "i4")])
# A word that can come next, with the paths that have just taken it.
CHOICE = np.dtype(
    [("regret", "f8"), ("word", "i4"), ("frame", "i4"), ("first_path", "i4"), ("end_path", "i4")]
)
UNREACHED = -1  # In place of a path's state.
NO_WORD = -1  # The output of an arc that has no word.
_COST_STEPS = 1024  # Residues that agree to one part in this many are the same, as in Kaldi.


class Workspace(NamedTuple):
    """The search's lattice, whose only final state is the last, and room to work in."""

    arcs: Array
    first_arc: Array
    costs_to_end: Array  # By state.
    acoustic_scale: float
    best_paths: Array  # By state. All are `UNREACHED` between calls.
    nodes: Array  # It needs room for a further node for each state.


@compiled
def close_subset(space: Workspace, seeds: Array, num_nodes: int) -> tuple[Array, int, int]:
    """Follow the arcs without words from some paths, and keep the best path to each state.

    Return those that a word can follow, the new number of nodes, and the number of arcs seen.
    """
    best_paths = space.best_paths
    scale = space.acoustic_scale
    last_state = len(best_paths) - 1
    waiting = [np.int64(0) for _ in range(0)]
    for seed in seeds:
        if _offer(best_paths[seed["state"]], seed, scale):
            heapq.heappush(waiting, np.int64(seed["state"]))

    members = []
    num_seen = 0
    longer = np.empty(1, PATH)  # Not a bare record, which would not keep its array alive.
    while waiting:
        state = heapq.heappop(waiting)  # Arcs lead to higher states, so its path is settled.
        path = best_paths[state]
        if path["input"]:
            _extend_alignment(space.nodes, num_nodes, path)
            num_nodes += 1
        is_member = state == last_state
        for index in range(space.first_arc[state], space.first_arc[state + 1]):
            arc = space.arcs[index]
            num_seen += 1
            if arc["output"] != NO_WORD:
                is_member = True
                continue
            _take_arc(path, arc, longer[0])
            if _offer(best_paths[arc["target"]], longer[0], scale):
                heapq.heappush(waiting, np.int64(arc["target"]))
        if is_member:
            members.append(state)
        else:
            path["state"] = UNREACHED

    subset = np.empty(len(members), PATH)
    for position, state in enumerate(members):
        subset[position] = best_paths[state]
        best_paths[state]["state"] = UNREACHED
    return subset, num_nodes, num_seen


@compiled
def split_off_common(
    subset: Array, nodes: Array, acoustic_scale: float, first_frame: int
) -> tuple[float, float, Array, np.uint64]:
    """Reduce the paths of a subset to their residues, in place.

    Return the graph and acoustic costs that were taken out, the transition-ids from `first_frame`
    on that all the paths share, and a digest that identifies what is left.
    """
    cheapest = subset[0]
    common = cheapest["node"]
    for path in subset:
        if _cost(path, acoustic_scale) < _cost(cheapest, acoustic_scale):
            cheapest = path
        common = _common_beginning(nodes, common, path["node"])
    graph = cheapest["graph"]
    acoustic = cheapest["acoustic"]

    digest = np.uint64(0)
    for path in subset:
        path["graph"] -= graph
        path["acoustic"] -= acoustic
        digest = _mix(digest, np.uint64(path["state"]))
        digest = _mix(digest, np.uint64(round(path["graph"] * _COST_STEPS)))
        digest = _mix(digest, np.uint64(round(path["acoustic"] * _COST_STEPS)))
        digest = _mix(digest, nodes[path["node"]]["digest"] - nodes[common]["digest"])

    transition_ids = np.empty(nodes[common]["length"] - first_frame, np.int32)
    for position in range(len(transition_ids) - 1, -1, -1):
        transition_ids[position] = nodes[common]["input"]
        common = nodes[common]["parent"]
    return graph, acoustic, transition_ids, digest


@compiled
def next_words(space: Workspace, subset: Array, slack: float) -> tuple[Array, Array]:
    """Return the words that can follow a subset, as `CHOICE` records, and the paths of them all.

    A word's regret is how much more the best sentence costs with it than with the best word.
    Words with a regret above `slack` are left out.
    """
    # Each is a word, the cost to the end, an arc and a member. So the best of a word sorts first.
    steps = []
    least_cost = np.inf
    for member in range(len(subset)):
        path = subset[member]
        for index in range(space.first_arc[path["state"]], space.first_arc[path["state"] + 1]):
            arc = space.arcs[index]
            if arc["output"] != NO_WORD:
                cost = _cost(path, space.acoustic_scale) + _cost(arc, space.acoustic_scale)
                cost += space.costs_to_end[arc["target"]]
                least_cost = min(least_cost, cost)
                steps.append((arc["output"], cost, index, member))
    heapq.heapify(steps)

    choices = np.empty(len(steps), CHOICE)
    paths = np.empty(len(steps), PATH)
    num_choices = 0
    num_paths = 0
    while steps:
        word, cost, index, member = heapq.heappop(steps)
        if not num_choices or choices[num_choices - 1]["word"] != word:
            if not cost - least_cost <= slack:
                continue
            choice = choices[num_choices]
            choice["regret"] = cost - least_cost
            choice["word"] = word
            choice["frame"] = space.arcs[index]["frame"]
            choice["first_path"] = num_paths
            num_choices += 1
        _take_arc(subset[member], space.arcs[index], paths[num_paths])
        num_paths += 1
        choices[num_choices - 1]["end_path"] = num_paths
    return choices[:num_choices], paths[:num_paths].copy()


@compiled
def _cost(record: Array, acoustic_scale: float) -> float:
    return float(record["graph"]) + acoustic_scale * float(record["acoustic"])


@compiled
def _take_arc(path: Array, arc: Array, longer: Array) -> None:
    """Write into `longer` the path with one more arc. `path` has all its alignment in its node."""
    longer["graph"] = path["graph"] + arc["graph"]
    longer["acoustic"] = path["acoustic"] + arc["acoustic"]
    longer["state"] = arc["target"]
    longer["node"] = path["node"]
    longer["input"] = arc["input"]


@compiled
def _offer(best: Array, path: Array, acoustic_scale: float) -> bool:
    """Copy a path into `best` if it is better, and say whether it is the first to arrive."""
    is_first = bool(best["state"] == UNREACHED)
    if is_first or _cost(path, acoustic_scale) < _cost(best, acoustic_scale):
        best["graph"] = path["graph"]
        best["acoustic"] = path["acoustic"]
        best["state"] = path["state"]
        best["node"] = path["node"]
        best["input"] = path["input"]
    return is_first


@compiled
def _extend_alignment(nodes: Array, new_node: int, path: Array) -> None:
    """Move a path's last transition-id into a new node."""
    parent = nodes[path["node"]]
    node = nodes[new_node]
    frame_and_id = np.uint64(parent["length"]) << np.uint64(32)
    node["digest"] = parent["digest"] + _mix(frame_and_id, np.uint64(path["input"]))
    node["parent"] = path["node"]
    node["input"] = path["input"]
    node["length"] = parent["length"] + 1
    path["node"] = new_node
    path["input"] = 0


@compiled
def _common_beginning(nodes: Array, first: int, second: int) -> int:
    """Return the node of the longest alignment that two others begin with."""
    while nodes[first]["digest"] != nodes[second]["digest"]:
        if nodes[first]["length"] > nodes[second]["length"]:
            first = nodes[first]["parent"]
        else:
            second = nodes[second]["parent"]
    return first


@compiled
def _mix(digest: np.uint64, value: np.uint64) -> np.uint64:
    """Return 64 bits that each depend on all the bits of both arguments (SplitMix64)."""
    bits = digest + value + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
