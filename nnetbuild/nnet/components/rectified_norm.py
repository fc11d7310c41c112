"""ReLU, batch norm, a dropout mask and a bypass, as one autograd node for the CPU.

Apart, they cross the activations about twenty times, and memory is what limits them. These loops
do it in two passes each way. Arrays are (frames, sequences, dim). With z the input, r = max(z, 0),
and the mean and variance of r taken over the minibatch, the output is

    y = (r - mean) * scale * mask + weight * bypass
    scale = target_rms / sqrt(variance + epsilon)

With g = dy * mask, and E the average over the minibatch, the derivative is

    dr = scale * (g - level - along * (r - mean))
    level = E[g]
    along = E[g * (r - mean)] / (variance + epsilon)

and dz is dr where z > 0 and 0 elsewhere, less the ReLU's self-repair.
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
from nnetbuild.nnet.frames import Piece, zeros_outside

_ROWS_SUMMED = 64  # In single precision, before they are added to a total in double.


class _Layer(NamedTuple):
    """What the autograd node needs, apart from the tensors that get gradients."""

    relu: RectifiedLinearComponent
    norm: BatchNormComponent
    mask: Array  # (sequences, dim), or one row for all.
    bypass_frames: range
    bypass_weight: float
    is_trained: bool


class _Bypass(NamedTuple):
    """The bypass, or its derivative. Frame t of the layer goes with `frames[first + t * step]`."""

    frames: Array  # Empty if there is none.
    first: int
    step: int
    weight: float


class _DerivativeTerms(NamedTuple):
    """The vectors, (dim,), in the formula for dz."""

    mean: Array
    scale: Array
    level: Array
    along: Array
    repair: Array


def rectified_norm(
    inputs: Tensor,
    relu: RectifiedLinearComponent,
    norm: BatchNormComponent,
    mask: Tensor | None,
    bypass: Piece | None,
    bypass_weight: float,
) -> Tensor:
    """Return `norm(relu(inputs)) * mask + bypass_weight * bypass`, as computed in training.

    `inputs` and the result are (frames, sequences, dim), and `mask` is (sequences, dim). The
    statistics that `relu` and `norm` keep are updated, as if each had been called.
    """
    mask = inputs.new_ones(1, inputs.shape[2]) if mask is None else mask.to(inputs.dtype)
    layer = _Layer(
        relu=relu,
        norm=norm,
        mask=_as_array(mask),
        bypass_frames=range(len(bypass.source))[bypass.frames] if bypass else range(0),
        bypass_weight=bypass_weight,
        is_trained=torch.is_grad_enabled() and inputs.requires_grad,
    )
    apply: Any = _RectifiedNorm.apply
    output: Tensor = apply(layer, inputs.contiguous(), bypass.source if bypass else None)
    return output


class _RectifiedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: _Layer, inputs: Tensor, bypass: Tensor | None) -> Tensor:
        z = _as_array(inputs)
        frames, sequences, dim = z.shape
        rows = frames * sequences
        options = layer.norm.options
        block_dim = options.block_dim

        sums = _activation_sums(z.reshape(rows, dim))
        with np.errstate(all="ignore"):  # The optimizer reports what is not finite.
            mean, mean_square = _pool_blocks(sums[:2] / rows, block_dim)
            variance = np.maximum(mean_square - mean**2, 0)
            precision = 1 / (variance + options.epsilon)
            scale = options.target_rms * np.sqrt(precision)
            mean, variance, scale = np.array([mean, variance, scale], z.dtype)
            value_sums, _, slope_sums = sums.astype(z.dtype)

        layer.norm.add_statistics(
            torch.from_numpy(mean[:block_dim]),
            torch.from_numpy(variance[:block_dim]),
            rows * dim // block_dim,
        )
        ctx.repair = np.zeros(dim, z.dtype)
        if layer.is_trained and layer.relu.is_repaired:
            strength = layer.relu.repair_strength(
                rows, torch.from_numpy(value_sums), torch.from_numpy(slope_sums)
            )
            ctx.repair = _as_array(strength).astype(z.dtype)

        output = torch.empty_like(inputs)
        _write_output(z, mean, scale, layer.mask, _bypass_of(layer, bypass, z), output.numpy())

        ctx.save_for_backward(inputs)
        ctx.layer = layer
        ctx.mean = mean
        ctx.scale = scale
        ctx.precision = precision
        ctx.bypass_shape = None if bypass is None else tuple(bypass.shape)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[None, Tensor, Tensor | None]:
        layer: _Layer = ctx.layer
        (inputs,) = ctx.saved_tensors
        z = _as_array(inputs)
        dy = _as_array(d_output)
        frames, sequences, dim = z.shape
        rows = frames * sequences

        sums = _derivative_sums(z.reshape(rows, dim), dy.reshape(rows, dim), ctx.mean, layer.mask)
        with np.errstate(all="ignore"):
            level, covariance = _pool_blocks(sums / rows, layer.norm.options.block_dim)
            terms = _DerivativeTerms(
                mean=ctx.mean,
                scale=ctx.scale,
                level=level.astype(z.dtype),
                along=(covariance * ctx.precision).astype(z.dtype),
                repair=ctx.repair,
            )

        d_inputs = torch.empty_like(inputs)
        d_bypass = None
        _, _, bypass_needs_gradient = ctx.needs_input_grad
        if bypass_needs_gradient:
            d_bypass = zeros_outside(layer.bypass_frames, ctx.bypass_shape, inputs)
        _write_derivatives(
            z, dy, terms, layer.mask, d_inputs.numpy(), _bypass_of(layer, d_bypass, z)
        )
        return None, d_inputs, d_bypass


def _as_array(tensor: Tensor) -> Array:
    """Return a contiguous array, which shares the tensor's memory if that is contiguous."""
    return tensor.detach().contiguous().numpy()


