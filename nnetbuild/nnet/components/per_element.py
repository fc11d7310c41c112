"""Components with a trained factor or offset for each dimension."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from nnetbuild.config.options import VectorFile, dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import agreed_size, block_size, register
from nnetbuild.nnet.components.layout import Field, Kind, Presence, Record
from nnetbuild.nnet.components.updatable import (
    OLD_IS_GRADIENT,
    UPDATABLE_HEADER,
    FisherOptions,
    LearningOptions,
    NaturalGradientOptions,
    ParameterBlock,
    TrainedComponent,
    normal,
)
from nnetbuild.nnet.recorder import per_row
from nnetbuild.settings import setting

_FACTORS = Field("Params", Kind.VECTOR, name="weight", shape=("dim",))
_BLOCK_DOC = "Dimensions this far apart share their parameters. Default: dim"
_SMALLEST_SCALE = 1e-4
_FIXED_ALPHA = 4.0  # Natural gradient's smoothing, where Kaldi has no option for it.


@dataclass(kw_only=True)
class _VectorOptions(LearningOptions):
    """How a trained vector starts: from a file, or from a normal distribution."""

    dim: int = dimension(0, doc="Required without vector")
    vector: VectorFile | None = setting(None, "File of initial values", aliases=("scales",))
    param_mean: float | None = setting(None, "Default: 1 for factors, 0 for offsets")
    param_stddev: float | None = setting(None, "Default: 0", at_least=0)

    def __post_init__(self) -> None:
        if self.vector is None and not self.dim:
            raise InputError("add the missing option dim=, or give vector=")
        if self.vector is not None and (self.param_mean, self.param_stddev) != (None, None):
            raise InputError("param-mean and param-stddev have no effect with a file; drop them")

    def initial_vector(self, size: int, default_mean: float) -> Any:
        """Return the vector of the file, or else `size` random values."""
        if self.vector is not None:
            return self.vector
        mean = default_mean if self.param_mean is None else self.param_mean
        return normal([size], mean, self.param_stddev or 0)


@dataclass(kw_only=True)
class ScaleOptions(_VectorOptions):
    """The options of `PerElementScaleComponent`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.vector is not None:
            self.dim = agreed_size("dim", self.dim, len(self.vector), "vector")


ScaleOptionsT = TypeVar("ScaleOptionsT", bound=ScaleOptions)


class _Scale(TrainedComponent[ScaleOptionsT]):
    """Multiplies each row, value by value, by the trained vector `weight`."""

    weight: Tensor

    def __init__(self, options: ScaleOptionsT) -> None:
        super().__init__(options, options.dim, options.dim)
        self.declare_parameter("weight", options.dim)

    def initial_values(self) -> Mapping[str, Any]:
        return {"weight": self.options.initial_vector(self.input_dim, default_mean=1.0)}

    def forward(self, rows: Tensor) -> Tensor:
        return rows * per_row(self, "weight", rows)


@register
class PerElementScaleComponent(_Scale[ScaleOptions]):
    """Multiplies each of `dim` values by a trained factor: `y[i] = w[i] * x[i]`.

    The factors are trained by plain gradient descent.
    """

    options_type = ScaleOptions
    layout = (*UPDATABLE_HEADER, _FACTORS, OLD_IS_GRADIENT)
    examples = ("dim=6", "dim=6 param-mean=0.5 param-stddev=1 max-change=0.01")


@dataclass(kw_only=True)
class NaturalGradientScaleOptions(ScaleOptions):
    """The options of `NaturalGradientPerElementScaleComponent`."""

    rank: int = setting(8, at_least=1)
    update_period: int = setting(10, "Steps between updates of the Fisher estimate", at_least=1)
    num_samples_history: float = setting(2000.0, "Rows that the estimate remembers", above=0)
    alpha: float = setting(4.0, "Smoothing of the estimate toward the identity", at_least=0)


@register
class NaturalGradientPerElementScaleComponent(_Scale[NaturalGradientScaleOptions]):
    """Multiplies each of `dim` values by a trained factor: `y[i] = w[i] * x[i]`.

    The factors are trained with natural gradient. An LSTM that is built from simple components
    uses this one for its peepholes.
    """

    options_type = NaturalGradientScaleOptions
    layout = (
        *UPDATABLE_HEADER,
        _FACTORS,
        Field("IsGradient", Kind.BOOLEAN, default=False),
        Field("Rank", Kind.INTEGER),
        Field("UpdatePeriod", Kind.INTEGER),
        Field("NumSamplesHistory", Kind.REAL),
        Field("Alpha", Kind.REAL),
        Field("MaxChangePerMinibatch", Kind.REAL, Presence.OBSOLETE),
    )
    examples = (
        "dim=12 param-mean=0 param-stddev=1 max-change=0.75",
        "dim=6 rank=2 update-period=2 num-samples-history=500 alpha=2 l2-regularize=0.01",
    )

    def natural_gradient(self) -> NaturalGradientOptions:
        options = self.options
        fisher = FisherOptions(
            rank=options.rank,
            alpha=options.alpha,
            update_period=options.update_period,
            samples_history=options.num_samples_history,
        )
        return NaturalGradientOptions(input=fisher, output=None, from_rows=True)


