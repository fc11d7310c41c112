"""The expanded part of a graph, in the arrays that the compiled search reads."""

import threading
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.errors import InputError
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.search.buffers import with_room
from nnetbuild.search.graph import Expansion, RenewableGraph, SearchGraph, StaticGraph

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


class _Costs(NamedTuple):
    """What the table adds to a graph's arcs. The arrays are indexed by transition-id."""

    pdf_of: Array
    of_transition: Array
    of_word: float


class ArcTable:
    """The states of a graph that searches have reached, shared by all searches of one decoder.

    An arc's cost here includes the word penalty and the cost of its transition. The table is
    only ever added to, so searches read `arrays` without a lock.
    """

    def __init__(self, graph: SearchGraph, costs: _Costs, first_arcs: Array) -> None:
        self.start = graph.start
        states = np.zeros(graph.start + 1, _STATE)
        states["version"] = _NOT_EXPANDED
        self.arrays = GraphArrays(0, states, first_arcs, 0.0)
        # None once every state is in the table, so that the graph's own memory can go.
        self._graph: SearchGraph | None = graph
        self._renewable = graph if isinstance(graph, RenewableGraph) else None
        self._costs = costs
        self._num_arcs = len(first_arcs)
        self._lock = threading.Lock()
        self._spare_indexes: list[Array] = []

    @classmethod
    def of(
        cls,
        graph: SearchGraph,
        transitions: TransitionModel,
        word_penalty: float,
        transition_costs: Array | None,
    ) -> "ArcTable":
        """Return the table of a graph, which has all of a static one."""
        if transition_costs is None:
            transition_costs = np.zeros(transitions.num_ids + 1)
        costs = _Costs(transitions.pdf_of, transition_costs.astype(np.float64), float(word_penalty))
        table = cls(graph, costs, np.empty(0, _ARC))
        if isinstance(graph, StaticGraph):
            table._add(graph.expand(np.array([graph.start], np.uint32)))
            table._graph = None
        return table

    def has_outgrown(self, num_states: int) -> bool:
        """Return whether the graph can be renewed, and has more than this many states."""
        return self._renewable is not None and self._renewable.num_states > num_states

    def renewed(self, states: Array, arcs: Array) -> "ArcTable":
        """Return a new table of a renewable graph, which begins with these states and arcs.

        The arcs are kept only for their labels, and belong to no state.
        """
        assert self._renewable
        with self._lock:
            graph = self._renewable.renewed(states)
            table = ArcTable(graph, self._costs, self.arrays.arcs.take(arcs))
        table._add(graph.expand(np.arange(len(states), dtype=np.uint32)))
        return table

    def expand(self, states: Array) -> GraphArrays:
        """Return a version of the table in which all these states are expanded."""
        with self._lock:
            missing = _not_expanded(self.arrays.states, states)
            if len(missing) and self._graph:
                self._add(self._graph.expand(missing))
                if len(_not_expanded(self.arrays.states, missing)):
                    raise ValueError("the graph did not expand every state that it was asked for")
            return self.arrays

    def borrow_index(self) -> Array:
        """Return an array with an unset integer for each state. Give it back with `return_index`.

        So there is one for each thread that is searching, and a search allocates none.
        """
        try:
            index = self._spare_indexes.pop()
        except IndexError:
            index = np.empty(0, np.uint32)
        return with_room(index, len(self.arrays.states), used=0)

    def return_index(self, index: Array) -> None:
        """Take back what `borrow_index` gave, or a larger array in its place."""
        self._spare_indexes.append(index)

    def _add(self, expansion: Expansion) -> None:
        """Publish the next version. Nothing that an earlier version may read is changed."""
        highest_state, highest_input = _highest(expansion)
        if highest_input >= len(self._costs.pdf_of):
            raise InputError(
                f"the graph has transition-id {highest_input}, but the model has only "
                f"{len(self._costs.pdf_of) - 1}; the graph was made for another model"
            )
        version, old_states, arcs, least_cost = self.arrays
        states = with_room(old_states, highest_state + 1, used=len(old_states))
        if states is not old_states:
            states["version"][len(old_states) :] = _NOT_EXPANDED
        arcs = with_room(arcs, self._num_arcs + len(expansion.arcs), used=self._num_arcs)
        arrays = GraphArrays(version + 1, states, arcs, least_cost)
        self._num_arcs, least_cost = _append(arrays, self._num_arcs, expansion, self._costs)
        self.arrays = GraphArrays(version + 1, states, arcs, least_cost)


@compiled
def _not_expanded(table_states: Array, states: Array) -> Array:
    missing = np.empty(len(states), np.uint32)
    count = 0
    for state in states:
        missing[count] = state
        count += table_states[state]["version"] == _NOT_EXPANDED
    return missing[:count]


@compiled
def _highest(expansion: Expansion) -> tuple[int, int]:
    """Return the highest state that an expansion mentions, and its highest input."""
    state = label = 0
    for given in expansion.states:
        state = max(state, given)
    for arc in expansion.arcs:
        state = max(state, arc["target"])
        label = max(label, arc["input"])
    return state, label


@compiled
def _append(
    table: GraphArrays, num_arcs: int, expansion: Expansion, costs: _Costs
) -> tuple[int, float]:
    """Write the states that the table lacks. Return its number of arcs, and its least cost."""
    least_cost = table.least_emitting_cost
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
                    arc["pdf"] = costs.pdf_of[given["input"]]
                    arc["cost"] = given["cost"] + costs.of_word * (given["output"] != 0)
                    if emitting:
                        arc["cost"] += costs.of_transition[given["input"]]
                        least_cost = min(least_cost, arc["cost"])
                    arc["target"] = given["target"]
                    arc["input"] = given["input"]
                    arc["output"] = given["output"]
                    num_arcs += 1
        state["end_arc"] = num_arcs
    return num_arcs, least_cost
