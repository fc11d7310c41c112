"""The best path through a graph, for decoding and for forced alignment."""

import math
from typing import NamedTuple

import numpy as np

from nnetbuild.errors import InputError
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import Fst
from nnetbuild.io.reader import Array
from nnetbuild.search import kernel
from nnetbuild.search.settings import USUAL_ACOUSTIC_SCALE, SearchSettings

_ALIGNMENT_BEAMS = (20.0, 200.0, math.inf)


class Hypothesis(NamedTuple):
    words: list[int]
    alignment: Array  # A transition-id for each frame.
    cost: float
    is_complete: bool  # Whether it ends in a final state.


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
        self._labels, self._targets = graph.arcs["input"].copy(), graph.arcs["target"].copy()
        if self._labels.max(initial=0) > transitions.num_ids:
            raise InputError(
                f"the graph has transition-id {self._labels.max()}, but the model has only "
                f"{transitions.num_ids}; the graph was made for another model"
            )
        costs = graph.arcs["cost"] + settings.word_ins_penalty * (graph.arcs["output"] != 0)
        if transition_costs is not None:
            costs += np.where(self._labels, transition_costs[self._labels], 0)
        self._costs = costs.astype(np.float32)
        self._pdf_of, self._num_pdfs = transitions.pdf_of, transitions.num_pdfs

    def decode(self, log_likelihoods: Array, beam: float | None = None) -> Hypothesis:
        graph, settings = self._graph, self._settings
        if log_likelihoods.shape[1] != self._num_pdfs:
            raise InputError(
                f"the model gives {log_likelihoods.shape[1]} scores for {self._num_pdfs} pdfs"
            )
        if np.isnan(log_likelihoods).any():
            raise InputError("the model's output holds NaN")
        status, cost, reversed_arcs = kernel.best_path(
            *(graph.start, graph.first_arc, self._labels, self._costs, self._targets),
            *(graph.final_costs, self._pdf_of, np.ascontiguousarray(log_likelihoods, np.float32)),
            *(float(settings.acoustic_scale or USUAL_ACOUSTIC_SCALE), float(beam or settings.beam)),
            *(min(settings.min_active, settings.max_active), settings.max_active),
        )
        if status == kernel.NEGATIVE_CYCLE:
            raise InputError("the graph has a cycle of epsilon arcs whose cost is negative")
        arcs = graph.arcs[reversed_arcs[::-1]]
        words, labels = arcs["output"], arcs["input"]
        return Hypothesis(
            words[words != 0].tolist(), labels[labels != 0], cost, status == kernel.REACHED_END
        )

    def align(self, log_likelihoods: Array) -> Hypothesis:
        """A path that ends in a final state, with the beam widened until there is one."""
        for beam in _ALIGNMENT_BEAMS:
            if (hypothesis := self.decode(log_likelihoods, beam)).is_complete:
                return hypothesis
        raise InputError(f"its {len(log_likelihoods)} frames are too few for its transcript")
