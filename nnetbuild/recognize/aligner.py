"""Forced alignment of one utterance."""

from collections.abc import Callable, Sequence

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Corpus
from nnetbuild.errors import InputError
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import Fst
from nnetbuild.search.decoder import Decoder, Hypothesis
from nnetbuild.search.settings import SearchSettings

_UNLIMITED = 2**31 - 1


class Aligner:
    """Finds the best path through a transcript's graph, with a model's transition costs."""

    def __init__(self, transitions: TransitionModel) -> None:
        self._transitions = transitions
        self._costs = transitions.costs()
        is_chain = transitions.topology.has_self_loop_classes
        self._settings = SearchSettings(
            acoustic_scale=1.0 if is_chain else None, min_active=20, max_active=_UNLIMITED
        )

    def align(self, graph: Fst, score: Callable[[Array], Array]) -> Hypothesis:
        """Return the path, or raise an InputError that says why there is none.

        `score` is told which pdfs the graph has, and returns log likelihoods, (frames, all pdfs).
        """
        pdfs = np.unique(self._transitions.pdf_of[graph.arcs["input"]])
        decoder = Decoder(graph, self._transitions, self._settings, self._costs)
        return decoder.align(score(pdfs))


def require_most_aligned(failures: Sequence[str], total: int, corpus: Corpus) -> None:
    """Raise an InputError if more than half of `total` utterances failed."""
    if 2 * len(failures) > total:
        raise InputError(
            f"{len(failures)} of {total} utterances cannot be aligned; the first is {failures[0]}",
            corpus.path,
        )
