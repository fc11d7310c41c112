"""The pieces that turn samples into other samples."""

import zlib

import numpy as np
import soxr

from nnetbuild.arrays import Array
from nnetbuild.features.pieces import NOTHING, Piece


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
