"""What the search asks of a graph, and the graph that is all there from the start."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.io.fst import Fst


class Expansion(NamedTuple):
    """Some states of a graph, with their arcs and final costs.

    The arcs of `states[i]` are `arcs[first_arc[i]:first_arc[i + 1]]`, as records of `io.fst.ARC`.
    An input label is a transition-id, an output label is a word, and 0 is epsilon for both.
    """

    states: Array
    first_arc: Array
    arcs: Array
    final_costs: Array  # Infinite for a state that is not final.


class SearchGraph(Protocol):
    """A graph that may work out its states only when a search reaches them.

    States are numbered from 0, and a state needs a number only once an arc leads to it. The
    search's memory goes by the highest number, so the numbers should leave no large gaps.

    A decoder keeps what it is given. It asks for each state at most once and from one thread at
    a time, so a graph that serves one decoder needs neither a cache nor a lock.
    """

    @property
    def start(self) -> int:
        """The state that every path begins in."""

    def expand(self, states: Array) -> Expansion:
        """Return the arcs and final costs of these states, and of any others that come cheaply."""


@runtime_checkable
class RenewableGraph(SearchGraph, Protocol):
    """A graph too large to keep. A decoder renews it when it has many states, and forgets those."""

    @property
    def num_states(self) -> int:
        """How many states have been given numbers."""

    def renewed(self, kept: Array) -> "RenewableGraph":
        """Return the same graph with numbers for only the `kept` states, from 0 in their order."""


@dataclass(frozen=True)
class StaticGraph:
    """A whole FST as a `SearchGraph`. It gives every state at once, so no search ever waits."""

    fst: Fst

    @property
    def start(self) -> int:
        """The FST's start state."""
        return self.fst.start

    def expand(self, states: Array) -> Expansion:
        """Return the whole FST, whichever states are asked for."""
        fst = self.fst
        states = np.arange(fst.num_states, dtype=np.uint32)
        return Expansion(states, fst.first_arc, fst.arcs, fst.final_costs)
