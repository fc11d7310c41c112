"""ReLU, batch norm, a dropout mask and a bypass, in three kernels each way.

`nnet/components/rectified_norm.py` has the formulas. The first kernel sums chunks of rows, the
second finishes those sums in one program, and the third writes the rows. Between them pass the
`terms`, (6, dim): mean, scale, precision, repair, level and along.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnetbuild.gpu.annotations import Pointer, Values
from nnetbuild.gpu.launching import launch

_MOST_UNITS = 8192  # That one program can hold, with their padding.
_MOST_CHUNKS = 64
_HEIGHT = tl.constexpr(32)  # Of a tile of rows.
_WIDTH = tl.constexpr(128)
_INFINITY = tl.constexpr(float("inf"))
_VARYING = ["rows", "sequences", "bypass_first", "bypass_step"]  # No new kernel for their values.


class Norm(NamedTuple):
    """A batch norm's stored statistics, which are updated, and its options."""

    mean: Tensor
    variance: Tensor
    weight: Tensor  # Of those statistics, in blocks.
    stats_scale: float
    epsilon: float
    target_rms: float


class Repair(NamedTuple):
    """A ReLU's averages, which are updated, and its self-repair. A `scale` of 0 turns both off."""

    value_avg: Tensor
    deriv_avg: Tensor
    rows: Tensor  # That those averages cover.
    rows_remembered: float
    lowest_slope: float
    highest_slope: float
    scale: float


class Finish(NamedTuple):
    """What follows the norm. Frame t goes with frame `first + t * step` of the bypass."""

    mask: Tensor | None  # (sequences, dim)
    bypass: Tensor | None  # (frames, sequences, dim), or in the backward pass its derivative.
    first: int
    step: int
    weight: float


def fits(dim: int, block_dim: int) -> bool:
    """Return whether the kernels can take a layer of this width."""
    padded = _padded(dim, block_dim)
    return padded["padded_blocks"] * padded["padded_block_dim"] <= _MOST_UNITS


def forward(z: Tensor, norm: Norm, repair: Repair, finish: Finish) -> tuple[Tensor, Tensor]:
    """Return the output for an input, (frames, sequences, dim), and the terms."""
    frames, sequences, dim = z.shape
    rows, block_dim = frames * sequences, len(norm.mean)
    tiles, chunks = _grids(rows, dim)
    sums = z.new_empty(chunks[0], 3, dim)
    launch(_sum_activations, chunks, sums, z, rows, dim)
    terms = z.new_empty(6, dim)
    sizes = len(sums), rows, dim, block_dim
    padded = _padded(dim, block_dim)
    launch(_finish_forward, (1,), terms, sums, *sizes, *norm, *repair, **padded, num_warps=16)
    y = torch.empty_like(z)
    launch(_write_output, tiles, y, z, terms, *finish, rows, sequences, dim)
    return y, terms


def backward(z: Tensor, dy: Tensor, terms: Tensor, block_dim: int, finish: Finish) -> Tensor:
    """Return the derivative of the input, and write that of the bypass at the frames it gave."""
    frames, sequences, dim = z.shape
    rows = frames * sequences
    tiles, chunks = _grids(rows, dim)
    sums = z.new_empty(chunks[0], 2, dim)
    launch(_sum_derivatives, chunks, sums, z, dy, terms, finish.mask, rows, sequences, dim)
    sizes = len(sums), rows, dim, block_dim
    launch(_finish_backward, (1,), terms, sums, *sizes, **_padded(dim, block_dim), num_warps=16)
    dz = torch.empty_like(z)
    launch(_write_derivatives, tiles, dz, z, dy, terms, *finish, rows, sequences, dim)
    return dz


