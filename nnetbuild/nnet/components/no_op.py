"""The identity, which gives a descriptor a name."""

from dataclasses import dataclass

from torch import Tensor

from nnetbuild.config.options import dimension
from nnetbuild.nnet.components.base import Component, register
from nnetbuild.nnet.components.layout import Field, Kind, Presence
from nnetbuild.nnet.components.nonlinear import STATISTICS_FIELDS
from nnetbuild.settings import setting


@dataclass(kw_only=True)
class NoOpOptions:
    """The options of `NoOpComponent`."""

    dim: int = dimension()
    backprop_scale: float = setting(1.0, "Multiplies the derivative")


@register
class NoOpComponent(Component[NoOpOptions]):
    """Passes its `dim` values on unchanged, which gives a descriptor such as a sum a node's name.

    The backward pass multiplies the derivative by `backprop-scale`.
    """

    options_type = NoOpOptions
    layout = (
        Field("Dim", Kind.INTEGER),
        # Kaldi's older files give it the statistics of a nonlinearity.
        *(Field(field.tag, field.kind, Presence.OBSOLETE) for field in STATISTICS_FIELDS),
        Field("BackpropScale", Kind.REAL, Presence.NEWER),
    )
    examples = ("dim=6",)

    def __init__(self, options: NoOpOptions) -> None:
        super().__init__(options, options.dim, options.dim)

    def forward(self, rows: Tensor) -> Tensor:
        scale = self.options.backprop_scale
        if scale == 1 or not rows.requires_grad:
            return rows
        # The difference is 0, but it carries the whole derivative.
        return rows.detach() + scale * (rows - rows.detach())

    def can_share(self, slice_dim: int) -> bool:
        return True
