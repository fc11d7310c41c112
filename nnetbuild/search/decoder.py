"""The best path through a graph, for decoding and for forced alignment."""

import math
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import Fst
from nnetbuild.io.long_matrix import LongMatrix, blocks_of, whole
from nnetbuild.search import kernel
from nnetbuild.search.lattice import LINK, Lattice
from nnetbuild.search.lattice_kernel import links_within
from nnetbuild.search.settings import USUAL_ACOUSTIC_SCALE, SearchSettings

_ALIGNMENT_BEAMS = (20.0, 200.0, math.inf)


class Hypothesis(NamedTuple):
    words: list[int]
    alignment: Array  # A transition-id for each frame.
    cost: float
    is_complete: bool  # Whether it ends in a final state.
    word_frames: list[int]  # Where each word's label is, which is only near the word.
    lattice: Lattice | None = None


class Decoder:
    def __init__(
        self,
        graph: Fst,
        transitions: TransitionModel,
        settings: SearchSettings,
        transition_costs: Array | None = None,
    ) -> None:
        """`transition_costs`, by id, are for a graph that does not hold them already."""
        self._graph, self._settings = graph, settings
        labels, sources = graph.arcs["input"], graph.sources
        if labels.max(initial=0) > transitions.num_ids:
            raise InputError(
                f"the graph has transition-id {labels.max()}, but the model has only "
                f"{transitions.num_ids}; the graph was made for another model"
            )
        self._arcs = arcs = graph.arcs[np.argsort(2 * sources + (labels != 0), kind="stable")]
        arcs["cost"] += settings.word_ins_penalty * (arcs["output"] != 0)
        if transition_costs is not None:
            arcs["cost"] += np.where(arcs["input"], transition_costs[arcs["input"]], 0)
        epsilons = np.bincount(sources[labels == 0], minlength=graph.num_states)
        # Unsigned, so that the compiled code need not allow for counting from the end.
        self._arrays = (
            graph.first_arc.astype(np.uint32),
            (graph.first_arc[:-1] + epsilons).astype(np.uint32),
            transitions.pdf_of[arcs["input"]].astype(np.uint32),
            arcs["cost"].copy(),
            arcs["target"].astype(np.uint32),
        )
        self._least_cost = float(arcs["cost"][arcs["input"] != 0].min(initial=0))
        self._num_pdfs = transitions.num_pdfs
        self._scale = float(settings.acoustic_scale or USUAL_ACOUSTIC_SCALE)

    def decode(
        self, scores: Array | LongMatrix, beam: float | None = None, *, lattice: bool = False
    ) -> Hypothesis:
        """`scores` are log likelihoods. For a lattice, all of them are held at once."""
        graph, settings = self._graph, self._settings
        if scores.shape[1] != self._num_pdfs:
            raise InputError(f"the model gives {scores.shape[1]} scores for {self._num_pdfs} pdfs")
        front = kernel.first_front(graph.start, graph.num_states)
        for block in [whole(scores)] if lattice else blocks_of(scores):
            if np.isnan(block.max(initial=0)):
                raise InputError("the model's output holds NaN")
            rows = np.ascontiguousarray(block, np.float32)
            status, front, history = kernel.advance(
                *(front, self._arrays, rows, self._scale, float(beam or settings.beam)),
                *(min(settings.min_active, settings.max_active), settings.max_active, lattice),
            )
            if status == kernel.NEGATIVE_CYCLE:
                raise InputError("the graph has a cycle of epsilon arcs whose cost is negative")
            if status == kernel.NO_PATH:
                return Hypothesis([], np.zeros(0, np.int32), 0.0, False, [])
        best = self._best(front)
        return best._replace(lattice=self._lattice(history, rows, best)) if lattice else best

    def _best(self, front: kernel.Front) -> Hypothesis:
        states, costs, trace, base, _ = front
        totals = costs + self._graph.final_costs[states]
        is_complete = bool(totals.min() < np.inf)
        totals = totals if is_complete else costs
        arcs = self._arcs.take(kernel.traced_back(trace, base + int(totals.argmin())))
        has_word, takes_frame = arcs["output"] != 0, arcs["input"] != 0
        frames = (np.cumsum(takes_frame) - takes_frame)[has_word].tolist()
        words, labels = arcs["output"][has_word].tolist(), arcs["input"][takes_frame]
        return Hypothesis(words, labels, float(totals.min()), is_complete, frames)

    def _lattice(self, history: kernel.History, scores: Array, best: Hypothesis) -> Lattice:
        states, costs, bounds, _ = history
        limit = best.cost + self._settings.lattice_beam
        last = slice(bounds[-2], None)
        ends = np.where(best.is_complete, self._graph.final_costs[states[last]], 0).astype(float)
        ends[costs[last] + ends > limit] = np.inf
        links = links_within(
            self._arrays, history, ends, scores, self._scale, limit, self._least_cost
        )
        is_used = np.zeros(len(states), bool)
        is_used[0] = is_used[links[:, :2]] = True
        tokens, own = np.flatnonzero(is_used), self._arcs.take(links[:, 2])
        numbers, arcs = np.empty(len(states), np.int32), np.zeros(len(links), LINK)
        numbers[tokens] = np.arange(len(tokens))
        arcs["source"], arcs["target"] = numbers[links[:, :2].T]
        arcs["input"], arcs["output"], arcs["graph"] = own["input"], own["output"], own["cost"]
        arcs["frame"] = np.searchsorted(bounds, links[:, 0], "right") - 1
        emits = own["input"] != 0
        arcs["acoustic"][emits] = -scores[arcs["frame"][emits], self._arrays[2][links[emits, 2]]]
        finals, is_last = np.full(len(tokens), np.inf), tokens >= last.start
        finals[is_last] = ends[tokens[is_last] - last.start]
        return Lattice.sorted(arcs, finals)

    def align(self, log_likelihoods: Array) -> Hypothesis:
        """A path that ends in a final state, with the beam widened until there is one."""
        for beam in _ALIGNMENT_BEAMS:
            if (hypothesis := self.decode(log_likelihoods, beam)).is_complete:
                return hypothesis
        raise InputError(f"its {len(log_likelihoods)} frames are too few for its transcript")