def _bypass_of(layer: _Layer, tensor: Tensor | None, z: Array) -> _Bypass:
    """Describe the bypass to the loops, in the same types whether or not there is one."""
    return _Bypass(
        frames=z[:0] if tensor is None else _as_array(tensor),
        first=layer.bypass_frames.start,
        step=layer.bypass_frames.step,
        weight=z.dtype.type(layer.bypass_weight),
    )


def _pool_blocks(averages: Array, block_dim: int) -> Array:
    """Give each column of `averages`, (n, dim), the mean of those that share its statistics."""
    blocks = averages.reshape(len(averages), -1, block_dim)
    num_blocks = blocks.shape[1]
    return averages if num_blocks == 1 else np.tile(blocks.mean(1), num_blocks)


@compiled
def _activation_sums(z: Array) -> Array:
    """Return the sums of r, of its square and of its slope, (3, dim), over z, (rows, dim)."""
    rows, dim = z.shape
    totals = np.zeros((3, dim))
    subtotals = np.zeros((3, dim), z.dtype)
    values, squares, slopes = subtotals[0], subtotals[1], subtotals[2]
    zero = z.dtype.type(0)
    one = z.dtype.type(1)
    for row in range(rows):
        for unit in range(dim):
            r = zero if z[row, unit] < zero else z[row, unit]
            values[unit] += r
            squares[unit] += r * r
            slopes[unit] += one if r > zero else zero
        if row % _ROWS_SUMMED == 0 or row == rows - 1:
            _carry_over(subtotals, totals)
    return totals


@compiled
def _carry_over(subtotals: Array, totals: Array) -> None:
    """Add the subtotals to the totals, and set them to 0."""
    for row in range(len(subtotals)):
        for unit in range(subtotals.shape[1]):
            totals[row, unit] += subtotals[row, unit]
            subtotals[row, unit] = 0


@compiled
def _write_output(
    z: Array, mean: Array, scale: Array, mask: Array, bypass: _Bypass, y: Array
) -> None:
    frames, sequences, dim = z.shape
    added, first, step, weight = bypass
    zero = z.dtype.type(0)
    for frame in range(frames):
        bypass_frame = first + frame * step
        for sequence in range(sequences):
            mask_row = sequence % len(mask)
            for unit in range(dim):
                r = zero if z[frame, sequence, unit] < zero else z[frame, sequence, unit]
                value = (r - mean[unit]) * scale[unit] * mask[mask_row, unit]
                if len(added):
                    value += weight * added[bypass_frame, sequence, unit]
                y[frame, sequence, unit] = value


@compiled
def _derivative_sums(z: Array, dy: Array, mean: Array, mask: Array) -> Array:
    """Return the sums of g and of g * (r - mean), (2, dim), over z and dy, (rows, dim)."""
    rows, dim = z.shape
    totals = np.zeros((2, dim))
    subtotals = np.zeros((2, dim), z.dtype)
    derivatives, products = subtotals[0], subtotals[1]
    zero = z.dtype.type(0)
    for row in range(rows):
        mask_row = row % len(mask)
        for unit in range(dim):
            r = zero if z[row, unit] < zero else z[row, unit]
            g = dy[row, unit] * mask[mask_row, unit]
            derivatives[unit] += g
            products[unit] += g * (r - mean[unit])
        if row % _ROWS_SUMMED == 0 or row == rows - 1:
            _carry_over(subtotals, totals)
    return totals


@compiled
def _write_derivatives(
    z: Array, dy: Array, terms: _DerivativeTerms, mask: Array, dz: Array, d_bypass: _Bypass
) -> None:
    frames, sequences, dim = z.shape
    mean, scale, level, along, repair = terms
    d_added, first, step, weight = d_bypass
    zero = z.dtype.type(0)
    for frame in range(frames):
        bypass_frame = first + frame * step
        for sequence in range(sequences):
            mask_row = sequence % len(mask)
            for unit in range(dim):
                r = z[frame, sequence, unit]  # Where this is not r, dr is not used.
                g = dy[frame, sequence, unit] * mask[mask_row, unit]
                dr = scale[unit] * (g - level[unit] - along[unit] * (r - mean[unit]))
                dz[frame, sequence, unit] = (zero if r <= zero else dr) - repair[unit]
            if len(d_added):
                for unit in range(dim):
                    d_added[bypass_frame, sequence, unit] = weight * dy[frame, sequence, unit]
