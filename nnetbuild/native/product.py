"""A matrix product without gradient: by our kernel where that is faster, or else by torch.

The MKL in torch's x86 builds keeps its fastest kernels for Intel's processors.
"""

import math
import os
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from nnetbuild.bypass.conditions import can_bypass_torch
from nnetbuild.bypass.threads import MOST_THREADS, share_out, usable_threads

if TYPE_CHECKING:
    from nnetbuild.native.product_kernel import KernelSizes

# With fewer rows, packing costs too much. With fewer columns, empty lanes do.
_FEWEST_ROWS = 16
_FEWEST_COLUMNS = 12
_LEAST_SHARE = 1 << 22  # The multiplications that are worth another thread's while.
_PANEL = 32  # Columns that stay with one thread.
_FLOAT_BYTES = 4
_CPUINFO_HEAD = 200  # Characters of /proc/cpuinfo, which name the vendor.

_Layout = tuple[tuple[int, ...], tuple[int, ...]]  # A tensor's shape and its strides.


def product(
    left: Tensor, right: Tensor, addend: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Return addend + left @ right, for `left`, (rows, depth), and `right`, (depth, columns).

    The result is written to `out` if that is given. `addend` is a row, (columns,), a matrix,
    (rows, columns), or `out` itself.
    """
    rows = left.shape[0]
    columns = right.shape[1]
    if out is None:
        out = left.new_empty(rows, columns)
    given = (left, right, out) if addend is None else (left, right, addend, out)
    if (
        can_bypass_torch(*given)
        and rows >= _FEWEST_ROWS
        and columns >= _FEWEST_COLUMNS
        and {tensor.dtype for tensor in given} == {torch.float32}
        and processor_suits()
        and torch.get_num_threads() <= min(usable_threads(), MOST_THREADS)
    ):
        added = _zeros(columns) if addend is None else addend
        sizes = _kernel_sizes(_layout(left), _layout(right), _layout(added), _layout(out))
        if sizes:
            _multiply(left.data_ptr(), right.data_ptr(), added.data_ptr(), out.data_ptr(), sizes)
            return out
    if addend is None:
        return out.addmm_(left, right, beta=0)
    if addend is not out:
        out.copy_(addend)
    return out.addmm_(left, right)


def _multiply(left: int, right: int, addend: int, out: int, sizes: "KernelSizes[int]") -> None:
    """Run the kernel on these addresses, with a band of `out` for each thread."""
    kernel = _kernel()

    def some_rows(start: int, stop: int) -> None:
        kernel(
            left + start * sizes.left_row_stride * _FLOAT_BYTES,
            right,
            addend + start * sizes.addend_row_stride * _FLOAT_BYTES,
            out + start * sizes.out_row_stride * _FLOAT_BYTES,
            *sizes._replace(rows=stop - start),
        )

    def some_panels(start: int, stop: int) -> None:
        first, end = start * _PANEL, min(stop * _PANEL, sizes.columns)
        kernel(
            left,
            right + first * sizes.right_column_stride * _FLOAT_BYTES,
            addend + first * _FLOAT_BYTES,
            out + first * _FLOAT_BYTES,
            *sizes._replace(columns=end - first),
        )

    # Threads that share out the rows must each pack all of `right`.
    if sizes.rows > sizes.columns:
        share_out(some_rows, sizes.rows, _LEAST_SHARE // (sizes.depth * sizes.columns))
    else:
        panels = math.ceil(sizes.columns / _PANEL)
        share_out(some_panels, panels, _LEAST_SHARE // (sizes.depth * sizes.rows * _PANEL))


def is_native_code_wanted() -> bool:
    """Return whether this package's machine code may be used. NNETBUILD_NATIVE=0 says no."""
    return os.environ.get("NNETBUILD_NATIVE") != "0"


@cache
def processor_suits() -> bool:
    """Return whether this is an AMD processor with AVX2 or AVX-512.

    On those, MKL does not use AVX-512, and is slow even with AVX2.
    """
    if not is_native_code_wanted():
        return False
    try:
        with Path("/proc/cpuinfo").open() as cpuinfo:
            is_amd = "AuthenticAMD" in cpuinfo.read(_CPUINFO_HEAD)
    except OSError:
        return False
    return is_amd and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _layout(tensor: Tensor) -> _Layout:
    return tensor.shape, tensor.stride()


@lru_cache(maxsize=4096)
def _kernel_sizes(
    left: _Layout, right: _Layout, addend: _Layout, out: _Layout
) -> "KernelSizes[int] | None":
    """Return the kernel's integer arguments, or None for layouts that it cannot take.

    The kernel trusts its arguments, so wrong shapes too are left for torch to refuse.
    """
    from nnetbuild.native.product_kernel import KernelSizes, block_shape  # LLVM is slow to load.

    (rows, depth), left_strides = left
    right_shape, right_strides = right
    addend_shape, addend_strides = addend
    out_shape, out_strides = out
    columns = right_shape[1]
    shapes_fit = (
        right_shape[0] == depth > 0
        and out_shape == (rows, columns)
        and addend_shape in (out_shape, (columns,))
    )
    if not shapes_fit:
        return None
    strides_suit = (
        out_strides[1] == addend_strides[-1] == 1
        and 1 in left_strides
        and 0 not in left_strides + right_strides
    )
    if not strides_suit:
        return None
    block_depth, block_width = block_shape(depth, columns, left_is_transposed=left_strides[1] != 1)
    return KernelSizes(
        left_row_stride=left_strides[0],
        left_column_stride=left_strides[1],
        right_row_stride=right_strides[0],
        right_column_stride=right_strides[1],
        addend_row_stride=addend_strides[0] if len(addend_shape) == 2 else 0,
        out_row_stride=out_strides[0],
        rows=rows,
        depth=depth,
        columns=columns,
        block_depth=block_depth,
        block_width=block_width,
    )


@cache
def _kernel() -> Callable[..., None]:
    """Return the kernel, which is compiled on first use."""
    from nnetbuild.native.product_kernel import compile_product_kernel

    return compile_product_kernel()


@cache
def _zeros(size: int) -> Tensor:
    """Return a row of zeros that is in main memory, whatever torch's default device is."""
    return torch.from_numpy(np.zeros(size, np.float32))
