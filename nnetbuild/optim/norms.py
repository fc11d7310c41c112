"""2-norms of rows, and of several tensors together."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nnetbuild.parallel.devices import uploaded


def row_norms(rows: Tensor) -> Tensor:
    """Return the 2-norms, (...), of rows of shape (..., dim)."""
    norms: Tensor = torch.linalg.vector_norm(rows, dim=-1)
    return norms


def joint_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Return the 2-norm of all the tensors' values, as a scalar in double precision.

    It goes by rows first, because one long sum in single precision loses digits on a CPU.
    """
    by_row = torch.cat([row_norms(tensor).flatten() for tensor in tensors])
    norm: Tensor = torch.linalg.vector_norm(by_row, dtype=torch.float64)
    return norm


class SumsOfSquares:
    """The sum of the squares of each of many sets of tensors, which are all on one device.

    A CPU sums a set when it is added, since it is then in the cache. A GPU sums them all at the
    end, in a few kernels.
    """

    def __init__(self) -> None:
        self._norms: list[Tensor] = []
        self._waiting: list[Sequence[Tensor]] = []

    def add(self, tensors: Sequence[Tensor]) -> None:
        """Add a set, which must not change afterwards."""
        if tensors[0].is_cpu:
            self._norms.append(joint_norm(tensors))
        else:
            self._waiting.append(tensors)

    def result(self) -> Tensor:
        """Return the sums, (sets,), in double precision."""
        if self._norms:
            return torch.stack(self._norms).square()
        device = self._waiting[0][0].device
        sums = torch.zeros(len(self._waiting), dtype=torch.float64, device=device)
        members = [(n, tensor) for n, tensors in enumerate(self._waiting) for tensor in tensors]
        for dtype in dict.fromkeys(tensor.dtype for _, tensor in members):
            alike = [(n, tensor.contiguous()) for n, tensor in members if tensor.dtype == dtype]
            sets, tensors = zip(*alike, strict=True)
            norms = torch._foreach_norm(tensors, dtype=torch.promote_types(dtype, torch.float32))
            squares = torch.stack(norms).double().square()
            sums.index_add_(0, uploaded(np.array(sets), device), squares)
        return sums
