"""Audio to words, with their times and confidences."""

import os
from itertools import pairwise
from pathlib import Path

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.audio import FULL_SCALE, AudioReader
from nnetbuild.data.corpus import Audio
from nnetbuild.errors import InputError, located
from nnetbuild.features.cmvn import cmvn_statistics, normalize
from nnetbuild.features.extraction import Extractor
from nnetbuild.features.ivector.tables import IvectorOptions, Ivectors
from nnetbuild.features.options import FeatureOptions
from nnetbuild.io.timed_text import Word
from nnetbuild.parallel.devices import choose_device
from nnetbuild.recognize.recognizer import Recognizer

_LONGEST_SENTENCE = 30.0  # Seconds. A lattice's memory grows with it.
_SENTENCE_PAUSE = 1.0


class Transcriber:
    """A finished recipe's recogniser. `folder` is its work directory, or the `model` in that.

    `search` takes the keys of a recipe's `decode` section, such as `beam=10`.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *, device: str = "auto", **search: float
    ) -> None:
        folder = Path(folder)
        folder = folder / "model" if (folder / "model/final.mdl").exists() else folder
        if not (folder / "final.mdl").exists() or not (folder / "graph").is_dir():
            raise InputError(
                "expected a finished recipe's directory, or one with final.mdl and graph/", folder
            )
        self._recognizer = Recognizer(
            folder / "final.mdl",
            folder / "graph",
            choose_device(device),
            search,
            Ivectors(IvectorOptions()),
        )
        options = FeatureOptions.of_model(folder, self._recognizer.evaluate.input_dim)
        self._extractor = Extractor(options)
        self._frame_seconds = options.frame_shift / 1000 * self._recognizer.subsampling

    def __call__(self, audio: str | os.PathLike[str] | Array, sample_rate: int = 0) -> list[Word]:
        """Of a file, or of mono samples: floats from -1 to 1, or 16-bit integers."""
        if isinstance(audio, str | os.PathLike):
            if sample_rate:
                raise InputError("a file has its own sample rate", audio)
            samples, rate = AudioReader().read(Audio(Path(audio)))
            with located(audio):
                return self._words(samples, rate)
        values = np.asarray(audio)
        is_float = values.dtype.kind == "f" and np.isfinite(values).all()
        if values.ndim != 1 or sample_rate < 1 or not (is_float or values.dtype == np.int16):
            raise InputError("give one channel of finite floats or int16, and its sample_rate")
        return self._words(values.astype(np.float32) * (FULL_SCALE if is_float else 1), sample_rate)

    def _words(self, samples: Array, rate: int) -> list[Word]:
        recognizer, features = self._recognizer, self._extractor(samples, rate, "")
        if not len(features):
            return []
        if recognizer.cmvn.norm_means:
            normalize(features, cmvn_statistics(features), recognizer.cmvn)
        output, words = recognizer.evaluate(features), []
        for first, end in self._sentences(output):
            offset = first * self._frame_seconds
            found = recognizer.timed(
                recognizer.search(output[first:end], lattice=True), self._frame_seconds
            )
            words += [
                Word(text, round(offset + start, 3), round(offset + stop, 3), confidence)
                for text, start, stop, confidence in found
            ]
        return words

    def _sentences(self, output: Array) -> list[tuple[int, int]]:
        """A long recording is cut at the pauses that a first search finds."""
        longest = _LONGEST_SENTENCE / self._frame_seconds
        if len(output) <= longest:
            return [(0, len(output))]
        words = self._recognizer.timed(self._recognizer.search(output), 1)
        gaps = [(b.start - a.end, int(a.end + b.start) // 2) for a, b in pairwise(words)]
        cuts = [0]
        for end in [
            *(at for gap, at in gaps if gap * self._frame_seconds >= _SENTENCE_PAUSE),
            len(output),
        ]:
            while end - (start := cuts[-1]) > longest:
                inside = [gap for gap in gaps if start + longest / 3 < gap[1] <= start + longest]
                cuts.append(max(inside)[1] if inside else start + int(longest))
            cuts.append(end)
        return list(pairwise(cuts))
