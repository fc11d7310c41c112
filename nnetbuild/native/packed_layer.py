"""A whole layer for a few rows at a time, in machine code, with its weights packed beforehand.

    out = max(left @ weight.T + bias, floor) * scale + offset + bypass_scale * bypass

A stream gives a layer about eight rows in a call. A BLAS then spends longer packing the weights
than multiplying by them. Here they are read once, in the order in which they lie. Every row is
summed in the same order, so its result does not depend on how many rows there are.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.native.assembler import LANES, Assembler, Number, Vector

PANEL_WIDTH = 2 * LANES  # Columns. The rows of `out` and `bypass` are padded to a multiple.
_TILE_HEIGHT = LANES // 2  # So that a tile's sums take half of the vector registers.
_PREFETCH_FLOATS = 1024  # How far ahead the weights are fetched.
_CACHE_LINE = 16  # Floats.
_FLOAT_BYTES = 4


class Finish(NamedTuple):
    """What is done to each column of the product. Each is (columns,), or one number for all."""

    bias: Array | float = 0.0
    floor: Array | float = -np.inf
    scale: Array | float = 1.0
    offset: Array | float = 0.0
    bypass_scale: Array | float = 0.0


class Rows(NamedTuple):
    """Where some rows of float32 lie: the first one's address, and the floats between two."""

    address: int
    stride: int

    def after(self, rows: int) -> "Rows":
        """Return where the rows lie that follow the first `rows`."""
        return Rows(self.address + rows * self.stride * _FLOAT_BYTES, self.stride)


class PackedLayer:
    """A layer's weights, (columns, taps * depth), and its finish. Threads may share one.

    A row of the input is `taps` runs of `depth` floats, which need not lie side by side.
    """

    def __init__(self, weight: Array, taps: int, finish: Finish) -> None:
        columns, fan_in = weight.shape
        self._taps = taps
        self._depth = fan_in // taps
        self._width = padded_width(columns)
        # A panel has a row for each input, and then one for each part of the finish.
        levels = np.zeros((fan_in + len(finish), self._width), np.float32)
        levels[:fan_in, :columns] = weight.T
        for level, values in enumerate(finish, fan_in):
            levels[level, :columns] = values
        panels = levels.reshape(len(levels), -1, PANEL_WIDTH).swapaxes(0, 1)
        self._panels = aligned_zeros(panels.size)
        self._panels.reshape(panels.shape)[:] = panels
        self._address = self._panels.ctypes.data
        self._no_bypass = aligned_zeros(self._width)
        self._zero_rows = Rows(self._no_bypass.ctypes.data, 0)
        self._kernel = _compile_kernel()

    def apply(self, left: Rows, tap_stride: int, bypass: Rows | None, out: Rows, rows: int) -> None:
        """Compute `rows` rows, whose taps lie `tap_stride` floats apart. Nothing is checked."""
        bypass = bypass or self._zero_rows
        self._kernel(
            self._address,
            left.address,
            bypass.address,
            out.address,
            left.stride,
            bypass.stride,
            out.stride,
            tap_stride,
            self._taps,
            self._depth,
            self._width,
            rows,
        )


def padded_width(columns: int) -> int:
    """Return the floats that a layer writes in each row."""
    return -(-columns // PANEL_WIDTH) * PANEL_WIDTH


def aligned_zeros(size: int) -> Array:
    """Return float32 zeros, (size,), that start at a cache line."""
    space = np.zeros(size + _CACHE_LINE, np.float32)
    start = -(space.ctypes.data // _FLOAT_BYTES) % _CACHE_LINE
    return space[start : start + size]


@cache
def _compile_kernel() -> Callable[..., None]:
    code = Assembler(addresses=4, integers=8)
    panels, left, bypass, out, *integers = code.arguments
    left_stride, bypass_stride, out_stride, tap_stride, taps, depth, width, rows = integers
    fan_in = taps * depth
    for column in code.range(0, width, PANEL_WIDTH):
        panel = panels + column * (fan_in + len(Finish._fields))
        for first_row in code.range(0, rows, _TILE_HEIGHT):
            # Past the edge, the last row is computed and stored again.
            tile_rows = [(first_row + y).at_most(rows - 1) for y in range(_TILE_HEIGHT)]
            sums = [code.zeros] * (2 * _TILE_HEIGHT)
            for tap in code.range(0, taps, 1, carried=sums):
                starts = [left + row * left_stride + tap * tap_stride for row in tile_rows]
                _add_products(code, sums, starts, panel + tap * depth * PANEL_WIDTH, depth)
            for half, lane in enumerate((0, LANES)):
                finish = panel + fan_in * PANEL_WIDTH + lane
                for row, total in zip(tile_rows, sums[half::2], strict=True):
                    bypassed = code.load(bypass + row * bypass_stride + column + lane)
                    value = _finished(code, total, finish, bypassed)
                    code.store(value, out + row * out_stride + column + lane)
    return code.compile()


def _add_products(
    code: Assembler, sums: list[Vector], row_starts: list[Number], panel: Number, depth: Number
) -> None:
    """Add `depth` inputs of each row, times their weights, to the row's two sums."""
    for level in code.range(0, depth, 1, carried=sums):
        weights = panel + level * PANEL_WIDTH
        for line in range(0, PANEL_WIDTH, _CACHE_LINE):
            code.prefetch(weights + _PREFETCH_FLOATS + line)
        halves = [code.load(weights), code.load(weights + LANES)]
        offset = code.opaque(level)
        for row, start in enumerate(row_starts):
            value = code.broadcast(start + offset)
            for index, half in enumerate(halves, start=2 * row):
                sums[index] = code.multiply_add(value, half, sums[index])


def _finished(code: Assembler, total: Vector, finish: Number, bypassed: Vector) -> Vector:
    """Return a vector of the output. `finish` is the address of its first row in the panel."""
    bias, floor, scale, offset, bypass_scale = (
        code.load(finish + level * PANEL_WIDTH) for level in range(len(Finish._fields))
    )
    rectified = code.at_least(code.add(total, bias), floor)
    return code.multiply_add(bypassed, bypass_scale, code.multiply_add(rectified, scale, offset))
