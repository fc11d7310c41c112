"""Cutting long utterances at their pauses, which the original model finds in their transcripts."""

import logging
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from nnetbuild.arrays import Array
from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.errors import InputError, located
from nnetbuild.graph.hclg import TranscriptGraphs
from nnetbuild.graph.lang import Lang
from nnetbuild.hmm.context import Hmms, Segments
from nnetbuild.progress import tracked
from nnetbuild.recognize.acoustic_model import NetworkModel
from nnetbuild.recognize.aligner import Aligner

log = logging.getLogger(__name__)

_WANTED_SECONDS = 20.0  # A longer utterance is cut.
_LONGEST_SECONDS = 60.0  # One that still is longer would take too much memory to train on.
_SHORTEST_SECONDS = 2.0  # Of a piece.


class Speech(NamedTuple):
    """Utterances that are short enough to train on, and why each of the others is left out."""

    utterances: list[Utterance]
    seconds: dict[str, float]  # The length of each, by its id.
    skipped: list[str]


class _Pause(NamedTuple):
    """A place to cut, in seconds. Pauses compare by their length."""

    length: float
    middle: float
    words_before: int


class Cutter:
    """Reads all the audio of a corpus, which checks it, and cuts what is too long."""

    def __init__(self, model: NetworkModel, hmms: Hmms, lang: Lang) -> None:
        self._model = model
        self._options = model.directory.read_feature_options(model.input_dim)
        self._pipeline = replace(model.pipeline, options=self._options)
        self._frame_seconds = self._options.frame_shift / 1000 * model.subsampling
        self._graphs = TranscriptGraphs(lang, hmms)
        self._aligner = Aligner(model.transitions)
        self._silence = lang.silence
        self._reader = AudioReader()

    def __call__(self, corpus: Corpus) -> Speech:
        """Return the corpus's transcribed utterances, with each long one in pieces."""
        speech = Speech([], {}, [])
        for utterance in tracked(corpus.utterances, "reading", len(corpus.utterances)):
            samples, rate = self._read(utterance)
            try:
                pieces = list(self._pieces(utterance, samples, rate))
            except InputError as error:
                speech.skipped.append(f"{utterance.subject}: {error}")
                continue
            for piece, seconds in pieces:
                if seconds > _LONGEST_SECONDS:
                    speech.skipped.append(f"{piece.subject}: it has no pause for {seconds:.0f} s")
                else:
                    speech.utterances.append(piece)
                    speech.seconds[piece.id] = seconds
        _report_skipped(speech, corpus)
        speech.utterances.sort(key=lambda utterance: utterance.id)
        return speech

    def _read(self, utterance: Utterance) -> tuple[Array, int]:
        assert utterance.audio
        with located(utterance.place, utterance.subject):
            samples, rate = self._reader.read(utterance.audio, self._options.channel)
            self._pipeline.for_samples(rate)  # It refuses a rate that the model does not allow.
        if rate < self._options.sample_frequency:
            log.warning(
                "there is audio at %d Hz, and the model is for %g Hz; once adapted to it, "
                "the model will be worse on audio with the full band",
                rate,
                self._options.sample_frequency,
            )
        return samples, rate

    def _pieces(
        self, utterance: Utterance, samples: Array, rate: int
    ) -> Iterator[tuple[Utterance, float]]:
        """Yield the pieces of an utterance, each with its length in seconds."""
        words = utterance.transcript
        seconds = len(samples) / rate
        if seconds <= _WANTED_SECONDS:
            yield utterance, seconds
            return
        audio = utterance.audio
        assert audio
        first, last = _Pause(0, 0, 0), _Pause(0, seconds, len(words))
        cuts = [first, *_chosen(self._pauses(words, samples, rate), 0, seconds), last]
        for number, (start, end) in enumerate(pairwise(cuts), 1):
            piece = replace(
                utterance,
                id=f"{utterance.id}-part{number:04}",
                words=words[start.words_before : end.words_before],
                audio=replace(
                    audio, start=audio.start + start.middle, end=audio.start + end.middle
                ),
            )
            yield piece, end.middle - start.middle

    def _pauses(self, words: Sequence[str], samples: Array, rate: int) -> list[_Pause]:
        graph = self._graphs(words)
        inputs = self._pipeline.inputs_of_recording(samples, rate)
        path = self._aligner.align(graph, partial(self._model.log_likelihoods, inputs))
        phones, bounds = Segments.of(path.alignment, self._model.transitions)
        # With right context, a word's label comes a phone early: at the start of its pause.
        return [
            _Pause(
                length=(end - start) * self._frame_seconds,
                middle=(start + end) / 2 * self._frame_seconds,
                words_before=bisect_left(path.word_frames, start),
            )
            for phone, (start, end) in zip(phones, pairwise(bounds.tolist()), strict=True)
            if phone in self._silence
        ]


def _report_skipped(speech: Speech, corpus: Corpus) -> None:
    if not speech.skipped:
        return
    count = len(speech.skipped)
    problem = f"{count} utterances cannot be used; the first is {speech.skipped[0]}"
    if count > len(speech.utterances):
        raise InputError(problem, corpus.path)
    log.warning("%s", problem)


def _chosen(pauses: Sequence[_Pause], start: float, end: float) -> Iterator[_Pause]:
    """Yield where to cut, in order: at the longest pause within reach, or else the next one."""
    while end - start > _WANTED_SECONDS:
        earliest, latest = start + _SHORTEST_SECONDS, end - _SHORTEST_SECONDS
        possible = [pause for pause in pauses if earliest <= pause.middle <= latest]
        if not possible:
            return
        near = [pause for pause in possible if pause.middle <= start + _WANTED_SECONDS]
        cut = max(near, default=possible[0])
        yield cut
        start = cut.middle
