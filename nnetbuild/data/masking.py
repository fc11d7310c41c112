"""Changing each chunk's input at random: another voice, room and microphone, and masks."""

import math
from dataclasses import dataclass

import numpy as np

from nnetbuild.arrays import Array

_FRAMES_PER_SECOND = 100
_COLOUR_TERMS = 6  # Cosines over the filters. The first is constant, and so a gain.
_DECIBEL = math.log(10) / 10  # In the natural logarithm of a power.
_SNR_RANGE = 40  # dB. Most of it is too little noise to matter.
_NOISE_FLICKER = 0.6  # The deviation of steady noise in one log filter, from frame to frame.
_WARP_KNOTS = 3  # The lowest, the middle and the highest filter.


@dataclass(frozen=True)
class Masking:
    """How much of each chunk is changed. By default, nothing is."""

    widest_band: int = 0  # Feature dimensions.
    longest_gap: int = 0  # Frames.
    count: int = 1  # Of bands, and of gaps in each second.
    warp: float = 0.0  # Feature dimensions.
    colouring: float = 0.0  # The deviation of the gain, in the features' units.
    gain: float = 0.0  # The most dB either way.
    lowest_snr: float | None = None  # dB.
    has_mean: bool = False  # Whether the features still have their mean, which masks then get.

    def apply(
        self, chunks: Array, random: np.random.Generator, step_chunks: int, rows: slice
    ) -> None:
        """Change chunks, (chunks, frames, dim), in place.

        They are `rows` of a step's `step_chunks`, and random numbers are drawn for all of those.
        """
        dim = chunks.shape[2]
        if self.warp:
            moves = random.uniform(-self.warp, self.warp, (step_chunks, _WARP_KNOTS))
            chunks[:] = chunks @ _warping_matrices(moves[rows], dim)
        if self.lowest_snr is not None:
            snrs = self.lowest_snr + random.uniform(0, _SNR_RANGE, step_chunks)
            seeds = random.integers(2**63, size=step_chunks)
            for chunk, snr, seed in zip(chunks, snrs[rows], seeds[rows], strict=True):
                _add_noise(chunk, snr, np.random.default_rng(seed))
        if self.gain:
            chunks += _DECIBEL * random.uniform(-self.gain, self.gain, (step_chunks, 1, 1))[rows]
        if self.colouring:
            amplitudes = random.normal(0, self.colouring, (step_chunks, 1, _COLOUR_TERMS))
            chunks += amplitudes[rows] @ _colour_curves(dim)
        if self.widest_band or self.longest_gap:
            mean = chunks.mean(1, keepdims=True) if self.has_mean else 0
            chunks -= mean
            self._mask(chunks, random, step_chunks, rows)
            chunks += mean

    def _mask(
        self, chunks: Array, random: np.random.Generator, step_chunks: int, rows: slice
    ) -> None:
        _, frames, dim = chunks.shape
        if self.widest_band:
            for _ in range(self.count):
                kept = _outside_random_spans(step_chunks, dim, self.widest_band, random)
                chunks *= kept[rows, None, :]
        if self.longest_gap:
            for _ in range(max(1, self.count * frames // _FRAMES_PER_SECOND)):
                kept = _outside_random_spans(step_chunks, frames, self.longest_gap, random)
                chunks *= kept[rows, :, None]


def _add_noise(chunk: Array, snr: float, random: np.random.Generator) -> None:
    """Add steady noise of a random colour to log filters, (frames, dim), in place."""
    frames, dim = chunk.shape
    spectrum = chunk.mean(0) + random.standard_normal(_COLOUR_TERMS) @ _colour_curves(dim)
    noise = spectrum + _NOISE_FLICKER * random.standard_normal((frames, dim))
    noise += _log_power(chunk) - _log_power(noise) - _DECIBEL * snr
    np.logaddexp(chunk, noise, out=chunk)


def _log_power(log_filters: Array) -> float:
    peak = log_filters.max()
    return float(peak + np.log(np.exp(log_filters - peak).sum()))


def _outside_random_spans(count: int, size: int, widest: int, random: np.random.Generator) -> Array:
    """Return booleans, (count, size), that are false in one random span of each row."""
    widths = random.integers(min(widest, size) + 1, size=(count, 1))
    starts = random.integers(size - widths + 1)
    offsets = np.arange(size) - starts
    outside: Array = (offsets < 0) | (offsets >= widths)
    return outside


def _colour_curves(dim: int) -> Array:
    """Return smooth responses, (terms, dim), of which the finer are weaker, as in microphones."""
    orders = np.arange(_COLOUR_TERMS)[:, None]
    curves: Array = np.cos(np.pi * orders * (np.arange(dim) + 0.5) / dim) / np.sqrt(1 + orders)
    return curves


def _warping_matrices(moves: Array, dim: int) -> Array:
    """Return matrices, (chunks, dim, dim), that move each knot, and other filters in proportion."""
    filters = np.arange(dim)
    knots = np.linspace(0, dim - 1, _WARP_KNOTS)
    moved = [filters + np.interp(filters, knots, chunk_moves) for chunk_moves in moves]
    sources = np.clip(moved, 0, dim - 1)
    # A filter is read from between two others, by linear interpolation.
    weights: Array = np.maximum(1 - abs(filters[:, None] - sources[:, None]), 0)
    return weights.astype(np.float32)
