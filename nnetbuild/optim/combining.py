"""Adding tensors up over the workers, in one message."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed


def add_over_workers(tensors: Sequence[Tensor], group: Any, scale: float = 1.0) -> None:
    """In place."""
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    distributed.all_reduce(flat, group=group)
    for tensor, total in zip(
        tensors, flat.split_with_sizes([t.numel() for t in tensors]), strict=True
    ):
        torch.mul(total.view(tensor.shape), scale, out=tensor)
