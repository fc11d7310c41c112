"""How well an alignment fits its audio, on a scale that is the same for GMMs and networks.

In each frame, the best of the model's pdfs counts as 1, and the one that beats nine tenths of them
as 0. That is about what a wrong transcript reaches, as the search makes the best of it.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.hmm.transitions import TransitionModel

WINDOW_SECONDS = 1.0  # Of speech, over which the worst fit is taken.
LOWEST_GOOD_WINDOW = 0.4
LOWEST_GOOD_SCORE = 0.55

_CHANCE_QUANTILE = 0.9
_QUANTILE_SAMPLE = 256  # So many pdfs are enough to find it.
_SMALLEST_RANGE = 1e-3


class Fit(NamedTuple):
    """An alignment's score over all its speech, and over its worst window, which begins there."""

    score: float = 1.0
    worst: float = 1.0
    worst_frame: int = 0


class Scale(NamedTuple):
    """For each frame, the log likelihoods that count as 1 and as 0, and the best pdf."""

    best: Array
    chance: Array
    best_pdf: Array

    @classmethod
    def of(cls, scores: Array, rivals: Array) -> "Scale":
        """Find the scale in log likelihoods, (frames, all pdfs), from the columns `rivals`."""
        among_rivals = scores if len(rivals) == scores.shape[1] else scores[:, rivals]
        sample = among_rivals[:, :: max(1, len(rivals) // _QUANTILE_SAMPLE)]
        rank = int(_CHANCE_QUANTILE * (sample.shape[1] - 1))
        chance = np.partition(sample, rank, axis=1)[:, rank]
        return cls(among_rivals.max(1), chance, rivals[among_rivals.argmax(1)])

    def level(self, fit: float) -> Array:
        """Return the log likelihood that has this fit in each frame, (frames,)."""
        level: Array = self.chance + fit * (self.best - self.chance)
        return level

    def gains_and_ranges(self, path_scores: Array) -> tuple[Array, Array]:
        """Return how far above chance a path is in each frame, and how far it could be."""
        ranges = np.maximum(self.best, path_scores) - self.chance
        return path_scores - self.chance, np.maximum(ranges, _SMALLEST_RANGE)

    def fit_of(self, path_scores: Array, frames: Array, window: int) -> Fit:
        """Return the fit of a path's log likelihoods, (all frames,), in the listed `frames`."""
        if not len(frames):
            return Fit()
        gains, ranges = (values[frames] for values in self.gains_and_ranges(path_scores))
        box = np.ones(min(window, len(frames)))
        by_window = np.convolve(gains, box, "valid") / np.convolve(ranges, box, "valid")
        worst = by_window.argmin()
        return Fit(float(gains.sum() / ranges.sum()), float(by_window[worst]), int(frames[worst]))


def pdfs_of_phones(transitions: TransitionModel, phones: Collection[int]) -> Array:
    """Return the pdfs that these phones have in any context."""
    return np.unique(transitions.pdf_of[np.isin(transitions.phone_of, list(phones))])
