"""Recognising a recording that is there in full, which needs no endpoints and suits any model."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from nnetbuild.arrays import Array
from nnetbuild.features.digital_silence import Gap
from nnetbuild.features.pieces import joined
from nnetbuild.features.pipeline import FeaturePipeline
from nnetbuild.io.timed_text import Word
from nnetbuild.recognize.recognizer import Recognizer
from nnetbuild.recognize.second_pass import SecondPass
from nnetbuild.recognize.timeline import Timeline

_LONGEST_SENTENCE_SECONDS = 30.0  # A lattice's memory grows with it.
_SENTENCE_PAUSE_SECONDS = 1.0


class _Pause(NamedTuple):
    """The time between two words. Pauses compare by their length."""

    seconds: float
    middle: int  # An output frame.


class RecordingRecognizer:
    """Runs the network on a whole recording, and then searches one sentence after another."""

    def __init__(
        self, recognizer: Recognizer, pipeline: FeaturePipeline, second_pass: SecondPass
    ) -> None:
        assert pipeline.options, "a recording's features are made here"
        self._recognizer = recognizer
        self._pipeline = pipeline
        self._second_pass = second_pass
        self._frame_seconds = pipeline.options.frame_shift / 1000 * recognizer.model.subsampling

    def __call__(self, parts: Sequence[Array | Gap], sample_rate: int) -> list[Word]:
        """Return the words in a recording, given as its samples and the gaps between them."""
        samples = joined(part for part in parts if not isinstance(part, Gap))
        inputs = self._pipeline.inputs_of_recording(samples, sample_rate)
        if not len(inputs.frames):
            return []
        output = self._recognizer.model.evaluator(inputs.frames, inputs.vectors)
        timeline = _timeline_of(parts, sample_rate)
        words = []
        for start, end in pairwise(self._sentence_bounds(output, timeline)):
            best = self._second_pass(self._recognizer.search(output[start:end], lattice=True))
            timed = self._recognizer.timed_words(best, self._frame_seconds)
            words += timeline.place(timed, start * self._frame_seconds)
        return words

    def _sentence_bounds(self, output: Array, timeline: Timeline) -> list[int]:
        """Return the frames at which to cut. A first search finds a long recording's pauses."""
        seconds = self._frame_seconds
        longest = _LONGEST_SENTENCE_SECONDS / seconds
        if len(output) <= longest:
            return [0, len(output)]
        words = self._recognizer.timed_words(self._recognizer.search(output), frame_seconds=1)
        pauses = [
            _Pause(
                timeline.start_at(after.start * seconds) - timeline.end_at(before.end * seconds),
                int(before.end + after.start) // 2,
            )
            for before, after in pairwise(words)
        ]
        ends = [pause.middle for pause in pauses if pause.seconds >= _SENTENCE_PAUSE_SECONDS]
        bounds = [0]
        for end in [*ends, len(output)]:
            while end - bounds[-1] > longest:
                bounds.append(_forced_cut(pauses, bounds[-1], longest))
            bounds.append(end)
        return bounds


def _timeline_of(parts: Sequence[Array | Gap], sample_rate: int) -> Timeline:
    timeline = Timeline()
    num_kept = num_skipped = 0
    for part in parts:
        if isinstance(part, Gap):
            num_skipped += part.num_samples
            timeline.resume(num_kept / sample_rate, (num_kept + num_skipped) / sample_rate)
        else:
            num_kept += len(part)
    return timeline


def _forced_cut(pauses: Sequence[_Pause], start: int, longest: float) -> int:
    """Return where to end a sentence that would be too long: at its longest pause, if any."""
    allowed = [pause for pause in pauses if start + longest / 3 < pause.middle <= start + longest]
    return max(allowed).middle if allowed else start + int(longest)
