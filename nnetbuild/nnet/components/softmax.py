"""Softmax and its logarithm."""

from dataclasses import dataclass

from torch import Tensor

from nnetbuild.config.options import dimension
from nnetbuild.nnet.components.base import Component, register
from nnetbuild.nnet.components.nonlinear import NONLINEAR_LAYOUT

SMALLEST_PROBABILITY = 1e-20


@dataclass(kw_only=True)
class SoftmaxOptions:
    """The options of `SoftmaxComponent` and `LogSoftmaxComponent`."""

    dim: int = dimension()


class _RowDistribution(Component[SoftmaxOptions]):
    """Turns each row into a distribution. Kaldi stores it as it does a nonlinearity."""

    options_type = SoftmaxOptions
    layout = NONLINEAR_LAYOUT
    examples = ("dim=6",)

    def __init__(self, options: SoftmaxOptions) -> None:
        super().__init__(options, options.dim, options.dim)


@register
class SoftmaxComponent(_RowDistribution):
    """Turns a row of `dim` scores into probabilities: `y[i] = exp(x[i]) / sum(exp(x))`.

    They are floored at 1e-20, so that their logarithms are finite.
    """

    def forward(self, rows: Tensor) -> Tensor:
        return rows.softmax(-1).clamp_min(SMALLEST_PROBABILITY)


@register
class LogSoftmaxComponent(_RowDistribution):
    """Turns a row of `dim` scores into log probabilities: `y[i] = x[i] - log(sum(exp(x)))`.

    It is the last component of a network that is trained with cross-entropy.
    """

    def forward(self, rows: Tensor) -> Tensor:
        return rows.log_softmax(-1)
