"""How well each frame of a signal matches itself, one candidate period later."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nnetbuild.arrays import Array
from nnetbuild.features.pitch.options import PitchOptions
from nnetbuild.features.samples import windowed_sinc


class Correlations(NamedTuple):
    """The normalized cross-correlations (NCCF) of some frames, each (frames, candidates)."""

    plain: Array
    damped: Array  # With the ballast in the denominator, so that quiet frames count for little.
    norms: Array  # (frames,): the mean of the squared denominators, without the ballast.
    ballasts: Array  # (frames,)

    def with_ballast(self, ballast: float) -> Array:
        """Return roughly what `damped` would be with another ballast."""
        scales = np.sqrt(_ratio(self.ballasts + self.norms, ballast + self.norms))
        rescaled: Array = self.damped * scales[:, None]
        return rescaled


class Correlator:
    """Cuts samples at the options' `resample_frequency` into frames, and correlates those.

    The correlation is measured at whole samples, and interpolated at the candidate `periods`.
    """

    def __init__(self, options: PitchOptions) -> None:
        rate = options.resample_frequency
        self._options = options
        self._length = int(rate * options.frame_length / 1000)
        self._shift = int(rate * options.frame_shift / 1000)
        steps = math.log(options.max_f0 / options.min_f0) / math.log1p(options.delta_pitch)
        self.periods = (1 + options.delta_pitch) ** np.arange(int(steps) + 1) / options.max_f0
        margin = options.upsample_filter_width / 2
        first_lag = math.ceil(rate / options.max_f0 - margin)
        self._lags = np.arange(first_lag, math.floor(rate / options.min_f0 + margin) + 1)
        distances = self.periods - self._lags[:, None] / rate
        filters = windowed_sinc(distances, rate / 2, options.upsample_filter_width)
        self._interpolation = filters / rate  # (lags, candidates)
        self._span = self._length + int(self._lags[-1])  # The samples that a frame reads.

        self._num_frames = 0
        self._num_samples = 0
        self._start = -self._span  # The index of the first sample that is kept.
        self._samples = np.zeros(self._span)
        self._sums = np.zeros((self._span, 2))  # Of x and x^2, up to each sample that is kept.

    @property
    def ballast(self) -> float:
        """The ballast that all samples so far give."""
        return float(self._ballasts_at(np.array([self._num_samples]))[0])

    def accept(self, samples: Array, *, is_last: bool) -> Correlations:
        """Take the next samples, and return the frames that they complete."""
        values = samples.astype(np.float64)
        sums = self._sums[-1] + np.cumsum(np.column_stack([values, values**2]), axis=0)
        self._samples = np.concatenate([self._samples, values])
        self._sums = np.concatenate([self._sums, sums])
        self._num_samples += len(values)

        frames = np.arange(self._num_frames, self._frames_ready(is_last))
        self._num_frames += len(frames)
        starts = self._start_of(frames)
        ends = np.full(len(frames), self._num_samples)
        if self._options.nccf_ballast_online:
            ends = np.minimum(starts + self._span, ends)
        padded = np.pad(self._samples, (0, self._span))
        windows = sliding_window_view(padded, self._span)[starts - self._start]
        correlations = self._correlate(windows, self._ballasts_at(ends))

        needed = min(int(self._start_of(np.array(self._num_frames))), self._num_samples - 1)
        self._samples = self._samples[needed - self._start :]
        self._sums = self._sums[needed - self._start :]
        self._start = needed
        return correlations

    def _frames_ready(self, is_last: bool) -> int:
        length = self._length if is_last else self._span  # The last frames read zeros.
        if self._num_samples < length:
            return 0
        if self._options.snip_edges:
            return (self._num_samples - length) // self._shift + 1
        return int((self._num_samples - (0 if is_last else length // 2)) / self._shift + 0.5)

    def _start_of(self, frames: Array) -> Array:
        lead = 0 if self._options.snip_edges else self._span // 2 - self._shift // 2
        starts: Array = frames * self._shift - lead
        return starts

    def _ballasts_at(self, ends: Array) -> Array:
        """Return the ballast that the samples before each of the indexes give."""
        mean, mean_square = self._sums[ends - 1 - self._start].T / np.maximum(ends, 1)
        energy = (mean_square - mean**2) * self._length
        ballasts: Array = self._options.nccf_ballast * energy**2
        return ballasts

    def _correlate(self, windows: Array, ballasts: Array) -> Correlations:
        if emphasis := self._options.preemphasis_coefficient:
            windows = windows - emphasis * np.column_stack([windows[:, 0], windows[:, :-1]])
        windows = windows - windows[:, : self._length].mean(axis=1, keepdims=True)
        frames = windows[:, : self._length]
        lagged = sliding_window_view(windows, self._length, axis=1)[:, self._lags[0] :]
        products = np.einsum("fs,fls->fl", frames, lagged)
        norms = np.einsum("fls,fls->fl", lagged, lagged) * np.square(frames).sum(1, keepdims=True)
        return Correlations(
            plain=_ratio(products, np.sqrt(norms)) @ self._interpolation,
            damped=_ratio(products, np.sqrt(norms + ballasts[:, None])) @ self._interpolation,
            norms=norms.mean(axis=1),
            ballasts=ballasts,
        )


def _ratio(numerators: Array, denominators: Array) -> Array:
    """Divide, giving 0 where the signal is digital silence."""
    quotients: Array = numerators / np.where(denominators > 0, denominators, np.inf)
    return quotients
