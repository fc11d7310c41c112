"""Means and standard deviations over long stretches of frames, in two stages.

Extraction sums short blocks of frames, and pooling sums a window of those blocks.
"""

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
    """Return the sum of each `frames[starts[i]:ends[i]]`, (ranges, sequences, dim), as doubles.

    They are differences of a running sum, which would lose its digits in single precision.
    """
    running = frames.cumsum(0, dtype=torch.float64)
    running = functional.pad(running, (0, 0, 0, 0, 1, 0))  # Row t is the sum before frame t.
    return running.index_select(0, ends) - running.index_select(0, starts)


@dataclass(kw_only=True)
class ExtractionOptions:
    """The options of `StatisticsExtractionComponent`."""

    input_dim: int = dimension()
    input_period: int = dimension(1, doc="Frames between the inputs", at_most=MAX_MODULUS)
    output_period: int = dimension(1, doc="Frames that each output sums", at_most=MAX_MODULUS)
    include_variance: bool = setting(True)

    def __post_init__(self) -> None:
        if self.output_period % self.input_period:
            raise InputError(f"input-period={self.input_period} must divide output-period")


@register
class StatisticsExtractionComponent(Component[ExtractionOptions]):
    """Sums each block of `output-period` frames, for a `StatisticsPoolingComponent` to read.

    An output row holds the number of frames, their sum, and the sum of their squares:
    `1 + 2 * input-dim` values. With `include-variance=false`, the squares are left out.
    """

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
        offsets = range(0, period, self.options.input_period)
        return Pooling(offsets, period, strict=False)

    def forward(self, frames: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        powers = [torch.ones_like(frames[..., :1]), frames]
        if self.options.include_variance:
            powers.append(frames.square())
        return _range_sums(torch.cat(powers, dim=-1), starts, ends).to(frames.dtype)


@dataclass(kw_only=True)
class StatisticsPoolingOptions:
    """The options of `StatisticsPoolingComponent`."""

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
    """Gives the mean over a window of frames, from the sums of a `StatisticsExtractionComponent`.

    The window reaches from t - `left-context` to t + `right-context`. An output row holds
    `num-log-count-features` copies of the log of the number of frames, and then the other
    `input-dim - 1` sums, each divided by that number. With `output-stddevs=true`, the mean squares
    among them become standard deviations, `sqrt(max(mean(x^2) - mean(x)^2, variance-floor))`.
    """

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
        options = self.options
        period = options.input_period
        offsets = range(-options.left_context, options.right_context + 1, period)
        return Pooling(offsets, period, strict=True)

    def forward(self, frames: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        options = self.options
        sums = _range_sums(frames, starts, ends)
        counts = sums[..., :1].to(frames.dtype)
        # In the precision that the squares had, so that a single frame's variance is exactly 0.
        moments = (sums[..., 1:] / counts).to(frames.dtype)
        columns = [moments]
        if options.output_stddevs:
            mean, mean_square = moments.chunk(2, dim=-1)
            variance = (mean_square - mean.square()).clamp_min(options.variance_floor)
            columns = [mean, variance.sqrt()]
        if options.num_log_count_features:
            columns.insert(0, counts.log().expand(-1, -1, options.num_log_count_features))
        return torch.cat(columns, dim=-1)
