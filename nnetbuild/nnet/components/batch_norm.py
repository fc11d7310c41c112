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
    dim: int = dimension()
    block_dim: int = dimension(0, doc="Units this far apart share statistics: the filter count")
    epsilon: float = setting(0.001, "Added to the variance", above=0)
    target_rms: float = setting(1.0, above=0)
    test_mode: bool = setting(False, "Use the stored statistics even in training")

    def __post_init__(self) -> None:
        self.block_dim = block_size(self.block_dim, self.dim)


@register
class BatchNormComponent(Component[BatchNormOptions]):
    """Gives each unit zero mean and a fixed variance.

    Training uses the minibatch's statistics and evaluation the stored ones.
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

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, options: BatchNormOptions) -> None:
        super().__init__(options, options.dim, options.dim)
        self.stats_scale = 0.8  # What remains of the stored count after each minibatch.
        self.declare_buffer("mean", options.block_dim)
        self.declare_buffer("variance", options.block_dim)
        self.declare_buffer("count", dtype=torch.float64)

    def forward(self, rows: Tensor) -> Tensor:
        options = self.options
        if options.test_mode or not self.training:
            return self._with_stored_statistics(rows)
        units = rows.to(self.mean.dtype).reshape(-1, options.block_dim)
        scale = None if options.target_rms == 1 else torch.full_like(self.mean, options.target_rms)
        output, mean, inverse_deviation = torch.native_batch_norm(
            units, scale, None, None, None, True, 0.0, options.epsilon
        )
        variance = (inverse_deviation.detach() ** -2 - options.epsilon).clamp_min(0)
        self.remember(mean.detach(), variance, len(units))
        return output.view(rows.shape)

    def can_share(self, slice_dim: int) -> bool:
        return slice_dim % self.options.block_dim == 0

    def forward_shared(self, slices: Tensor, overlap: Overlap) -> Tensor:
        # A frame counts once for every window that holds it, as it would unshared.
        options = self.options
        if options.test_mode or not self.training:
            return self._with_stored_statistics(slices)
        frames, uses = slices.to(self.mean.dtype), overlap.uses.sum(0)
        count = overlap.windows * slices.shape[1] * self.input_dim // options.block_dim
        apply: Any = _WeightedBatchNorm.apply
        results: tuple[Tensor, ...] = apply(frames, uses.to(frames.dtype) / count, options)
        output, mean, variance = results
        self.remember(mean, variance, count)
        return output

    def stored_transform(self) -> tuple[Tensor, Tensor]:
        """The scale and then the offset that evaluation applies to a block."""
        variance = torch.where(self.count > 0, self.variance.clamp_min(0), 1.0)
        scale = self.options.target_rms * (variance + self.options.epsilon).rsqrt()
        return scale, -self.mean * scale

    def _with_stored_statistics(self, rows: Tensor) -> Tensor:
        scale, offset = (_tile(vector, rows) for vector in self.stored_transform())
        return torch.addcmul(offset, rows.to(scale.dtype), scale)

    def remember(self, mean: Tensor, variance: Tensor, count: int) -> None:
        """Add a minibatch of `count` rows to the stored statistics."""
        total = self.count + count
        mean, variance, share = (own.to(self.mean.dtype) for own in (mean, variance, count / total))
        shift = mean - self.mean
        pooled = torch.addcmul(self.variance, shift, shift * share).lerp_(variance, share)
        usable = pooled.isfinite().all()  # One bad minibatch must not spoil the model.
        torch.where(usable, self.mean.lerp(mean, share), self.mean, out=self.mean)
        torch.where(usable, pooled, self.variance, out=self.variance)
        torch.where(usable, total * self.stats_scale, self.count, out=self.count)


def _tile(by_unit: Tensor, frames: Tensor) -> Tensor:
    count = frames.shape[-1] // len(by_unit)
    return by_unit.repeat(count) if count > 1 else by_unit


def _fold(by_column: Tensor, block_dim: int) -> Tensor:
    return by_column.reshape(-1, block_dim).sum(0)


class _WeightedBatchNorm(torch.autograd.Function):
    """Normalizes (frames, rows, dim), where each value of frame t has the weight w[t]."""

    @staticmethod
    def forward(
        ctx: Any, frames: Tensor, weights: Tensor, options: BatchNormOptions
    ) -> tuple[Tensor, Tensor, Tensor]:
        def average(values: Tensor) -> Tensor:
            return _fold((weights[:, None] * values.sum(1)).sum(0), options.block_dim)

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

        def correction(values: Tensor) -> Tensor:
            total = _fold(values.sum((0, 1)), ctx.options.block_dim)
            factor: Tensor = -weights[:, None, None] * (scale * _tile(total, output))
            return factor

        gradient = torch.addcmul(correction(derivative), derivative, scale)
        gradient.addcmul_(output, correction(derivative * output) / ctx.options.target_rms**2)
        return gradient, None, None
