"""A matrix product without gradient: by our kernel where that is faster, or else by torch.

The MKL in torch's x86 builds keeps its fastest kernels for Intel's processors.
"""

from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

_FEWEST_ROWS, _FEWEST_COLUMNS = 16, 12  # With fewer, packing or empty lanes cost too much.
_TRANSPOSED_DEPTH = 64  # Of a block, so that the next one fits into the cache beside it.


def product(
    left: Tensor, right: Tensor, addend: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """addend + left @ right. `addend` is a row, a matrix, or `out` itself."""
    rows, columns = left.shape[0], right.shape[1]
    out = left.new_empty(rows, columns) if out is None else out
    given = (left, right, out) if addend is None else (left, right, addend, out)
    if (
        can_bypass_torch(*given)
        and rows >= _FEWEST_ROWS
        and columns >= _FEWEST_COLUMNS
        and {tensor.dtype for tensor in given} == {torch.float32}
        and torch.get_num_threads() == 1
        and processor_suits()
    ):
        tensors = left, right, _zeros(columns) if addend is None else addend, out
        if sizes := _kernel_sizes(*((tensor.shape, tensor.stride()) for tensor in tensors)):
            _kernel().product_kernel()(*(tensor.data_ptr() for tensor in tensors), *sizes)
            return out
    if addend is None:
        return out.addmm_(left, right, beta=0)
    return (out if addend is out else out.copy_(addend)).addmm_(left, right)


@lru_cache(maxsize=4096)
def _kernel_sizes(*layouts: tuple[tuple[int, ...], tuple[int, ...]]) -> tuple[int, ...] | None:
    """From each tensor's shape and strides. The kernel trusts them, so odd ones get None."""
    ((rows, depth), of_left), (right, of_right), (addend, of_addend), (out, of_out) = layouts
    columns, limits = right[1], _kernel()
    if not (
        right[0] == depth > 0
        and out == (rows, columns)
        and addend in (out, (columns,))
        and of_out[1] == of_addend[-1] == 1
        and 1 in of_left
        and 0 not in (*of_left, *of_right)
    ):
        return None
    block_depth = _even_share(depth, limits.LARGEST_DEPTH if of_left[1] == 1 else _TRANSPOSED_DEPTH)
    panel = limits.TILE_WIDTH
    width = panel * _even_share(-(-columns // panel), limits.PACKED_FLOATS // (block_depth * panel))
    addend_stride = of_addend[0] if len(addend) == 2 else 0
    return *of_left, *of_right, addend_stride, of_out[0], rows, depth, columns, block_depth, width


@cache
def _kernel() -> ModuleType:
    return import_module("nnetbuild.native.product_kernel")  # Late: LLVM takes a moment to load.


@cache
def _zeros(size: int) -> Tensor:
    return torch.from_numpy(np.zeros(size, np.float32))


def _even_share(total: int, most: int) -> int:
    parts = -(-total // most)
    return -(-total // parts)


def can_bypass_torch(*tensors: Tensor) -> bool:
    """Whether these are plain memory, and nothing traces or transforms the operations on them."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    ) and all(type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu for tensor in tensors)


@cache
def processor_suits() -> bool:
    """AMD's, on which MKL does not use AVX-512, and is slow even with AVX2."""
    try:
        with Path("/proc/cpuinfo").open() as facts:
            is_amd = "AuthenticAMD" in facts.read(200)
    except OSError:
        return False
    return is_amd and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
