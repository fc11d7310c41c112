"""Finding the speech in a whole recording, by how its loudness moves.

Speech keeps rising above the level that it falls back to. Steady noise does not, however loud it
is, and a quiet speaker after a loud one still does. Leaving out speech would lose words, so only
what is steady in every band of frequencies is left out. A mean can afford a stricter test.
"""

from itertools import groupby

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.features.digital_silence import Gap, SilenceGate, apart_from_gaps, runs_of

_BLOCK_SECONDS = 0.02
_BLOCKS_AT_ONCE = 4096
_BAND_EDGES = (150, 800, 1800, 3800)  # Hz.
_SMOOTHING_BLOCKS = 3  # On each side.
_FLOOR_BLOCKS = 40  # On each side. Speech falls back at least once in twice as many.
_MARGIN_BLOCKS = 15  # Of silence beside speech, as the utterances that models learn from have.
_SHORTEST_GAP_BLOCKS = 35
_AUDIBLE_RISE = 4.0  # A ratio of powers: 6 dB.
_PEAK_BLOCKS = 500  # On each side. The loudest sound within so many is taken to be speech.
_DEPTH_OF_SPEECH = 100.0  # How far below that its other syllables lie: 20 dB.


def without_long_silences(samples: Array, sample_rate: float) -> list[Array | Gap]:
    """Return a recording's samples, with gaps in place of digital silence and long steady noise."""
    gate = SilenceGate(sample_rate)
    parts: list[Array | Gap] = []
    step = _BLOCKS_AT_ONCE * _block_samples(sample_rate)
    for start in range(0, len(samples), step):
        parts += gate.accept(samples[start : start + step])
    parts += gate.finish()

    shortened: list[Array | Gap] = []
    position = 0
    for is_gap, group in groupby(parts, lambda part: isinstance(part, Gap)):
        length = sum(part.num_samples if isinstance(part, Gap) else len(part) for part in group)
        stretch = samples[position : position + length]
        shortened += [Gap(length)] if is_gap else _without_steady_noise(stretch, sample_rate)
        position += length
    return shortened


def is_near_speech(samples: Array, sample_rate: float, times: Array) -> Array:
    """Return for each of the times, in seconds, whether there is loud speech at it or beside it."""
    powers = _band_powers(samples, sample_rate).sum(axis=1)
    if not len(powers):
        return np.ones(len(times), bool)
    is_loud = _DEPTH_OF_SPEECH * powers >= _nearby(np.maximum, powers, _PEAK_BLOCKS)
    blocks = (times * sample_rate / _block_samples(sample_rate)).astype(np.int64)
    is_near: Array = _nearby(np.maximum, is_loud, _MARGIN_BLOCKS).take(blocks, mode="clip")
    return is_near if is_near.any() else ~is_near


def _without_steady_noise(samples: Array, sample_rate: float) -> list[Array | Gap]:
    powers = _band_powers(samples, sample_rate)
    if len(powers) < _SHORTEST_GAP_BLOCKS + _MARGIN_BLOCKS:
        return [samples]
    # The highest of the nearby minima follows a step in the noise, where a minimum would lag.
    floors = _nearby(np.maximum, _nearby(np.minimum, powers, _FLOOR_BLOCKS), _FLOOR_BLOCKS)
    is_audible = np.any(powers > _AUDIBLE_RISE * floors, axis=1)
    starts, ends = runs_of(~_nearby(np.maximum, is_audible, _MARGIN_BLOCKS))
    is_long = ends - starts >= _SHORTEST_GAP_BLOCKS
    width = _block_samples(sample_rate)
    ends = np.where(ends == len(powers), len(samples), ends * width)
    return apart_from_gaps(samples, starts[is_long] * width, ends[is_long])


def _block_samples(sample_rate: float) -> int:
    return round(_BLOCK_SECONDS * sample_rate)


def _band_powers(samples: Array, sample_rate: float) -> Array:
    """Return the smoothed power in each band of each whole block of samples, (blocks, bands)."""
    width = _block_samples(sample_rate)
    blocks = samples[: len(samples) - len(samples) % width].reshape(-1, width)
    bands = np.digitize(np.fft.rfftfreq(width, 1 / sample_rate), _BAND_EDGES)
    is_in_band = (bands[:, None] == np.arange(1, len(_BAND_EDGES))).astype(np.float32)
    window = np.hanning(width).astype(np.float32)
    powers = np.empty((len(blocks), is_in_band.shape[1]))
    for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
        some = slice(first, first + _BLOCKS_AT_ONCE)
        powers[some] = np.abs(np.fft.rfft(blocks[some] * window)) ** 2 @ is_in_band
    if not len(powers):
        return powers
    padded = _padded(powers, _SMOOTHING_BLOCKS)
    shifted = [padded[lag:][: len(powers)] for lag in range(2 * _SMOOTHING_BLOCKS + 1)]
    smoothed: Array = np.sum(shifted, axis=0)
    return smoothed


def _nearby(extreme: np.ufunc, values: Array, reach: int) -> Array:
    """Return for each row the minimum or maximum of those up to `reach` rows away."""
    values = _padded(values, reach)
    covered = 1  # The rows that each now stands for, which nearly double in each round.
    while step := min(covered, 2 * reach + 1 - covered):
        values = extreme(values[:-step], values[step:])
        covered += step
    return values


def _padded(values: Array, reach: int) -> Array:
    """Return the rows with `reach` more at each end, which mirror those inside."""
    mirrored = np.concatenate([values, values[::-1]])
    return mirrored.take(np.arange(-reach, len(values) + reach), axis=0, mode="wrap")
