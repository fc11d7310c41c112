"""ReLU, batch norm, a dropout mask and a bypass, as one autograd node for the CPU.

Apart, they cross the activations about twenty times, and memory is what limits them. These loops
do it in two passes each way. Arrays are (frames, sequences, dim), and with r = max(z, 0):

    y = (r - mean) * scale * mask + weight * bypass
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.nnet.components.batch_norm import BatchNormComponent
from nnetbuild.nnet.components.nonlinear import RectifiedLinearComponent
from nnetbuild.nnet.graph.frames import Piece, zeros_outside

_ROWS_SUMMED = 64  # In single precision, before they are added to a total in double.


class _Layer(NamedTuple):
    relu: RectifiedLinearComponent
    norm: BatchNormComponent
    mask: Array  # (sequences, dim), or one row for all.
    bypass_frames: range
    bypass_weight: float
    is_trained: bool


def rectified_norm(
    inputs: Tensor,
    relu: RectifiedLinearComponent,
    norm: BatchNormComponent,
    mask: Tensor | None,
    bypass: Piece | None,
    bypass_weight: float,
) -> Tensor:
    mask = inputs.new_ones(1, inputs.shape[2]) if mask is None else mask.to(inputs.dtype)
    frames = range(len(bypass.source))[bypass.frames] if bypass else range(0)
    is_trained = torch.is_grad_enabled() and inputs.requires_grad
    layer = _Layer(relu, norm, _array(mask), frames, bypass_weight, is_trained)
    apply: Any = _RectifiedNorm.apply
    output: Tensor = apply(layer, inputs.contiguous(), bypass.source if bypass else None)
    return output


def _array(tensor: Tensor) -> Array:
    return tensor.detach().contiguous().numpy()


def _pooled(by_column: Array, block_dim: int) -> Array:
    """Each column gets the mean of those that share its statistics."""
    blocks = by_column.reshape(len(by_column), -1, block_dim)
    return by_column if blocks.shape[1] == 1 else np.tile(blocks.mean(1), blocks.shape[1])


class _RectifiedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: _Layer, inputs: Tensor, bypass: Tensor | None) -> Tensor:
        z, options = _array(inputs), layer.norm.options
        rows, dim, block = len(z) * z.shape[1], z.shape[2], options.block_dim
        sums = _sums(z.reshape(rows, dim))
        with np.errstate(all="ignore"):  # The optimizer reports what is not finite.
            mean, square = _pooled(sums[:2] / rows, block)
            variance = np.maximum(square - mean**2, 0)
            precision = 1 / (variance + options.epsilon)
            stored = [mean, options.target_rms * np.sqrt(precision), variance, sums[0], sums[2]]
            ctx.vectors = vectors = np.array(stored, z.dtype)
        _, _, variances, values, slopes = by_unit = torch.from_numpy(vectors)
        layer.norm.remember(by_unit[0, :block], variances[:block], rows * dim // block)
        ctx.repair = np.zeros(dim, z.dtype)
        if layer.is_trained and layer.relu.is_repaired:
            ctx.repair = _array(layer.relu.repair_strength(rows, values, slopes))

        output, frames = torch.empty_like(inputs), layer.bypass_frames
        added = z[:0] if bypass is None else _array(bypass)
        weight = z.dtype.type(layer.bypass_weight)
        _forward(z, vectors, layer.mask, added, frames.start, frames.step, weight, output.numpy())
        ctx.save_for_backward(inputs)
        ctx.layer, ctx.precision, ctx.bypass_shape = layer, precision, added.shape
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, derivative: Tensor) -> tuple[None, Tensor, Tensor | None]:
        layer: _Layer = ctx.layer
        (inputs,), (mean, scale), frames = ctx.saved_tensors, ctx.vectors[:2], layer.bypass_frames
        z, dy = _array(inputs), _array(derivative)
        sums = _derivative_sums(
            z.reshape(-1, len(mean)), dy.reshape(-1, len(mean)), mean, layer.mask
        )
        with np.errstate(all="ignore"):
            level, along = _pooled(sums / (len(z) * z.shape[1]), layer.norm.options.block_dim)
            terms = np.array([mean, scale, along * ctx.precision, level, ctx.repair], z.dtype)
        d_inputs, d_bypass = torch.empty_like(inputs), None
        if ctx.needs_input_grad[2]:
            d_bypass = zeros_outside(frames, ctx.bypass_shape, inputs)
        _backward(
            *(z, dy, terms, layer.mask, d_inputs.numpy()),
            z[:0] if d_bypass is None else d_bypass.numpy(),
            *(frames.start, frames.step, z.dtype.type(layer.bypass_weight)),
        )
        return None, d_inputs, d_bypass


@compiled
def _sums(z: Array) -> Array:
    """For each column, of r, of its square and of its slope."""
    totals, part = np.zeros((3, z.shape[1])), np.zeros((3, z.shape[1]), z.dtype)
    values, squares, slopes = part[0], part[1], part[2]
    zero, one = z.dtype.type(0), z.dtype.type(1)
    for row in range(len(z)):
        for unit in range(z.shape[1]):
            r = zero if z[row, unit] < zero else z[row, unit]
            values[unit] += r
            squares[unit] += r * r
            slopes[unit] += one if r > zero else zero
        if row % _ROWS_SUMMED == 0 or row == len(z) - 1:
            _move(part, totals)
    return totals


@compiled
def _move(part: Array, totals: Array) -> None:
    for row in range(len(part)):
        for unit in range(part.shape[1]):
            totals[row, unit] += part[row, unit]
            part[row, unit] = 0


@compiled
def _forward(
    z: Array,
    vectors: Array,
    mask: Array,
    bypass: Array,
    first: int,
    step: int,
    weight: float,
    y: Array,
) -> None:
    mean, scale, zero = vectors[0], vectors[1], z.dtype.type(0)
    for frame in range(len(z)):
        for row in range(z.shape[1]):
            own, source = row % len(mask), first + frame * step
            for unit in range(z.shape[2]):
                r = zero if z[frame, row, unit] < zero else z[frame, row, unit]
                value = (r - mean[unit]) * scale[unit] * mask[own, unit]
                if len(bypass):
                    value += weight * bypass[source, row, unit]
                y[frame, row, unit] = value


@compiled
def _derivative_sums(z: Array, dy: Array, mean: Array, mask: Array) -> Array:
    """For each column, of the masked derivative and of that times r - mean."""
    totals, part = np.zeros((2, z.shape[1])), np.zeros((2, z.shape[1]), z.dtype)
    level, along, zero = part[0], part[1], z.dtype.type(0)
    for row in range(len(z)):
        own = row % len(mask)
        for unit in range(z.shape[1]):
            r = zero if z[row, unit] < zero else z[row, unit]
            masked = dy[row, unit] * mask[own, unit]
            level[unit] += masked
            along[unit] += masked * (r - mean[unit])
        if row % _ROWS_SUMMED == 0 or row == len(z) - 1:
            _move(part, totals)
    return totals


@compiled
def _backward(
    z: Array,
    dy: Array,
    terms: Array,
    mask: Array,
    dz: Array,
    d_bypass: Array,
    first: int,
    step: int,
    weight: float,
) -> None:
    mean, scale, along, level, repair = terms[0], terms[1], terms[2], terms[3], terms[4]
    zero = z.dtype.type(0)
    for frame in range(len(z)):
        for row in range(z.shape[1]):
            own, target = row % len(mask), first + frame * step
            for unit in range(z.shape[2]):
                r, masked = z[frame, row, unit], dy[frame, row, unit] * mask[own, unit]
                value = scale[unit] * (masked - level[unit] - along[unit] * (r - mean[unit]))
                dz[frame, row, unit] = (zero if r <= zero else value) - repair[unit]
            if len(d_bypass):
                for unit in range(z.shape[2]):
                    d_bypass[target, row, unit] = weight * dy[frame, row, unit]
