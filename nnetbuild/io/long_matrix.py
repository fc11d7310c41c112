"""A matrix too long to hold, whose rows are made as they are needed."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nnetbuild.arrays import Array


@dataclass(frozen=True)
class LongMatrix:
    """The shape of a matrix, and its rows in consecutive blocks that can be gone through once."""

    shape: tuple[int, ...]
    blocks: Iterable[Array]

    def __len__(self) -> int:
        return self.shape[0]


def blocks_of(matrix: Array | LongMatrix) -> Iterable[Array]:
    """Return a matrix's rows in blocks. An array is one block."""
    return matrix.blocks if isinstance(matrix, LongMatrix) else [matrix]


def as_array(matrix: Array | LongMatrix) -> Array:
    """Return a matrix as one array, which uses up a LongMatrix's blocks."""
    if not isinstance(matrix, LongMatrix):
        return matrix
    rows = np.empty(matrix.shape, np.float32)
    start = 0
    for block in matrix.blocks:
        if len(block) == len(rows):  # The only block needs no copy.
            return block
        rows[start : start + len(block)] = block
        start += len(block)
    return rows
