"""The expanded part of a graph, in the arrays that the compiled search reads."""

import threading
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.errors import InputError
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.search.buffers import with_room
from nnetbuild.search.graph import Expansion, SearchGraph

# Indexes are unsigned, so that the compiled code need not allow for counting from the end.
_STATE = np.dtype(
    [
        ("version", "u4"),  # The first version of the table that has this state's arcs.
        ("first_arc", "u4"),  # Epsilon arcs come first,
        ("first_emitting", "u4"),  # and then those that take a frame.
        ("end_arc", "u4"),
        ("final_cost", "f4"),
    ]
)
_ARC = np.dtype(
    [("pdf", "u4"), ("cost", "f4"), ("target", "u4"), ("input", "i4"), ("output", "i4")]
)
_NOT_EXPANDED = np.iinfo(np.uint32).max


class GraphArrays(NamedTuple):
    """One version of an `ArcTable`, which stays valid while other threads add to the table.

    State s is expanded if `states[s]["version"] <= version`. Nothing else of it may be read
    otherwise. Every arc of an expanded state leads to a state below `len(states)`.
    """

    version: int
    states: Array
    arcs: Array
    least_emitting_cost: float  # No arc that takes a frame costs less.


class ArcTable:
    """The states of a graph that searches have reached, shared by all searches of one decoder.

    An arc's cost here includes the word penalty and the cost of its transition. The table is
    only ever added to, so searches read `arrays` without a lock.
    """

    def __init__(
        self,
        graph: SearchGraph,
        transitions: TransitionModel,
        word_penalty: float,
        transition_costs: Array | None,
    ) -> None:
        self.start = graph.start
        self.arrays = GraphArrays(0, np.empty(0, _STATE), np.empty(0, _ARC), 0.0)
        self._graph = graph
        self._transitions = transitions
        self._word_penalty = word_penalty
        self._transition_costs = transition_costs
        self._num_arcs = 0
        self._lock = threading.Lock()
        self._add(graph.expand(np.array([self.start], np.uint32)))

    def expand(self, states: Array) -> GraphArrays:
        """Return a version of the table in which all these states are expanded."""
        with self._lock:
            missing = self._not_expanded(states)
            if len(missing):
                self._add(self._graph.expand(missing))
                if len(self._not_expanded(missing)):
                    raise ValueError("the graph did not expand every state that it was asked for")
            return self.arrays

    def _not_expanded(self, states: Array) -> Array:
        missing: Array = states[self.arrays.states["version"][states] == _NOT_EXPANDED]
        return missing

    def _add(self, expansion: Expansion) -> None:
        """Publish the next version. Nothing that an earlier version may read is changed."""
        labels = expansion.arcs["input"]
        if labels.max(initial=0) > self._transitions.num_ids:
            raise InputError(
                f"the graph has transition-id {labels.max()}, but the model has only "
                f"{self._transitions.num_ids}; the graph was made for another model"
            )
        costs = self._full_costs(expansion.arcs)
        least_cost = costs[labels != 0].min(initial=self.arrays.least_emitting_cost)
        arrays = GraphArrays(
            version=self.arrays.version + 1,
            states=self._states_with_room(expansion),
            arcs=with_room(self.arrays.arcs, self._num_arcs + len(costs), used=self._num_arcs),
            least_emitting_cost=float(least_cost),
        )
        self._num_arcs = _append(arrays, self._num_arcs, expansion, costs, self._transitions.pdf_of)
        self.arrays = arrays

    def _full_costs(self, arcs: Array) -> Array:
        costs: Array = arcs["cost"].copy()
        costs += self._word_penalty * (arcs["output"] != 0)
        if self._transition_costs is not None:
            costs += np.where(arcs["input"], self._transition_costs[arcs["input"]], 0)
        return costs

    def _states_with_room(self, expansion: Expansion) -> Array:
        """Return the array of states, with a place for each that the expansion mentions."""
        highest = max(expansion.states.max(initial=0), expansion.arcs["target"].max(initial=0))
        old_size = len(self.arrays.states)
        states = with_room(self.arrays.states, int(highest) + 1, used=old_size)
        states["version"][old_size:] = _NOT_EXPANDED
        return states


@compiled
def _append(
    table: GraphArrays, num_arcs: int, expansion: Expansion, costs: Array, pdf_of: Array
) -> int:
    """Write the states that the table lacks, with their arcs, and return its number of arcs."""
    for position in range(len(expansion.states)):
        state = table.states[expansion.states[position]]
        if state["version"] != _NOT_EXPANDED:
            continue
        state["version"] = table.version
        state["final_cost"] = expansion.final_costs[position]
        state["first_arc"] = num_arcs
        for emitting in (False, True):
            if emitting:
                state["first_emitting"] = num_arcs
            for index in range(expansion.first_arc[position], expansion.first_arc[position + 1]):
                given = expansion.arcs[index]
                if (given["input"] != 0) == emitting:
                    arc = table.arcs[num_arcs]
                    arc["pdf"] = pdf_of[given["input"]]
                    arc["cost"] = costs[index]
                    arc["target"] = given["target"]
                    arc["input"] = given["input"]
                    arc["output"] = given["output"]
                    num_arcs += 1
        state["end_arc"] = num_arcs
    return num_arcs
