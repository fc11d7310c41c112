"""The projection of spliced frames on their principal components."""

from collections.abc import Iterable

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError

_SMALLEST_VARIANCE = 1e-8  # As a share of the largest.
_NO_VARIANCE = 1e-12


def estimate_pca(blocks: Iterable[Array], dim: int) -> Array:
    """Return the affine transform, (dim, input dim + 1), that whitens frames in these blocks.

    It has fewer rows if the frames vary in fewer than `dim` directions.
    """
    count = 0
    sums = scatter = np.zeros(())
    for block in blocks:
        frames = block.astype(np.float64)
        count += len(frames)
        sums = sums + frames.sum(0)
        scatter = scatter + frames.T @ frames
    mean = sums / count
    variances, directions = np.linalg.eigh(scatter / count - np.outer(mean, mean))
    least = max(_SMALLEST_VARIANCE * variances[-1], _NO_VARIANCE)
    kept = np.flatnonzero(variances > least)[::-1][:dim]
    if not len(kept):
        raise InputError("the features never change, so there is nothing to learn from them")
    linear = (directions[:, kept] / np.sqrt(variances[kept])).T
    return np.column_stack([linear, -linear @ mean]).astype(np.float32)
