"""From a recording to words, with their times and confidences."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.audio import FULL_SCALE, AudioReader
from nnetbuild.data.corpus import Audio
from nnetbuild.errors import InputError, located
from nnetbuild.features.ivector.tables import Ivectors
from nnetbuild.io.timed_text import Word
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.model_dir.layouts import finished_model_folder
from nnetbuild.parallel.devices import choose_device
from nnetbuild.recognize.recognizer import Recognizer

_LONGEST_SENTENCE_SECONDS = 30.0  # A lattice's memory grows with it.
_SENTENCE_PAUSE_SECONDS = 1.0


class _Pause(NamedTuple):
    """The time between two words, in output frames. Pauses compare by their length."""

    length: float
    middle: int


class Transcriber:
    """A finished recipe's recogniser.

    `folder` is its work directory, the `model` in that, or one of its checkpoints. `search` takes
    the keys of a recipe's `decode` section, such as `beam=10`.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *, device: str = "auto", **search: float
    ) -> None:
        directory = ModelDirectory.find(finished_model_folder(Path(folder)))
        if not directory.model_file.exists() or not directory.files.graph.is_dir():
            raise InputError(
                "expected a finished recipe's directory, or one with final.mdl and graph/", folder
            )
        graph = GraphDirectory(directory.files.graph)
        self._recognizer = Recognizer(directory, graph, choose_device(device), search, Ivectors())
        model = self._recognizer.model
        options = directory.read_feature_options(model.input_dim)
        self._pipeline = replace(model.pipeline, options=options)
        self._frame_seconds = options.frame_shift / 1000 * model.subsampling

    def __call__(self, audio: str | os.PathLike[str] | Array, sample_rate: int = 0) -> list[Word]:
        """Return the words in an audio file, or in mono samples at `sample_rate` Hz.

        Samples are floats from -1 to 1, or 16-bit integers.
        """
        if isinstance(audio, str | os.PathLike):
            if sample_rate:
                raise InputError("a file has its own sample rate", audio)
            samples, rate = AudioReader().read(Audio(Path(audio)))
            with located(audio):
                return self._transcribe(samples, rate)
        values = np.asarray(audio)
        is_float = values.dtype.kind == "f" and np.isfinite(values).all()
        if values.ndim != 1 or sample_rate < 1 or not (is_float or values.dtype == np.int16):
            raise InputError("give one channel of finite floats or int16, and its sample_rate")
        scale = FULL_SCALE if is_float else 1
        return self._transcribe(values.astype(np.float32) * scale, sample_rate)

    def _transcribe(self, samples: Array, rate: int) -> list[Word]:
        inputs = self._pipeline.inputs_of_recording(samples, rate)
        if not len(inputs.frames):
            return []
        output = self._recognizer.model.evaluator(inputs.frames, inputs.vectors)
        words = []
        for start, end in pairwise(self._sentence_bounds(output)):
            best = self._recognizer.search(output[start:end], lattice=True)
            timed = self._recognizer.timed_words(best, self._frame_seconds)
            words += [_delayed(word, start * self._frame_seconds) for word in timed]
        return words

    def _sentence_bounds(self, output: Array) -> list[int]:
        """Return the frames at which to cut. A first search finds a long recording's pauses."""
        longest = _LONGEST_SENTENCE_SECONDS / self._frame_seconds
        if len(output) <= longest:
            return [0, len(output)]
        words = self._recognizer.timed_words(self._recognizer.search(output), frame_seconds=1)
        pauses = [
            _Pause(after.start - before.end, int(before.end + after.start) // 2)
            for before, after in pairwise(words)
        ]
        ends = [
            pause.middle
            for pause in pauses
            if pause.length * self._frame_seconds >= _SENTENCE_PAUSE_SECONDS
        ]
        bounds = [0]
        for end in [*ends, len(output)]:
            while end - bounds[-1] > longest:
                bounds.append(_forced_cut(pauses, bounds[-1], longest))
            bounds.append(end)
        return bounds


def _forced_cut(pauses: Sequence[_Pause], start: int, longest: float) -> int:
    """Return where to end a sentence that would be too long: at its longest pause, if any."""
    allowed = [pause for pause in pauses if start + longest / 3 < pause.middle <= start + longest]
    return max(allowed).middle if allowed else start + int(longest)


def _delayed(word: Word, seconds: float) -> Word:
    return word._replace(start=round(seconds + word.start, 3), end=round(seconds + word.end, 3))
