"""Forced alignment of one utterance."""

from collections.abc import Callable, Sequence

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Corpus
from nnetbuild.errors import InputError
from nnetbuild.features.pipeline import NetworkInputs
from nnetbuild.graph.any_sound import AnySound
from nnetbuild.graph.lang import Lang
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import Fst
from nnetbuild.recognize.acoustic_model import AcousticModel
from nnetbuild.recognize.fit import LOWEST_GOOD_WINDOW, WINDOW_SECONDS, Fit, Scale, pdfs_of_phones
from nnetbuild.search.decoder import Decoder, Hypothesis
from nnetbuild.search.settings import AlignSettings, SearchSettings

_UNLIMITED = 2**31 - 1
_USUAL = AlignSettings()
_FIT_OF_ANY_SOUND = 0.5  # Between that of right words and that of wrong ones.
_COST_OF_ANY_SOUND = 10.0  # Without it, words would be picked out of speech that has their like.


def forced_search_settings(transitions: TransitionModel) -> SearchSettings:
    """Return the settings, all but the beam, for searching a graph that is made of a transcript."""
    scale = 1.0 if transitions.topology.has_self_loop_classes else None
    return SearchSettings(acoustic_scale=scale, min_active=20, max_active=_UNLIMITED)


class Aligner:
    """Finds the best path through a transcript's graph, with a model's transition costs."""

    def __init__(self, transitions: TransitionModel, settings: AlignSettings = _USUAL) -> None:
        self._beams = (settings.beam, *settings.retry_beams)
        self._transitions = transitions
        self._costs = transitions.costs()
        self._settings = forced_search_settings(transitions)

    def align(self, graph: Fst, score: Callable[[Array], Array]) -> Hypothesis:
        """Return the path, or raise an InputError that says why there is none.

        `score` is told which pdfs the graph has, and returns log likelihoods, (frames, all pdfs).
        """
        return self._decoder(graph).align(score(self._pdfs_in(graph)), self._beams)

    def _pdfs_in(self, graph: Fst) -> Array:
        return np.unique(self._transitions.pdf_of[graph.arcs["input"]])

    def _decoder(self, graph: Fst) -> Decoder:
        return Decoder(graph, self._transitions, self._settings, self._costs)


class TolerantAligner(Aligner):
    """Also judges each alignment, and keeps words out of speech that the transcript lacks."""

    def __init__(
        self, model: AcousticModel, lang: Lang, settings: AlignSettings, frame_seconds: float
    ) -> None:
        super().__init__(model.transitions, settings)
        self._model = model
        self._pause_pdfs = pdfs_of_phones(model.transitions, lang.silence)
        self._any_sound = AnySound(model.transitions, lang.silence[0]) if lang.silence else None
        self._noise_phones = lang.noise_phones()
        self._window = round(WINDOW_SECONDS / frame_seconds)

    def align_and_judge(self, graph: Fst, inputs: NetworkInputs) -> tuple[Hypothesis, Fit]:
        """Return the path and its fit, or raise an InputError that says why there is none."""
        rivals = np.union1d(self._model.rival_pdfs, self._pause_pdfs)
        scores = self._model.log_likelihoods(inputs, np.union1d(self._pdfs_in(graph), rivals))
        scale = Scale.of(scores, rivals)
        path = self._decoder(graph).align(scores, self._beams)
        fit = self._fit_of(path, scores, scale)
        if fit.worst >= LOWEST_GOOD_WINDOW or not self._any_sound:
            return path, fit
        path = self._with_any_sound(self._any_sound, graph, scores, scale)
        return path, self._fit_of(path, scores, scale)

    def _with_any_sound(
        self, any_sound: AnySound, graph: Fst, scores: Array, scale: Scale
    ) -> Hypothesis:
        """Return the best path if pauses may hold speech."""
        graph = any_sound.within_pauses(graph, _COST_OF_ANY_SOUND)
        decoder = Decoder(graph, any_sound.transitions, self._settings, any_sound.costs)
        scores = np.column_stack([scores, scale.level(_FIT_OF_ANY_SOUND)])
        path = decoder.align(scores, self._beams[1:])
        return path._replace(alignment=any_sound.as_pauses(path.alignment))

    def _fit_of(self, path: Hypothesis, scores: Array, scale: Scale) -> Fit:
        """Judge all frames but those of unknown words, and of pauses that sound like pauses."""
        pdfs = self._transitions.pdf_of[path.alignment]
        is_quiet = np.isin(pdfs, self._pause_pdfs) & np.isin(scale.best_pdf, self._pause_pdfs)
        is_noise = np.isin(self._transitions.phone_of[path.alignment], self._noise_phones)
        frames = np.flatnonzero(~is_quiet & ~is_noise)
        return scale.fit_of(scores[np.arange(len(pdfs)), pdfs], frames, self._window)


def require_most_aligned(failures: Sequence[str], total: int, corpus: Corpus) -> None:
    """Raise an InputError if more than half of `total` utterances failed."""
    if 2 * len(failures) > total:
        raise InputError(
            f"{len(failures)} of {total} utterances cannot be aligned; the first is {failures[0]}",
            corpus.path,
        )
