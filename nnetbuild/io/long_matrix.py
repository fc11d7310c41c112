"""A matrix too long to hold, whose rows are made as they are needed."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nnetbuild.arrays import Array


@dataclass(frozen=True)
class LongMatrix:
    shape: tuple[int, ...]
    blocks: Iterable[Array]  # Of rows. They can be gone through once.

    def __len__(self) -> int:
        return self.shape[0]


def blocks_of(matrix: Array | LongMatrix) -> Iterable[Array]:
    return matrix.blocks if isinstance(matrix, LongMatrix) else [matrix]


def whole(matrix: Array | LongMatrix) -> Array:
    if not isinstance(matrix, LongMatrix):
        return matrix
    rows, done = np.empty(matrix.shape, np.float32), 0
    for block in matrix.blocks:
        if len(block) == len(rows):
            return block
        rows[done : (done := done + len(block))] = block
    return rows
