"""Taking the stretches in which nothing was recorded out of a stream of samples.

No network has heard the like of a muted microphone or of padding, and a little of it is enough to
spoil a mean or an i-vector.
"""

import math
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.features.pieces import NOTHING

_LEAST_CHANGE = 0.5  # From one sample to the next, on the 16-bit scale.
_SHORTEST_GAP_SECONDS = 0.25


class Gap(NamedTuple):
    """Samples that were left out. One long stretch may be reported as several gaps."""

    num_samples: int


class SilenceGate:
    """Passes samples on, but for long runs of equal ones. How they are cut up changes nothing."""

    def __init__(self, sample_rate: float) -> None:
        self._shortest_gap = math.ceil(_SHORTEST_GAP_SECONDS * sample_rate)
        self._previous = np.zeros(1, np.float32)
        self._held = NOTHING  # The latest run, until it is known whether it is long.
        self._is_in_gap = False

    def accept(self, samples: Array) -> list[Array | Gap]:
        """Take the next samples, and return the samples and gaps that are now certain, in order."""
        if not len(samples):
            return []
        changes = samples - np.concatenate([self._previous, samples[:-1]])
        is_still = np.abs(changes) < _LEAST_CHANGE
        self._previous = samples[-1:].copy()
        is_undecided = self._is_in_gap or len(self._held) or is_still[-1]
        if not is_undecided and np.count_nonzero(is_still) < self._shortest_gap:
            return [samples]
        if len(self._held):
            is_still = np.concatenate([np.ones(len(self._held), bool), is_still])
            samples = np.concatenate([self._held, samples])
        starts, ends = runs_of(is_still)
        is_gap = (ends - starts >= self._shortest_gap) | ((starts == 0) & self._is_in_gap)
        ends_still = bool(is_still[-1])
        self._is_in_gap = ends_still and bool(is_gap[-1])
        certain = starts[-1] if ends_still and not self._is_in_gap else len(samples)
        self._held = samples[certain:].copy()
        return apart_from_gaps(samples[:certain], starts[is_gap], ends[is_gap])

    def finish(self) -> list[Array | Gap]:
        """Return the samples that were held back, as no more will come."""
        return [self._held] if len(self._held) else []


def runs_of(flags: Array) -> tuple[Array, Array]:
    """Return where each run of true values starts, and where it has ended."""
    padded = np.concatenate([[False], flags, [False]])
    edges = np.flatnonzero(padded[1:] != padded[:-1])
    return edges[::2], edges[1::2]


def apart_from_gaps(samples: Array, starts: Array, ends: Array) -> list[Array | Gap]:
    """Return the samples in order, with a gap in place of each of these ranges."""
    parts: list[Array | Gap] = []
    done = 0
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        if start > done:
            parts.append(samples[done:start])
        parts.append(Gap(end - start))
        done = end
    return [*parts, samples[done:]] if done < len(samples) else parts
