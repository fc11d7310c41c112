"""The best path through the candidate periods, by Viterbi's algorithm."""

import math
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.features.pitch.correlation import Correlations, Correlator
from nnetbuild.features.pitch.options import PitchOptions


class Track(NamedTuple):
    """The pitch from frame `first` on, as it now seems. Later samples may change it."""

    first: int
    log_pitch: Array
    correlation: Array  # At that pitch.


class Tracker:
    """Follows the pitch of one utterance, whose samples are at the `resample_frequency`."""

    def __init__(self, options: PitchOptions) -> None:
        self._options = options
        self._correlator = Correlator(options)
        periods = self._correlator.periods
        self._log_pitches = -np.log(periods)
        self._rewards = 1 - options.soft_min_f0 * periods
        self._step_cost = options.penalty_factor * math.log1p(options.delta_pitch) ** 2
        self._costs = np.zeros(len(periods))
        self._first = 0  # The frame that these two start with.
        self._sources = np.zeros((0, len(periods)), np.int32)
        self._correlations = np.zeros((0, len(periods)))
        # The first frames are judged again, once the recording's loudness is better known.
        self._opening: list[Correlations] | None = None if options.nccf_ballast_online else []

    def accept(self, samples: Array, *, is_last: bool) -> Track:
        """Take the next samples, and return the track of the frames that are not forgotten."""
        frames = self._correlator.accept(samples, is_last=is_last)
        self._correlations = np.concatenate([self._correlations, frames.plain])
        self._sources = np.concatenate([self._sources, self._advance(frames.damped)])
        if self._opening is not None:
            self._opening.append(frames)
            if is_last or self._first + len(self._sources) >= self._options.recompute_frame:
                self._start_again(self._opening)
                self._opening = None
        path = _trace_back(self._sources, int(self._costs.argmin()))
        path = path if is_last else path[: len(path) - self._undecided_frames()]
        correlations = self._correlations[np.arange(len(path)), path]
        return Track(self._first, self._log_pitches[path], correlations)

    def forget_before(self, frame: int) -> None:
        """Drop the frames that no later track need have."""
        count = max(0, frame - self._first)
        self._sources = self._sources[count:]
        self._correlations = self._correlations[count:]
        self._first += count

    def _advance(self, correlations: Array) -> Array:
        return _extend_paths(self._costs, 1 - correlations * self._rewards, self._step_cost)

    def _start_again(self, opening: list[Correlations]) -> None:
        self._costs[:] = 0
        rescaled = [frames.with_ballast(self._correlator.ballast) for frames in opening]
        self._sources = self._advance(np.concatenate(rescaled))[self._first :]

    def _undecided_frames(self) -> int:
        """Return how many of the last frames to hold back, because the paths disagree on them."""
        most = min(self._options.max_frames_latency, len(self._sources))
        recent = self._sources[len(self._sources) - most :]
        lowest, highest = 0, len(self._costs) - 1  # Paths never cross, so these bound the others.
        for count, sources in enumerate(recent[::-1]):
            lowest, highest = sources[lowest], sources[highest]
            if lowest == highest:
                return count
        return most


@compiled
def _extend_paths(costs: Array, frame_costs: Array, step_cost: float) -> Array:
    """Update each candidate's path cost, and return where each came from, (frames, candidates).

    Moving from candidate j to i costs step_cost * (i - j)^2. So the best j for every i lies on the
    lower envelope of parabolas, which takes linear time (Felzenszwalb and Huttenlocher, 2012).
    """
    count = len(costs)
    sources = np.empty(frame_costs.shape, np.int32)
    envelope = np.zeros(count, np.int32)
    takes_over_at = np.empty(count)
    for frame in range(len(frame_costs)):
        earlier = costs.copy()
        size = 0
        for new in range(count):
            crossing = -np.inf
            while size:
                old = envelope[size - 1]
                rise = (earlier[new] - earlier[old]) / step_cost
                crossing = (rise / (new - old) + new + old) / 2
                if crossing > takes_over_at[size - 1]:
                    break
                size -= 1
            envelope[size] = new
            takes_over_at[size] = crossing
            size += 1
        least = np.inf
        for candidate in range(count - 1, -1, -1):
            while takes_over_at[size - 1] >= candidate:
                size -= 1
            source = envelope[size - 1]
            sources[frame, candidate] = source
            step = step_cost * (candidate - source) ** 2
            costs[candidate] = earlier[source] + step + frame_costs[frame, candidate]
            least = min(least, costs[candidate])
        for candidate in range(count):
            costs[candidate] -= least
    return sources


@compiled
def _trace_back(sources: Array, last: int) -> Array:
    path = np.empty(len(sources), np.int64)
    for frame in range(len(sources) - 1, -1, -1):
        path[frame] = last
        last = sources[frame, last]
    return path
