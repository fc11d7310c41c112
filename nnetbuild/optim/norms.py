"""2-norms of rows, and of several tensors together."""

from collections.abc import Sequence

import torch
from torch import Tensor


def row_norms(rows: Tensor) -> Tensor:
    """Return the 2-norms, (...), of rows of shape (..., dim)."""
    norms: Tensor = torch.linalg.vector_norm(rows, dim=-1)
    return norms


def joint_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Return the 2-norm of all the tensors' values, as a scalar in double precision.

    It goes by rows first, because one long sum in single precision loses digits.
    """
    by_row = torch.cat([row_norms(tensor).flatten() for tensor in tensors])
    norm: Tensor = torch.linalg.vector_norm(by_row, dtype=torch.float64)
    return norm
