"""Batch normalization, with no learned scale or offset."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nnetbuild.config.options import dimension
from nnetbuild.nnet.components.base import Component, Overlap, block_size, register
from nnetbuild.nnet.components.layout import Field, Kind
from nnetbuild.settings import setting


@dataclass(kw_only=True)
class BatchNormOptions:
    """The options of a BatchNormComponent."""

    dim: int = dimension()
    block_dim: int = dimension(0, doc="Units this far apart share statistics: the filter count")
    epsilon: float = setting(0.001, "Added to the variance", above=0)
    target_rms: float = setting(1.0, "The standard deviation of the output", above=0)
    test_mode: bool = setting(False, "Use the stored statistics even in training")

    def __post_init__(self) -> None:
        self.block_dim = block_size(self.block_dim, self.dim)


@register
class BatchNormComponent(Component[BatchNormOptions]):
    """Gives each of `dim` values zero mean and a fixed variance. It has no trained parameters.

        y = target-rms (x - mean) / sqrt(variance + epsilon)

    Training takes the mean and the variance over all rows of the minibatch, and adds them to a
    stored running average, which evaluation uses. With `block-dim`, a row is a number of blocks of
    that size, which share one set of statistics.
    """

    options_type = BatchNormOptions
    layout = (
        Field("Dim", Kind.INTEGER),
        Field("BlockDim", Kind.INTEGER),
        Field("Epsilon", Kind.REAL),
        Field("TargetRms", Kind.REAL),
        Field("TestMode", Kind.BOOLEAN),
        Field("Count", Kind.DOUBLE),
        Field("StatsMean", Kind.VECTOR, name="mean"),
        Field("StatsVar", Kind.VECTOR, name="variance"),
    )
    examples = ("dim=6", "dim=6 block-dim=2 target-rms=0.5 epsilon=0.01")

    mean: Tensor  # (block_dim,)
    variance: Tensor  # (block_dim,)
    count: Tensor  # The weight of those statistics, in blocks.

    def __init__(self, options: BatchNormOptions) -> None:
        super().__init__(options, options.dim, options.dim)
        self.stats_scale = 0.8  # What remains of the stored count after each minibatch.
        self.declare_buffer("mean", options.block_dim)
        self.declare_buffer("variance", options.block_dim)
        self.declare_buffer("count", dtype=torch.float64)

    @property
    def _uses_stored_statistics(self) -> bool:
        return self.options.test_mode or not self.training

    def forward(self, rows: Tensor) -> Tensor:
        if self._uses_stored_statistics:
            return self.with_stored_statistics(rows)
        options = self.options
        blocks = rows.to(self.mean.dtype).reshape(-1, options.block_dim)
        scale = None if options.target_rms == 1 else torch.full_like(self.mean, options.target_rms)
        output, mean, inverse_deviation = torch.native_batch_norm(
            blocks,
            weight=scale,
            bias=None,
            running_mean=None,
            running_var=None,
            training=True,
            momentum=0.0,
            eps=options.epsilon,
        )
        variance = (inverse_deviation.detach() ** -2 - options.epsilon).clamp_min(0)
        self.add_statistics(mean.detach(), variance, len(blocks))
        return output.view(rows.shape)

    def can_share(self, slice_dim: int) -> bool:
        return slice_dim % self.options.block_dim == 0

    def forward_shared(self, slices: Tensor, overlap: Overlap) -> Tensor:
        if self._uses_stored_statistics:
            return self.with_stored_statistics(slices)
        frames = slices.to(self.mean.dtype)
        # A frame counts once for every window that holds it, as it would unshared.
        num_blocks = overlap.windows * slices.shape[1] * self.input_dim // self.options.block_dim
        weights = overlap.uses.sum(0).to(frames.dtype) / num_blocks
        apply: Any = _WeightedBatchNorm.apply
        results: tuple[Tensor, Tensor, Tensor] = apply(frames, weights, self.options)
        output, mean, variance = results
        self.add_statistics(mean, variance, num_blocks)
        return output

    def stored_transform(self) -> tuple[Tensor, Tensor]:
        """Return the scale and the offset, each (block_dim,), that evaluation applies to a block.

        Until there are statistics, the variance is taken as 1.
        """
        variance = torch.where(self.count > 0, self.variance.clamp_min(0), 1.0)
        scale = self.options.target_rms * (variance + self.options.epsilon).rsqrt()
        return scale, -self.mean * scale

    def with_stored_statistics(self, rows: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the rows as they are normalized in evaluation, in `out` if that is given."""
        scale, offset = self.stored_transform()
        return torch.addcmul(_tile(offset, rows), rows.to(scale.dtype), _tile(scale, rows), out=out)

    def add_statistics(self, mean: Tensor, variance: Tensor, count: int) -> None:
        """Add the mean and variance, each (block_dim,), of `count` blocks to the stored ones."""
        dtype = self.mean.dtype
        mean = mean.to(dtype)
        total = self.count + count
        share = (count / total).to(dtype)
        shift = mean - self.mean
        # The variance of the union is (1 - share) (stored + share shift^2) + share variance.
        pooled = torch.addcmul(self.variance, shift, shift * share).lerp_(variance.to(dtype), share)
        # One bad minibatch must not spoil the model. An `if` here would wait for the GPU.
        usable = pooled.isfinite().all()
        torch.where(usable, self.mean.lerp(mean, share), self.mean, out=self.mean)
        torch.where(usable, pooled, self.variance, out=self.variance)
        torch.where(usable, total * self.stats_scale, self.count, out=self.count)


