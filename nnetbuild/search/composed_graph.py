"""HCL and G, composed as a search reaches their states."""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.io.fst import ARC, Fst
from nnetbuild.io.lookahead_fst import LookaheadFst
from nnetbuild.io.ngram_fst import NgramFst
from nnetbuild.search import composition
from nnetbuild.search.buffers import with_room
from nnetbuild.search.composition import AFTER_WORD, COUNTS, STATE, Lexicon, Workspace
from nnetbuild.search.grammar_index import GrammarIndex
from nnetbuild.search.graph import Expansion

_FIRST_SIZE = 1 << 10


class ComposedGraph:
    """A `RenewableGraph`. All its renewals share the arrays of HCL and G, which nothing changes."""

    start = 0

    def __init__(self, lexicon: Lexicon, grammar: GrammarIndex, first_states: Array) -> None:
        self._lexicon = lexicon
        self._grammar = grammar
        counts = np.zeros(1, COUNTS)
        counts["states"] = len(first_states)
        self._counts = counts[0]  # A view, which sees what compiled code writes.
        self._work = Workspace(
            counts=counts,
            states=first_states,
            slots=np.empty(0, np.int32),
            queue=np.empty(0, np.uint32),
            first_arc=np.zeros(1, np.int64),
            final_costs=np.empty(0, np.float32),
            arcs=np.empty(0, ARC),
        )
        self._make_room()

    @classmethod
    def of(cls, lexicon: LookaheadFst, grammar: Fst | NgramFst, last_id: int) -> "ComposedGraph":
        """Compose HCL with G. Inputs above the transition-id `last_id` become epsilon."""
        fst, first_interval, intervals, final_label = lexicon
        arrays = Lexicon(
            fst.first_arc,
            fst.arcs,
            fst.final_costs,
            first_interval,
            intervals,
            final_label,
            last_id,
        )
        index = GrammarIndex.of(grammar)
        start = np.array([(fst.start, index.start, AFTER_WORD, 0, 0.0, False)], STATE)
        return cls(arrays, index, start)

    @property
    def num_states(self) -> int:
        """How many states have been given numbers."""
        return int(self._counts["states"])

    def renewed(self, kept: Array) -> "ComposedGraph":
        """Return the same graph with numbers for only the `kept` states, in their order."""
        states = self._work.states.take(kept)
        states["is_expanded"] = False
        return ComposedGraph(self._lexicon, self._grammar, states)

    def expand(self, states: Array) -> Expansion:
        """Return these states, and all that epsilon arcs lead to, until the next call."""
        counts = self._counts
        counts["done"] = counts["arcs"] = 0
        counts["queued"] = len(states)
        if len(states) > len(self._work.queue):
            self._make_room()
        self._work.queue[: len(states)] = states
        self._work.states["is_expanded"][states] = True
        while not composition.expand_queued(self._lexicon, self._grammar, self._work):
            self._make_room()
        work, done = self._work, counts["done"]
        return Expansion(
            work.queue[:done],
            work.first_arc[: done + 1],
            work.arcs[: counts["arcs"]],
            work.final_costs[:done],
        )

    def _make_room(self) -> None:
        """Enlarge each array that is full."""
        work, counts = self._work, self._counts

        def enlarged(array: Array, needed: int) -> Array:
            return with_room(array, needed, len(array))

        queue = enlarged(work.queue, max(counts["queued"] + 1, _FIRST_SIZE))
        self._work = work._replace(
            queue=queue,
            first_arc=enlarged(work.first_arc, len(queue) + 1),
            final_costs=enlarged(work.final_costs, len(queue)),
            arcs=enlarged(work.arcs, max(counts["arcs"] + 1, _FIRST_SIZE)),
        )
        if self.num_states == len(work.states):
            size = max(1 << self.num_states.bit_length(), _FIRST_SIZE)
            states = np.empty(size, STATE)
            states[: self.num_states] = work.states
            self._work = self._work._replace(states=states, slots=np.zeros(2 * size, np.int32))
            composition.fill_slots(self._work)
