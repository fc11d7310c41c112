"""The identity, which gives a descriptor a name."""

from dataclasses import dataclass

from torch import Tensor

from nnetbuild.config.options import dimension
from nnetbuild.nnet.components.base import Component, register
from nnetbuild.nnet.components.layout import Field, Kind, Presence
from nnetbuild.nnet.components.nonlinear import NONLINEAR_LAYOUT
from nnetbuild.settings import setting


@dataclass(kw_only=True)
class NoOpOptions:
    dim: int = dimension()
    backprop_scale: float = setting(1.0, "Multiplies the derivative")


@register
class NoOpComponent(Component[NoOpOptions]):
    """Passes its input on unchanged."""

    options_type = NoOpOptions
    layout = (
        Field("Dim", Kind.INTEGER),
        # It was once a nonlinearity, with a nonlinearity's statistics.
        *(Field(old.tag, old.kind, Presence.OBSOLETE) for old in NONLINEAR_LAYOUT[2:]),
        Field("BackpropScale", Kind.REAL, Presence.NEWER),
    )
    examples = ("dim=6",)

    def __init__(self, options: NoOpOptions) -> None:
        super().__init__(options, options.dim, options.dim)

    def forward(self, rows: Tensor) -> Tensor:
        scale = self.options.backprop_scale
        if scale == 1 or not rows.requires_grad:
            return rows
        return rows.detach() + scale * (rows - rows.detach())

    def can_share(self, slice_dim: int) -> bool:
        return True