@dataclass(kw_only=True)
class OffsetOptions(_VectorOptions):
    """The options of `PerElementOffsetComponent`."""

    block_dim: int = dimension(0, doc=_BLOCK_DOC)
    use_natural_gradient: bool = setting(True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.vector is not None:
            self.block_dim = agreed_size("block-dim", self.block_dim, len(self.vector), "vector")
            self.dim = self.dim or self.block_dim
        self.block_dim = block_size(self.block_dim, self.dim)


@register
class PerElementOffsetComponent(TrainedComponent[OffsetOptions]):
    """Adds a trained offset to each of `dim` values: `y[i] = x[i] + b[i]`.

    With `block-dim`, there are only that many offsets, and every block of the row gets the same.
    """

    options_type = OffsetOptions
    layout = (
        *UPDATABLE_HEADER,
        Field("Offsets", Kind.VECTOR, name="bias", shape=("block_dim",)),
        OLD_IS_GRADIENT,
        Field("Dim", Kind.INTEGER, Presence.NEWER),
        Field("UseNaturalGradient", Kind.BOOLEAN, Presence.NEWER),
    )
    examples = (
        "dim=24 param-stddev=1",
        "dim=12 block-dim=4 param-mean=1",
        "dim=6 use-natural-gradient=false",
    )

    bias: Tensor

    def __init__(self, options: OffsetOptions) -> None:
        super().__init__(options, options.dim, options.dim)
        self.declare_parameter("bias", options.block_dim)

    def initial_values(self) -> Mapping[str, Any]:
        return {"bias": self.options.initial_vector(self.options.block_dim, default_mean=0.0)}

    def natural_gradient(self) -> NaturalGradientOptions | None:
        if not self.options.use_natural_gradient:
            return None
        fisher = FisherOptions(rank=20, alpha=_FIXED_ALPHA, update_period=4)
        return NaturalGradientOptions(input=fisher, output=None, from_rows=True)

    def forward(self, rows: Tensor) -> Tensor:
        blocks = torch.unflatten(rows, -1, (-1, self.options.block_dim))
        return (blocks + per_row(self, "bias", blocks)).flatten(-2)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        # Kaldi's older files have one block, and no <Dim>.
        return super().from_record({"dim": record["block_dim"]} | record)


@dataclass(kw_only=True)
class ScaleAndOffsetOptions(LearningOptions):
    """The options of `ScaleAndOffsetComponent`."""

    dim: int = dimension()
    block_dim: int = dimension(0, doc=_BLOCK_DOC)
    use_natural_gradient: bool = setting(True)
    rank: int = setting(20, at_least=1)

    def __post_init__(self) -> None:
        self.block_dim = block_size(self.block_dim, self.dim)


@register
class ScaleAndOffsetComponent(TrainedComponent[ScaleAndOffsetOptions]):
    """Gives each of `dim` values a trained factor and offset: `y[i] = w[i] * x[i] + b[i]`.

    The factors start at 1 and the offsets at 0. A factor that is nearer to 0 than 0.0001 acts as
    if it were that far away. With `block-dim`, every block of the row shares the same parameters.
    """

    options_type = ScaleAndOffsetOptions
    layout = (
        *UPDATABLE_HEADER,
        Field("Dim", Kind.INTEGER),
        Field("Scales", Kind.VECTOR, name="weight", shape=("block_dim",)),
        Field("Offsets", Kind.VECTOR, name="bias"),
        Field("UseNaturalGradient", Kind.BOOLEAN),
        Field("Rank", Kind.INTEGER),
    )
    examples = (
        "dim=24 max-change=0.75",
        "dim=12 block-dim=4 rank=2 l2-regularize=0.01",
        "dim=6 use-natural-gradient=false max-change=0.01",
    )

    weight: Tensor
    bias: Tensor

    def __init__(self, options: ScaleAndOffsetOptions) -> None:
        super().__init__(options, options.dim, options.dim)
        self.declare_parameter("weight", options.block_dim)
        self.declare_parameter("bias", options.block_dim)

    def initial_values(self) -> Mapping[str, Any]:
        return {"weight": torch.ones(self.options.block_dim)}

    def natural_gradient(self) -> NaturalGradientOptions | None:
        if not self.options.use_natural_gradient:
            return None
        # Kaldi sets a period of 4 but does not store it, so it always trains with 1.
        fisher = FisherOptions(rank=self.options.rank, alpha=_FIXED_ALPHA, update_period=1)
        return NaturalGradientOptions(input=fisher, output=None, from_rows=True)

    def parameter_blocks(self) -> list[ParameterBlock]:
        return [ParameterBlock((name,), self.natural_gradient()) for name in ("weight", "bias")]

    def forward(self, rows: Tensor) -> Tensor:
        blocks = torch.unflatten(rows, -1, (-1, self.options.block_dim))
        # Kaldi keeps factors away from zero, without letting that stop their gradient.
        scales = self.weight.detach()
        corrections = scales.abs().clamp_min(_SMALLEST_SCALE).copysign(scales) - scales
        bias = per_row(self, "bias", blocks)
        weight = per_row(self, "weight", blocks)
        output = torch.addcmul(bias, blocks, weight)
        return output.addcmul_(blocks, corrections).flatten(-2)
