"""One vector, whatever the input."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from nnetbuild.config.options import dimension
from nnetbuild.nnet.components.base import register
from nnetbuild.nnet.components.layout import Field, Kind, Presence
from nnetbuild.nnet.components.updatable import (
    UPDATABLE_HEADER,
    FisherOptions,
    LearningOptions,
    NaturalGradientOptions,
    TrainedComponent,
    normal,
)
from nnetbuild.nnet.recorder import per_row
from nnetbuild.settings import setting


@dataclass(kw_only=True)
class ConstantOptions(LearningOptions):
    output_dim: int = dimension()
    is_updatable: bool = setting(True)
    use_natural_gradient: bool = setting(True)
    output_mean: float = setting(0.0)
    output_stddev: float = setting(0.0, at_least=0)


ConstantOptionsT = TypeVar("ConstantOptionsT", bound=ConstantOptions)

_FIELDS = (
    Field("Output", Kind.VECTOR, name="bias", shape=("output_dim",)),
    Field("IsUpdatable", Kind.BOOLEAN),
    Field("UseNaturalGradient", Kind.BOOLEAN),
)


class _Constant(TrainedComponent[ConstantOptionsT]):
    bias: Tensor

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
        return NaturalGradientOptions(FisherOptions(rank=40, alpha=4.0), None, from_rows=True)

    def forward(self, rows: Tensor) -> Tensor:
        # The empty sum gives the input a gradient of zero, so L2 still reaches the layers below.
        return per_row(self, "bias", rows) + rows[..., :0].sum(-1, keepdim=True)


@register
class ConstantComponent(_Constant[ConstantOptions]):
    """Gives the same vector at every frame, and reads no input."""

    options_type = ConstantOptions
    layout = (
        *UPDATABLE_HEADER[:3],
        Field("L2Regularize", Kind.REAL, Presence.OBSOLETE, name="l2_regularize"),
        UPDATABLE_HEADER[4],
        *_FIELDS,
    )
    examples = ("output-dim=6 output-stddev=1 max-change=0.75",)

    def __init__(self, options: ConstantOptions) -> None:
        super().__init__(options, 0)

    def extension_options(self) -> Mapping[str, object]:
        """Kaldi writes this one but cannot read it back."""
        return {"l2_regularize": self.options.l2_regularize} if self.options.l2_regularize else {}


@dataclass(kw_only=True)
class ConstantFunctionOptions(ConstantOptions):
    input_dim: int = dimension()


@register
class ConstantFunctionComponent(_Constant[ConstantFunctionOptions]):
    """Gives the same vector for every input row, such as the trained start of a recurrence."""

    options_type = ConstantFunctionOptions
    layout = (
        *UPDATABLE_HEADER[:2],
        # Kaldi writes these two but cannot read them back, so they go in a comment line.
        Field("MaxChange", Kind.REAL, Presence.OBSOLETE, name="max_change"),
        Field("L2Regularize", Kind.REAL, Presence.OBSOLETE, name="l2_regularize"),
        Field("LearningRate", Kind.REAL, Presence.NEWER),
        Field("InputDim", Kind.INTEGER),
        *_FIELDS,
    )
    examples = (
        "input-dim=3 output-dim=6 output-stddev=1",
        "input-dim=3 output-dim=4 output-mean=1 use-natural-gradient=false",
        "input-dim=3 output-dim=4 output-mean=1 is-updatable=false",
    )

    def __init__(self, options: ConstantFunctionOptions) -> None:
        super().__init__(options, options.input_dim)

    def extension_options(self) -> Mapping[str, object]:
        names = "max_change", "l2_regularize"
        return {name: value for name in names if (value := getattr(self.options, name))}
