"""Means and standard deviations over long stretches of frames, in two stages."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from nnetbuild.config.limits import MAX_MODULUS
from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import Component, Pooling, register
from nnetbuild.nnet.components.layout import Field, Kind
from nnetbuild.settings import setting


def _range_sums(frames: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """Differences of a running sum, which needs double precision."""
    running = functional.pad(frames.cumsum(0, dtype=torch.float64), (0, 0, 0, 0, 1, 0))
    return running.index_select(0, ends) - running.index_select(0, starts)


@dataclass(kw_only=True)
class ExtractionOptions:
    input_dim: int = dimension()
    input_period: int = dimension(1, doc="Frames between the inputs", at_most=MAX_MODULUS)
    output_period: int = dimension(1, doc="Frames that each output sums", at_most=MAX_MODULUS)
    include_variance: bool = setting(True)

    def __post_init__(self) -> None:
        if self.output_period % self.input_period:
            raise InputError(f"input-period={self.input_period} must divide output-period")


@register
class StatisticsExtractionComponent(Component[ExtractionOptions]):
    """The count, sum and sum of squares of each short block of frames."""

    options_type = ExtractionOptions
    layout = (
        Field("InputDim", Kind.INTEGER),
        Field("InputPeriod", Kind.INTEGER),
        Field("OutputPeriod", Kind.INTEGER),
        Field("IncludeVarinance", Kind.BOOLEAN, name="include_variance"),  # Kaldi's spelling.
    )
    examples = ("input-dim=3", "input-dim=3 include-variance=false")

    def __init__(self, options: ExtractionOptions) -> None:
        moments = 2 if options.include_variance else 1
        super().__init__(options, options.input_dim, 1 + moments * options.input_dim)

    def pooling(self) -> Pooling:
        period = self.options.output_period
        return Pooling(range(0, period, self.options.input_period), period, strict=False)

    def forward_pooled(self, frames: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        powers = [torch.ones_like(frames[..., :1]), frames]
        if self.options.include_variance:
            powers.append(frames.square())
        return _range_sums(torch.cat(powers, dim=-1), starts, ends).to(frames.dtype)


@dataclass(kw_only=True)
class StatisticsPoolingOptions:
    input_dim: int = dimension(at_least=2)
    input_period: int = dimension(1, doc="Read the output through Round()", at_most=MAX_MODULUS)
    left_context: int = dimension(at_least=0, doc="Only frames that exist are pooled")
    right_context: int = dimension(at_least=0)
    num_log_count_features: int = dimension(0, at_least=0, doc="Copies of the log count, put first")
    output_stddevs: bool = setting(False)
    variance_floor: float = setting(1e-10, above=0)

    def __post_init__(self) -> None:
        if self.left_context % self.input_period or self.right_context % self.input_period:
            raise InputError(f"input-period={self.input_period} must divide both contexts")
        if self.output_stddevs and self.input_dim % 2 == 0:
            raise InputError("output-stddevs needs an input with include-variance=true")


@register
class StatisticsPoolingComponent(Component[StatisticsPoolingOptions]):
    """The mean, and perhaps the standard deviation, from a window of extracted statistics."""

    options_type = StatisticsPoolingOptions
    layout = (
        Field("InputDim", Kind.INTEGER),
        Field("InputPeriod", Kind.INTEGER),
        Field("LeftContext", Kind.INTEGER),
        Field("RightContext", Kind.INTEGER),
        Field("NumLogCountFeatures", Kind.INTEGER),
        Field("OutputStddevs", Kind.BOOLEAN),
        Field("VarianceFloor", Kind.REAL),
    )
    examples = ("input-dim=7 left-context=2 right-context=3",)

    def __init__(self, options: StatisticsPoolingOptions) -> None:
        output_dim = options.input_dim - 1 + options.num_log_count_features
        super().__init__(options, options.input_dim, output_dim)

    def pooling(self) -> Pooling:
        options, period = self.options, self.options.input_period
        offsets = range(-options.left_context, options.right_context + 1, period)
        return Pooling(offsets, period, strict=True)

    def forward_pooled(self, frames: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        options, sums = self.options, _range_sums(frames, starts, ends)
        counts = sums[..., :1].to(frames.dtype)
        # In the precision that the squares had, so that a single frame's variance is exactly 0.
        columns = [(sums[..., 1:] / counts).to(frames.dtype)]
        if options.output_stddevs:
            mean, squares = columns[0].chunk(2, dim=-1)
            columns = [mean, (squares - mean.square()).clamp_min(options.variance_floor).sqrt()]
        if options.num_log_count_features:
            columns.insert(0, counts.log().expand(-1, -1, options.num_log_count_features))
        return torch.cat(columns, dim=-1)
