"""Adding tensors up over the workers, in one message."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed


def add_over_workers(tensors: Sequence[Tensor], group: Any, scale: float = 1.0) -> None:
    """Overwrite each tensor with `scale` times its sum over the processes of `group`.

    Every process must call this, with tensors of the same shapes in the same order.
    """
    message = torch.cat([tensor.reshape(-1) for tensor in tensors])
    distributed.all_reduce(message, group=group)
    totals = message.split_with_sizes([tensor.numel() for tensor in tensors])
    for tensor, total in zip(tensors, totals, strict=True):
        torch.mul(total.view(tensor.shape), scale, out=tensor)