def _grids(rows: int, dim: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the grid with a program for each tile, and that with one for each chunk of tiles."""
    down, across = triton.cdiv(rows, _HEIGHT.value), triton.cdiv(dim, _WIDTH.value)
    return (down, across), (min(down, _MOST_CHUNKS), across)


def _padded(dim: int, block_dim: int) -> dict[str, int]:
    return {
        "padded_blocks": triton.next_power_of_2(dim // block_dim),
        "padded_block_dim": triton.next_power_of_2(block_dim),
    }


@triton.jit
def _tile(number: Values, rows: Values, dim: Values) -> tuple[Values, Values, Values]:
    """Return the rows, (height, 1), and units, (1, width), of a tile, and which places exist."""
    row = (tl.arange(0, _HEIGHT).to(tl.int64) + number * _HEIGHT)[:, None]
    unit = (tl.program_id(1) * _WIDTH + tl.arange(0, _WIDTH))[None, :]
    return row, unit, (row < rows) & (unit < dim)


@triton.jit
def _store_sums(sums: Pointer, kind: Values, kinds: Values, values: Values, dim: Values) -> None:
    """Write the sums of a tile's columns, as one of so many kinds that this chunk has."""
    unit = tl.program_id(1) * _WIDTH + tl.arange(0, _WIDTH)
    tl.store(sums + (tl.program_id(0) * kinds + kind) * dim + unit, tl.sum(values, 0), unit < dim)


@triton.jit
def _rectified(z: Values) -> Values:
    return tl.where(z < 0, 0.0, z)  # NaN stays NaN, for the optimizer to find.


@triton.jit(do_not_specialize=_VARYING[:1])
def _sum_activations(sums: Pointer, z: Pointer, rows: Values, dim: Values) -> None:
    values = tl.zeros((_HEIGHT, _WIDTH), tl.float32)
    squares = tl.zeros((_HEIGHT, _WIDTH), tl.float32)
    slopes = tl.zeros((_HEIGHT, _WIDTH), tl.float32)
    for number in range(tl.program_id(0), tl.cdiv(rows, _HEIGHT), tl.num_programs(0)):
        row, unit, exists = _tile(number, rows, dim)
        r = _rectified(tl.load(z + row * dim + unit, exists, 0.0))
        values += r
        squares += r * r
        slopes += tl.where(r > 0, 1.0, 0.0)
    _store_sums(sums, 0, 3, values, dim)
    _store_sums(sums, 1, 3, squares, dim)
    _store_sums(sums, 2, 3, slopes, dim)


@triton.jit
def _by_block(
    dim: Values, block_dim: Values, padded_blocks: tl.constexpr, padded_block_dim: tl.constexpr
) -> tuple[Values, Values, Values]:
    """Return the places in a block, all units as (blocks, places), and which of those exist."""
    place = tl.arange(0, padded_block_dim)
    unit = tl.arange(0, padded_blocks)[:, None] * block_dim + place[None, :]
    return place, unit, (place[None, :] < block_dim) & (unit < dim)


@triton.jit
def _total(sums: Pointer, chunks: Values, stride: Values, unit: Values, exists: Values) -> Values:
    """Return the sum over the chunks, in double precision."""
    total = tl.zeros(unit.shape, tl.float64)
    for chunk in range(chunks):
        total += tl.load(sums + chunk * stride + unit, exists, 0.0).to(tl.float64)
    return total


@triton.jit
def _store_term(terms: Pointer, values: Values, unit: Values, exists: Values) -> None:
    """Write the values of one block to every block."""
    tl.store(terms + unit, tl.broadcast_to(values.to(tl.float32)[None, :], unit.shape), exists)


@triton.jit(do_not_specialize=["chunks", "rows"])
def _finish_forward(
    terms: Pointer,
    sums: Pointer,
    chunks: Values,
    rows: Values,
    dim: Values,
    block_dim: Values,
    stored_mean: Pointer,
    stored_variance: Pointer,
    stored_weight: Pointer,
    stats_scale: Values,
    epsilon: Values,
    target_rms: Values,
    value_avg: Pointer,
    deriv_avg: Pointer,
    averaged_rows: Pointer,
    rows_remembered: Values,
    lowest_slope: Values,
    highest_slope: Values,
    repair_scale: Values,
    padded_blocks: tl.constexpr,
    padded_block_dim: tl.constexpr,
) -> None:
    place, unit, exists = _by_block(dim, block_dim, padded_blocks, padded_block_dim)
    blocks = dim // block_dim
    values = _total(sums, chunks, 3 * dim, unit, exists)
    mean = tl.sum(values, 0) / rows / blocks
    mean_square = tl.sum(_total(sums + dim, chunks, 3 * dim, unit, exists), 0) / rows / blocks
    variance = _rectified(mean_square - mean * mean)
    precision = 1 / (variance + epsilon)
    _store_term(terms, mean, unit, exists)
    _store_term(terms + dim, target_rms * tl.sqrt(precision), unit, exists)
    _store_term(terms + 2 * dim, precision, unit, exists)

    # As `BatchNormComponent.add_statistics`.
    is_place = place < block_dim
    weight = tl.load(stored_weight) + rows * blocks
    share = rows * blocks / weight
    old_mean = tl.load(stored_mean + place, is_place, 0.0)
    shift = mean - old_mean
    old_variance = tl.load(stored_variance + place, is_place, 0.0) + share * shift * shift
    pooled = (old_variance + share * (variance - old_variance)).to(tl.float32)
    usable_dim = block_dim * tl.min(tl.where(pooled < _INFINITY, 1, 0), 0)  # All, or none.

    # As a nonlinearity's `repair_strength`.
    count = tl.minimum(tl.load(averaged_rows), rows_remembered) + rows
    slopes = _total(sums + 2 * dim, chunks, 3 * dim, unit, exists)
    new_values = _averaged(tl.load(value_avg + unit, exists, 0.0), values, rows, count)
    new_slopes = _averaged(tl.load(deriv_avg + unit, exists, 0.0), slopes, rows, count)
    slope = tl.sum(new_slopes, 0) / blocks
    sign = tl.where(slope <= lowest_slope, 1.0, 0.0) - tl.where(slope > highest_slope, 1.0, 0.0)
    _store_term(terms + 3 * dim, repair_scale * sign, unit, exists)

    tl.debug_barrier()  # Every thread has read the old statistics.
    tl.store(stored_mean + place, (old_mean + share * shift).to(tl.float32), place < usable_dim)
    tl.store(stored_variance + place, pooled, place < usable_dim)
    tl.store(stored_weight, weight * stats_scale, usable_dim > 0)
    if repair_scale > 0:
        tl.store(value_avg + unit, new_values, exists)
        tl.store(deriv_avg + unit, new_slopes, exists)
        tl.store(averaged_rows, count)


@triton.jit
def _averaged(average: Values, total: Values, rows: Values, count: Values) -> Values:
    """Return a running average with a sum over new rows taken in, if that is finite."""
    change = ((total - rows * average) / count).to(tl.float32)
    return average + tl.where(tl.abs(change) < _INFINITY, change, 0.0)


@triton.jit
def _term(terms: Pointer, index: Values, unit: Values, dim: Values) -> Values:
    return tl.load(terms + index * dim + unit, unit < dim, 0.0)


@triton.jit
def _bypass_row(row: Values, sequences: Values, first: Values, step: Values) -> Values:
    return (first + row // sequences * step) * sequences + row % sequences


@triton.jit(do_not_specialize=_VARYING)
def _write_output(
    y: Pointer,
    z: Pointer,
    terms: Pointer,
    mask: Pointer,
    bypass: Pointer,
    bypass_first: Values,
    bypass_step: Values,
    bypass_weight: Values,
    rows: Values,
    sequences: Values,
    dim: Values,
) -> None:
    row, unit, exists = _tile(tl.program_id(0), rows, dim)
    r = _rectified(tl.load(z + row * dim + unit, exists, 0.0))
    value = (r - _term(terms, 0, unit, dim)) * _term(terms, 1, unit, dim)
    if mask is not None:
        value *= tl.load(mask + row % sequences * dim + unit, exists, 0.0)
    if bypass is not None:
        source = _bypass_row(row, sequences, bypass_first, bypass_step)
        value += bypass_weight * tl.load(bypass + source * dim + unit, exists, 0.0)
    tl.store(y + row * dim + unit, value, exists)


@triton.jit(do_not_specialize=_VARYING[:2])
def _sum_derivatives(
    sums: Pointer,
    z: Pointer,
    dy: Pointer,
    terms: Pointer,
    mask: Pointer,
    rows: Values,
    sequences: Values,
    dim: Values,
) -> None:
    derivatives = tl.zeros((_HEIGHT, _WIDTH), tl.float32)
    products = tl.zeros((_HEIGHT, _WIDTH), tl.float32)
    for number in range(tl.program_id(0), tl.cdiv(rows, _HEIGHT), tl.num_programs(0)):
        row, unit, exists = _tile(number, rows, dim)
        g = tl.load(dy + row * dim + unit, exists, 0.0)
        if mask is not None:
            g *= tl.load(mask + row % sequences * dim + unit, exists, 0.0)
        r = _rectified(tl.load(z + row * dim + unit, exists, 0.0))
        derivatives += g
        products += g * (r - _term(terms, 0, unit, dim))
    _store_sums(sums, 0, 2, derivatives, dim)
    _store_sums(sums, 1, 2, products, dim)


@triton.jit(do_not_specialize=["chunks", "rows"])
def _finish_backward(
    terms: Pointer,
    sums: Pointer,
    chunks: Values,
    rows: Values,
    dim: Values,
    block_dim: Values,
    padded_blocks: tl.constexpr,
    padded_block_dim: tl.constexpr,
) -> None:
    place, unit, exists = _by_block(dim, block_dim, padded_blocks, padded_block_dim)
    blocks = dim // block_dim
    level = tl.sum(_total(sums, chunks, 2 * dim, unit, exists), 0) / rows / blocks
    covariance = tl.sum(_total(sums + dim, chunks, 2 * dim, unit, exists), 0) / rows / blocks
    _store_term(terms + 4 * dim, level, unit, exists)
    _store_term(terms + 5 * dim, covariance * _term(terms, 2, place, dim), unit, exists)


@triton.jit(do_not_specialize=_VARYING)
def _write_derivatives(
    dz: Pointer,
    z: Pointer,
    dy: Pointer,
    terms: Pointer,
    mask: Pointer,
    d_bypass: Pointer,
    bypass_first: Values,
    bypass_step: Values,
    bypass_weight: Values,
    rows: Values,
    sequences: Values,
    dim: Values,
) -> None:
    row, unit, exists = _tile(tl.program_id(0), rows, dim)
    g = tl.load(dy + row * dim + unit, exists, 0.0)
    if d_bypass is not None:
        source = _bypass_row(row, sequences, bypass_first, bypass_step)
        tl.store(d_bypass + source * dim + unit, bypass_weight * g, exists)
    if mask is not None:
        g *= tl.load(mask + row % sequences * dim + unit, exists, 0.0)
    r = tl.load(z + row * dim + unit, exists, 0.0)  # Where this is not r, dr is not used.
    along = _term(terms, 5, unit, dim) * (r - _term(terms, 0, unit, dim))
    dr = _term(terms, 1, unit, dim) * (g - _term(terms, 4, unit, dim) - along)
    tl.store(dz + row * dim + unit, tl.where(r <= 0, 0.0, dr) - _term(terms, 3, unit, dim), exists)
