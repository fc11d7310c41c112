"""Products with a matrix X that lies in separate blocks, which would be costly to join.

A layer's input is such a matrix. Each call of the layer gives a band of rows, and each frame
offset that it reads gives a block of columns within that band. Under autocast, blocks may have a
lower precision than what they are multiplied by, and than the results.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nnetbuild.native.product import product

Band = Sequence[Tensor]  # Blocks of equal height, from left to right.
BlockMatrix = Sequence[Band]  # Bands of equal width, from top to bottom.


def count_rows(matrix: BlockMatrix) -> int:
    """Return the height of the whole matrix."""
    return sum(_band_heights(matrix))


def count_columns(matrix: BlockMatrix) -> int:
    """Return the width of the whole matrix."""
    return sum(block.shape[1] for block in matrix[0])


def blocks_of(matrix: BlockMatrix) -> list[Tensor]:
    """Return all its blocks."""
    return [block for band in matrix for block in band]


def joined(matrix: BlockMatrix) -> Tensor:
    """Return a copy as one tensor, (rows, dim)."""
    return torch.cat([torch.cat(list(band), dim=1) for band in matrix])


def project(matrix: BlockMatrix, basis: Tensor) -> Tensor:
    """Return X B', (rows, rank): the coordinates of each row in a basis B, (rank, dim)."""
    heights = _band_heights(matrix)
    projection = basis.new_empty(sum(heights), len(basis))
    for band, out in zip(matrix, projection.split_with_sizes(heights), strict=True):
        so_far = None
        for block, basis_part in zip(band, _split_like(band, basis), strict=True):
            so_far = _add_product(block, basis_part.T.to(block.dtype), so_far, out)
    return projection


def weighted_row_sums(matrix: BlockMatrix, weights: Tensor) -> Tensor:
    """Return W' X, (rank, dim): a sum of the rows for each column of W, (rows, rank)."""
    sums = weights.new_zeros(weights.shape[1], count_columns(matrix))
    weights_by_band = weights.split_with_sizes(_band_heights(matrix))
    for band, band_weights in zip(matrix, weights_by_band, strict=True):
        for block, out in zip(band, _split_like(band, sums), strict=True):
            _add_product(band_weights.T.to(block.dtype), block, out, out)
    return sums


def _add_product(left: Tensor, right: Tensor, addend: Tensor | None, out: Tensor) -> Tensor:
    """Set `out` to addend + left @ right, and return it. It may be more precise than those two."""
    if left.dtype == out.dtype:
        return product(left, right, addend, out)
    return out.copy_(left @ right) if addend is None else torch.add(addend, left @ right, out=out)


def _band_heights(matrix: BlockMatrix) -> list[int]:
    return [band[0].shape[0] for band in matrix]


def _split_like(band: Band, tensor: Tensor) -> Sequence[Tensor]:
    """Return views of the tensor's columns, as wide as the band's blocks."""
    return tensor.split_with_sizes([block.shape[1] for block in band], dim=1)
