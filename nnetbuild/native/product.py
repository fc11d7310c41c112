"""A matrix product without gradient: by our kernel where that is faster, or else by torch.

The MKL in torch's x86 builds keeps its fastest kernels for Intel's processors.
"""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_FEWEST_ROWS, _FEWEST_COLUMNS = 16, 12  # With fewer, packing or empty lanes cost too much.
_LARGEST_DEPTH, _TRANSPOSED_DEPTH = 768, 64  # Of a block.


def product(
    left: Tensor, right: Tensor, addend: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """addend + left @ right. `addend` is a row, a matrix, or `out` itself."""
    (rows, depth), columns = left.shape, right.shape[1]
    out = left.new_empty(rows, columns) if out is None else out
    start = (left.new_zeros(columns) if addend is None else addend).expand(rows, columns)
    if not (
        rows >= _FEWEST_ROWS
        and columns >= _FEWEST_COLUMNS
        and kernel_suits(left, right, start, out)
        and right.shape[0] == depth > 0
        and out.shape == (rows, columns)
        and out.stride(1) == start.stride(1) == 1
        and right.stride(1) > 0
    ):
        if addend is None:
            return out.addmm_(left, right, beta=0)
        return (out if addend is out else out.copy_(addend)).addmm_(left, right)
    # Here, since LLVM takes a moment to load.
    from nnetbuild.native.product_kernel import PACKED_FLOATS, TILE_WIDTH, product_kernel

    block_depth = _even_share(depth, _LARGEST_DEPTH if left.stride(1) == 1 else _TRANSPOSED_DEPTH)
    panels = _even_share(-(-columns // TILE_WIDTH), PACKED_FLOATS // (block_depth * TILE_WIDTH))
    product_kernel()(
        *(left.data_ptr(), right.data_ptr(), start.data_ptr(), out.data_ptr()),
        *(*left.stride(), *right.stride(), start.stride(0), out.stride(0), rows, depth, columns),
        *(block_depth, panels * TILE_WIDTH),
    )
    return out


def _even_share(total: int, most: int) -> int:
    parts = -(-total // most)
    return -(-total // parts)


def kernel_suits(*tensors: Tensor) -> bool:
    return (
        _processor_suits()
        and torch.get_num_threads() == 1
        and all(tensor.dtype is torch.float32 for tensor in tensors)
        and can_bypass_torch(*tensors)
    )


def can_bypass_torch(*tensors: Tensor) -> bool:
    """Whether these are plain memory, and nothing traces or transforms the operations on them."""
    return not (
        torch.compiler.is_compiling()
        or any(type(t) not in (Tensor, torch.nn.Parameter) or not t.is_cpu for t in tensors)
        or torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    )


@cache
def _processor_suits() -> bool:
    """AMD's with AVX2, which is where it has been measured. AVX-512 is left to torch."""
    try:
        with Path("/proc/cpuinfo").open() as facts:
            is_amd = "AuthenticAMD" in facts.read(200)
    except OSError:
        return False
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX2"
