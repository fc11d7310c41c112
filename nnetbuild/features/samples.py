"""The pieces that turn samples into other samples."""

import math
import zlib

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from nnetbuild.arrays import Array
from nnetbuild.features.pieces import NOTHING, Piece, joined

# Kaldi's filters end at this share of the Nyquist frequency. Its online decoder has its own.
KALDI_CUTOFFS = {"kaldi": 0.99, "kaldi-online": 1.0}
_KALDI_ZEROS = 6
_PRODUCTS_AT_ONCE = 1 << 18


class Resampler(Piece):
    """Converts samples from one rate to another. The rates are in Hz."""

    def __init__(self, from_rate: float, to_rate: float) -> None:
        self._stream = soxr.ResampleStream(from_rate, to_rate, num_channels=1, dtype="float32")

    def accept(self, block: Array) -> Array:
        resampled: Array = self._stream.resample_chunk(block)
        return resampled

    def finish(self) -> Array:
        remainder: Array = self._stream.resample_chunk(NOTHING, last=True)
        return remainder


class SincResampler(Piece):
    """Converts samples from one rate to another as Kaldi does, with a short windowed sinc.

    The filter passes what is below `cutoff` Hz, and reaches its `zeros`th zero on each side. It
    lets more through above that than `Resampler` does, which a model that Kaldi trained expects.
    """

    def __init__(self, from_rate: float, to_rate: float, cutoff: float, zeros: int) -> None:
        # Time is counted in ticks, of which a sample at either rate lasts a whole number.
        ticks_per_second = math.lcm(round(from_rate), round(to_rate))
        self._input_ticks = ticks_per_second // round(from_rate)
        self._output_ticks = ticks_per_second // round(to_rate)
        self._reach = math.floor(zeros / (2 * cutoff) * ticks_per_second)
        self._num_taps = 2 * self._reach // self._input_ticks + 1
        phases = np.arange(self._input_ticks)  # After so many outputs, the weights repeat.
        inputs = self._first_input(phases)[:, None] + np.arange(self._num_taps)
        ticks = inputs * self._input_ticks - phases[:, None] * self._output_ticks
        weights = windowed_sinc(ticks / ticks_per_second, cutoff, zeros) / from_rate
        self._weights = weights.astype(np.float32)

        self._start = -self._num_taps  # The index of the first sample that is kept.
        self._samples = np.zeros(self._num_taps, np.float32)
        self._num_given = 0

    def accept(self, block: Array) -> Array:
        self._samples = np.concatenate([self._samples, block], dtype=np.float32)
        return self._outputs_before(self._end_tick - self._reach)

    def finish(self) -> Array:
        return self._outputs_before(self._end_tick)

    @property
    def _end_tick(self) -> int:
        return (self._start + len(self._samples)) * self._input_ticks

    def _first_input(self, outputs: Array) -> Array:
        """Return the earliest input sample that each of these output samples reads."""
        first: Array = -((self._reach - outputs * self._output_ticks) // self._input_ticks)
        return first

    def _outputs_before(self, tick: int) -> Array:
        end = max(self._num_given, -(-tick // self._output_ticks))
        windows = sliding_window_view(np.pad(self._samples, (0, self._num_taps)), self._num_taps)
        step = _PRODUCTS_AT_ONCE // self._num_taps + 1
        blocks = []
        for first in range(self._num_given, end, step):
            outputs = np.arange(first, min(first + step, end))
            inputs = windows[self._first_input(outputs) - self._start]
            blocks.append(np.einsum("ij,ij->i", inputs, self._weights[outputs % self._input_ticks]))
        self._num_given = end
        unneeded = min(int(self._first_input(np.array(end))) - self._start, len(self._samples))
        self._samples = self._samples[unneeded:]
        self._start += unneeded
        return joined(blocks)


def windowed_sinc(seconds: Array, cutoff: float, zeros: int) -> Array:
    """Return an ideal low-pass filter's response, under a Hann window that ends at a zero of it."""
    crossings = 2 * cutoff * seconds
    window = (abs(crossings) < zeros) * np.cos(np.pi / 2 * crossings / zeros) ** 2
    response: Array = 2 * cutoff * np.sinc(crossings) * window
    return response


def resampler_for(name: str | None, from_rate: float, to_rate: float) -> Piece:
    """Return soxr's resampler, or the one of Kaldi's that `name` stands for in KALDI_CUTOFFS."""
    if not name or name not in KALDI_CUTOFFS:
        return Resampler(from_rate, to_rate)
    cutoff = KALDI_CUTOFFS[name] * min(from_rate, to_rate) / 2
    return SincResampler(from_rate, to_rate, cutoff, _KALDI_ZEROS)


class Dither(Piece):
    """Adds Gaussian noise of standard deviation `level`, which depends on the utterance's id."""

    def __init__(self, level: float, utterance_id: str) -> None:
        self._level = level
        self._random = generator_for(utterance_id)

    def accept(self, block: Array) -> Array:
        noise = self._random.standard_normal(len(block), np.float32)
        dithered: Array = block + self._level * noise
        return dithered


def generator_for(utterance_id: str, *seeds: int) -> np.random.Generator:
    """Return a generator whose numbers depend on nothing but an utterance's id and the seeds."""
    return np.random.default_rng([zlib.crc32(utterance_id.encode()), *seeds])
