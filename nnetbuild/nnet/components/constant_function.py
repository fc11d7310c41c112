"""Components that give one vector, which may be trained, whatever their input is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from nnetbuild.config.options import dimension
from nnetbuild.nnet.components.base import register
from nnetbuild.nnet.components.layout import Field, Kind, Presence
from nnetbuild.nnet.components.updatable import (
    IS_GRADIENT,
    LEARNING_RATE,
    LEARNING_RATE_FACTOR,
    MAX_CHANGE,
    FisherOptions,
    LearningOptions,
    NaturalGradientOptions,
    TrainedComponent,
    normal,
)
from nnetbuild.nnet.recorder import per_row
from nnetbuild.settings import setting

_FISHER = FisherOptions(rank=40, alpha=4.0)


@dataclass(kw_only=True)
class ConstantOptions(LearningOptions):
    """The options of a ConstantComponent."""

    output_dim: int = dimension()
    is_updatable: bool = setting(True, "Train the vector")
    use_natural_gradient: bool = setting(True, "False gives plain gradient descent")
    output_mean: float = setting(0.0, "Of the initial vector")
    output_stddev: float = setting(0.0, "Of the initial vector", at_least=0)


ConstantOptionsT = TypeVar("ConstantOptionsT", bound=ConstantOptions)

_VECTOR_FIELDS = (
    Field("Output", Kind.VECTOR, name="bias", shape=("output_dim",)),
    Field("IsUpdatable", Kind.BOOLEAN),
    Field("UseNaturalGradient", Kind.BOOLEAN),
)


class _Constant(TrainedComponent[ConstantOptionsT]):
    """Computes y = b, whether or not it takes an input."""

    bias: Tensor  # (output_dim,)

    def __init__(self, options: ConstantOptionsT, input_dim: int) -> None:
        super().__init__(options, input_dim, options.output_dim)
        declare = self.declare_parameter if options.is_updatable else self.declare_buffer
        declare("bias", options.output_dim)

    def initial_values(self) -> Mapping[str, Any]:
        options = self.options
        return {"bias": normal(self.bias.shape, options.output_mean, options.output_stddev)}

    def natural_gradient(self) -> NaturalGradientOptions | None:
        if not self.options.use_natural_gradient:
            return None
        return NaturalGradientOptions(input=_FISHER, output=None, from_rows=True)

    def forward(self, rows: Tensor) -> Tensor:
        # The empty sum gives the input a gradient of zero, so L2 still reaches the layers below.
        return per_row(self, "bias", rows) + rows[..., :0].sum(-1, keepdim=True)


@register
class ConstantComponent(_Constant[ConstantOptions]):
    """Gives the same vector of `output-dim` values at every frame, y = b.

    It reads no input, whatever its node names, so every frame of it can be computed.
    """

    options_type = ConstantOptions
    layout = (
        LEARNING_RATE_FACTOR,
        IS_GRADIENT,
        MAX_CHANGE,
        # Kaldi writes this one but cannot read it back, so it goes in a comment line.
        Field("L2Regularize", Kind.REAL, Presence.OBSOLETE, name="l2_regularize"),
        LEARNING_RATE,
        *_VECTOR_FIELDS,
    )
    examples = ("output-dim=6 output-stddev=1 max-change=0.75",)

    def __init__(self, options: ConstantOptions) -> None:
        super().__init__(options, input_dim=0)

    def extension_options(self) -> Mapping[str, object]:
        return _without_zeros(l2_regularize=self.options.l2_regularize)


@dataclass(kw_only=True)
class ConstantFunctionOptions(ConstantOptions):
    """The options of a ConstantFunctionComponent."""

    input_dim: int = dimension()


@register
class ConstantFunctionComponent(_Constant[ConstantFunctionOptions]):
    """Gives the same vector for every input row, y = b, such as the trained start of a recurrence.

    b has `output-dim` values. The input's `input-dim` values are ignored, but it must exist.
    """

    options_type = ConstantFunctionOptions
    layout = (
        LEARNING_RATE_FACTOR,
        IS_GRADIENT,
        # Kaldi writes these two but cannot read them back, so they go in a comment line.
        Field("MaxChange", Kind.REAL, Presence.OBSOLETE, name="max_change"),
        Field("L2Regularize", Kind.REAL, Presence.OBSOLETE, name="l2_regularize"),
        Field("LearningRate", Kind.REAL, Presence.NEWER),
        Field("InputDim", Kind.INTEGER),
        *_VECTOR_FIELDS,
    )
    examples = (
        "input-dim=3 output-dim=6 output-stddev=1",
        "input-dim=3 output-dim=4 output-mean=1 use-natural-gradient=false",
        "input-dim=3 output-dim=4 output-mean=1 is-updatable=false",
    )

    def __init__(self, options: ConstantFunctionOptions) -> None:
        super().__init__(options, options.input_dim)

    def extension_options(self) -> Mapping[str, object]:
        options = self.options
        return _without_zeros(max_change=options.max_change, l2_regularize=options.l2_regularize)


def _without_zeros(**options: float) -> dict[str, float]:
    return {name: value for name, value in options.items() if value}
