"""The best path through a graph, for decoding and for forced alignment.

A `Decoder` holds what all searches share, and a `Search` is one utterance under way:

    search = decoder.start()
    for scores in blocks:
        search.advance(scores)
        print(search.partial().words)
    hypothesis = search.finish()
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import Fst
from nnetbuild.io.long_matrix import LongMatrix, blocks_of
from nnetbuild.search.arc_table import ArcTable
from nnetbuild.search.graph import SearchGraph, StaticGraph
from nnetbuild.search.kernel import Pruning
from nnetbuild.search.lattice import Lattice
from nnetbuild.search.lattice_building import build_lattice
from nnetbuild.search.settings import USUAL_ACOUSTIC_SCALE, SearchSettings
from nnetbuild.search.trellis import KEPT_STATES, Trellis

_ROUNDING_ERROR = 1e-10  # Relative. A lattice beam below it could lose even the best path.


class Hypothesis(NamedTuple):
    """The best path that a search found. It is empty if no path fits the frames."""

    words: list[int]
    alignment: Array  # A transition-id for each frame.
    cost: float
    is_complete: bool  # Whether it ends in a final state, whose cost is then part of `cost`.
    word_frames: list[int]  # Where each word's label is, which is only near the word.
    lattice: Lattice | None = None


def _no_path() -> Hypothesis:
    return Hypothesis([], np.zeros(0, np.int32), cost=0.0, is_complete=False, word_frames=[])


class Search:
    """One utterance's search, which `Decoder.start` gives. One thread at a time may use it.

    Its results do not depend on how the frames are divided among the calls of `advance`. Scores
    that are refused leave it as it was, but after a fault in the graph it cannot go on.
    """

    def __init__(
        self, table: ArcTable, pruning: Pruning, num_pdfs: int, lattice_beam: float | None
    ) -> None:
        self._num_pdfs = num_pdfs
        self._acoustic_scale = pruning.acoustic_scale
        self._lattice_beam = lattice_beam
        self._score_blocks: list[Array] = []
        self._is_inside_frame = False
        self._trellis = Trellis(table, pruning, keeps_history=lattice_beam is not None)

    def advance(self, scores: Array) -> None:
        """Take the next frames' log likelihoods, (frames, pdfs). There may be no frames.

        A search that makes a lattice keeps a copy of them, so its memory grows with time.
        """
        if scores.shape[1] != self._num_pdfs:
            raise InputError(f"the model gives {scores.shape[1]} scores for {self._num_pdfs} pdfs")
        if np.isnan(scores.max(initial=0)):
            raise InputError("the model's output holds NaN")
        if self._lattice_beam is None:
            scores = np.ascontiguousarray(scores, np.float32)
        else:
            scores = np.array(scores, np.float32, order="C")
            self._score_blocks.append(scores)
        self._take(scores)

    def partial(self) -> Hypothesis:
        """Return the cheapest path so far, wherever it ends. Later frames may overturn it."""
        self._prepare_results()
        costs = self._trellis.costs
        return self._cheapest_path(costs, is_complete=False) if len(costs) else _no_path()

    def partial_confidences(self) -> list[float]:
        """Return for each word of the `partial` path how far the other live paths agree."""
        self._prepare_results()
        return list(self._trellis.agreement().tolist()) if len(self._trellis.costs) else []

    def cost_of_ending(self) -> float:
        """Return how much more the best path to a final state costs than the best of all."""
        self._prepare_results()
        costs = self._trellis.costs
        if not len(costs):
            return math.inf
        return float((costs + self._trellis.final_costs).min() - costs.min())

    def finish(self) -> Hypothesis:
        """Return the best path if the utterance ends here, with the lattice if one is wanted.

        It ends in a final state if any path does. The search is left as it was, and can go on.
        """
        self._prepare_results()
        costs = self._trellis.costs
        if not len(costs):
            return _no_path()
        final_costs = self._trellis.final_costs
        totals = costs + final_costs
        if totals.min() < np.inf:
            best = self._cheapest_path(totals, is_complete=True)
        else:
            best = self._cheapest_path(costs, is_complete=False)
            final_costs = np.zeros_like(final_costs)  # The lattice may then end anywhere too.
        if self._lattice_beam is None:
            return best
        lattice = build_lattice(
            table=self._trellis.table,
            history=self._trellis.history,
            final_costs=final_costs,
            scores=self._all_scores(),
            acoustic_scale=self._acoustic_scale,
            limit=best.cost + max(self._lattice_beam, _ROUNDING_ERROR * abs(best.cost)),
        )
        return best._replace(lattice=lattice)

    def _take(self, scores: Array) -> None:
        self._require_whole_frames()
        self._is_inside_frame = True  # It stays so if an exception cuts the work short.
        self._trellis.advance(scores)
        self._is_inside_frame = False

    def _require_whole_frames(self) -> None:
        if self._is_inside_frame:
            raise RuntimeError("a search cannot go on after it has failed; start another")

    def _prepare_results(self) -> None:
        self._require_whole_frames()
        if not self._trellis.num_frames:  # The start's epsilon arcs may still have to be followed.
            self._take(np.empty((0, self._num_pdfs), np.float32))

    def _cheapest_path(self, token_costs: Array, *, is_complete: bool) -> Hypothesis:
        token = int(token_costs.argmin())
        arcs = self._trellis.path_to(token)
        has_word = arcs["output"] != 0
        takes_frame = arcs["input"] != 0
        frames = takes_frame.cumsum() - takes_frame
        return Hypothesis(
            words=arcs["output"][has_word].tolist(),
            alignment=arcs["input"][takes_frame],
            cost=float(token_costs[token]),
            is_complete=is_complete,
            word_frames=frames[has_word].tolist(),
        )

    def _all_scores(self) -> Array:
        """Return the scores that were kept, as one matrix."""
        if not self._score_blocks:
            return np.empty((0, self._num_pdfs), np.float32)
        if len(self._score_blocks) > 1:
            self._score_blocks = [np.concatenate(self._score_blocks)]
        return self._score_blocks[0]


class Decoder:
    """A graph made ready for searching. Any number of searches and threads can share one.

    `transition_costs`, by transition-id, are for a graph that does not hold them already.
    """

    def __init__(
        self,
        graph: Fst | SearchGraph,
        transitions: TransitionModel,
        settings: SearchSettings,
        transition_costs: Array | None = None,
    ) -> None:
        if isinstance(graph, Fst):
            graph = StaticGraph(graph)
        self._table = ArcTable.of(graph, transitions, settings.word_ins_penalty, transition_costs)
        self._settings = settings
        self._num_pdfs = transitions.num_pdfs

    def start(self, beam: float | None = None, *, lattice: bool = False) -> Search:
        """Return a search that has taken no frames. `beam` overrides that of the settings."""
        settings = self._settings
        pruning = Pruning(
            acoustic_scale=float(settings.acoustic_scale or USUAL_ACOUSTIC_SCALE),
            beam=float(beam or settings.beam),
            min_active=min(settings.min_active, settings.max_active),
            max_active=settings.max_active,
        )
        lattice_beam = settings.lattice_beam if lattice else None
        table = self._table
        if table.has_outgrown(KEPT_STATES):  # The old one goes when its last search does.
            table = self._table = table.renewed(np.array([table.start]), np.empty(0, int))
        return Search(table, pruning, self._num_pdfs, lattice_beam)

    def decode(
        self, scores: Array | LongMatrix, beam: float | None = None, *, lattice: bool = False
    ) -> Hypothesis:
        """Return the best path for a whole utterance's log likelihoods, (frames, pdfs)."""
        search = self.start(beam, lattice=lattice)
        for block in blocks_of(scores):
            search.advance(block)
        return search.finish()

    def align(self, log_likelihoods: Array, beams: Sequence[float]) -> Hypothesis:
        """Return a path that ends in a final state, from the first beam that finds one."""
        for beam in beams:
            hypothesis = self.decode(log_likelihoods, beam)
            if hypothesis.is_complete:
                return hypothesis
        if beams[-1] < math.inf:
            raise InputError(f"no path reaches its transcript's end with a beam of {beams[-1]:g}")
        raise InputError(f"its {len(log_likelihoods)} frames are too few for its transcript")
