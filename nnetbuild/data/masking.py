"""Masking part of each chunk's input, in the manner of SpecAugment."""

from dataclasses import dataclass

import numpy as np

from nnetbuild.io.reader import Array


@dataclass(frozen=True)
class Masking:
    widest_band: int = 0  # Feature dimensions.
    longest_gap: int = 0  # Frames.

    def apply(self, chunks: Array, random: np.random.Generator) -> None:
        """Set one band and one gap of each chunk to zero, which is the speaker's mean."""
        count, frames, dim = chunks.shape
        if self.widest_band:
            chunks *= _outside_span(count, dim, self.widest_band, random)[:, None, :]
        if self.longest_gap:
            chunks *= _outside_span(count, frames, self.longest_gap, random)[:, :, None]


def _outside_span(count: int, size: int, widest: int, random: np.random.Generator) -> Array:
    widths = random.integers(min(widest, size) + 1, size=(count, 1))
    offsets = np.arange(size) - random.integers(size - widths + 1)
    outside: Array = (offsets < 0) | (offsets >= widths)
    return outside