def _tile(block: Tensor, rows: Tensor) -> Tensor:
    """Repeat a vector of shape (block_dim,) until it is as wide as `rows`."""
    num_blocks = rows.shape[-1] // len(block)
    return block.repeat(num_blocks) if num_blocks > 1 else block


def _sum_blocks(row: Tensor, block_dim: int) -> Tensor:
    """Return the sum, (block_dim,), of the blocks of one row."""
    return row.reshape(-1, block_dim).sum(0)


class _WeightedBatchNorm(torch.autograd.Function):
    """Normalizes (frames, sequences, dim), where each block of frame t has the weight w[t].

    The weights of all blocks sum to 1. It gives the output y, the mean and the variance.
    """

    @staticmethod
    def forward(
        ctx: Any, frames: Tensor, weights: Tensor, options: BatchNormOptions
    ) -> tuple[Tensor, Tensor, Tensor]:
        def average(values: Tensor) -> Tensor:
            return _sum_blocks((weights[:, None] * values.sum(1)).sum(0), options.block_dim)

        mean = average(frames)
        output = frames - _tile(mean, frames)
        variance = average(output.square())
        scale = _tile(options.target_rms * (variance + options.epsilon).rsqrt(), frames)
        output *= scale
        ctx.options = options
        ctx.save_for_backward(output, weights, scale)
        ctx.mark_non_differentiable(mean, variance)
        return output, mean, variance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, derivative: Tensor, *_: Tensor) -> tuple[Tensor, None, None]:
        # dx = scale * (dy - w * (sum(dy) + y * sum(dy * y) / target_rms^2))
        output, weights, scale = ctx.saved_tensors
        options: BatchNormOptions = ctx.options

        def correction(values: Tensor) -> Tensor:
            """Return -w * scale * sum(values), of shape (frames, 1, dim)."""
            total = _sum_blocks(values.sum((0, 1)), options.block_dim)
            term: Tensor = -weights[:, None, None] * (scale * _tile(total, output))
            return term

        d_frames = torch.addcmul(correction(derivative), derivative, scale)
        d_frames.addcmul_(output, correction(derivative * output) / options.target_rms**2)
        return d_frames, None, None
