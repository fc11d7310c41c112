"""Softmax and its logarithm."""

from dataclasses import dataclass

from torch import Tensor

from nnetbuild.config.options import dimension
from nnetbuild.nnet.components.base import Component, register
from nnetbuild.nnet.components.nonlinear import NONLINEAR_LAYOUT


@dataclass(kw_only=True)
class SoftmaxOptions:
    dim: int = dimension()


class _RowDistribution(Component[SoftmaxOptions]):
    options_type = SoftmaxOptions
    layout = NONLINEAR_LAYOUT
    examples = ("dim=6",)

    def __init__(self, options: SoftmaxOptions) -> None:
        super().__init__(options, options.dim, options.dim)


@register
class SoftmaxComponent(_RowDistribution):
    """Probabilities, floored at 1e-20 so that their logarithm is finite."""

    def forward(self, rows: Tensor) -> Tensor:
        return rows.softmax(-1).clamp_min(1e-20)


@register
class LogSoftmaxComponent(_RowDistribution):
    """Log probabilities: the last layer for cross-entropy."""

    def forward(self, rows: Tensor) -> Tensor:
        return rows.log_softmax(-1)
