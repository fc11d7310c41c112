"""Whether Triton's kernels can be used, and starting one. This module does not import Triton."""

import logging
import os
from functools import cache
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger(__name__)


def can_use_kernels(*tensors: Tensor) -> bool:
    """Return whether these are float32 on a GPU where Triton works. NNETBUILD_TRITON=0 says no."""
    return (
        all(tensor.dtype == torch.float32 and not tensor.is_cpu for tensor in tensors)
        and os.environ.get("NNETBUILD_TRITON") != "0"
        and not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())
        and _triton_works(tensors[0].device)
    )


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Start a kernel on the device of its first argument, with a program at each grid point."""
    _start(kernel, grid, arguments, options)


def _start(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]
) -> None:
    with torch.cuda.device(arguments[0].device):
        kernel[grid](*arguments, **options)


@cache
def _triton_works(device: torch.device) -> bool:
    """Try a small kernel, since Triton also needs a recent GPU and a C compiler."""
    if device.type != "cuda":
        return False
    try:
        from nnetbuild.gpu.probe import write_one

        launch(write_one, (1,), torch.zeros(1, device=device))
    except Exception as error:  # Triton, its compilers and the driver each have their own kinds.
        log.warning("Triton does not work on %s, so training will be slower: %s", device, error)
        return False
    return True
