"""Warping and masking each chunk's input, in the manner of SpecAugment."""

from dataclasses import dataclass

import numpy as np

from nnetbuild.arrays import Array

_FRAMES_PER_GAP = 100


@dataclass(frozen=True)
class Masking:
    widest_band: int = 0  # Feature dimensions.
    longest_gap: int = 0  # Frames.
    count: int = 1  # Of bands, and of gaps in each second.
    warp: float = 0.0  # Feature dimensions.

    def apply(self, chunks: Array, random: np.random.Generator, count: int, rows: slice) -> None:
        """Set bands and gaps to zero, the speaker's mean. The chunks are `rows` of `count`."""
        _, frames, dim = chunks.shape
        if self.warp:
            chunks[:] = chunks @ _warps(
                random.uniform(-self.warp, self.warp, (count, 3))[rows], dim
            )
        for _ in range(self.count if self.widest_band else 0):
            chunks *= _outside_span(count, dim, self.widest_band, random)[rows, None, :]
        gaps = max(1, self.count * frames // _FRAMES_PER_GAP)
        for _ in range(gaps if self.longest_gap else 0):
            chunks *= _outside_span(count, frames, self.longest_gap, random)[rows, :, None]


def _outside_span(count: int, size: int, widest: int, random: np.random.Generator) -> Array:
    widths = random.integers(min(widest, size) + 1, size=(count, 1))
    offsets = np.arange(size) - random.integers(size - widths + 1)
    outside: Array = (offsets < 0) | (offsets >= widths)
    return outside


def _warps(moves: Array, dim: int) -> Array:
    """Matrices that move the lowest, middle and highest filter, and the others in proportion."""
    filters, knots = np.arange(dim), np.linspace(0, dim - 1, 3)
    sources = np.clip([filters + np.interp(filters, knots, own) for own in moves], 0, dim - 1)
    weights: Array = np.maximum(1 - abs(filters[:, None] - sources[:, None]), 0)
    return weights.astype(np.float32)
