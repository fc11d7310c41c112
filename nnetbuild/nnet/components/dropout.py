"""Dropout in Kaldi's form, which scales at test time and not in training."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nnetbuild.config.options import dimension
from nnetbuild.nnet.components.base import Component, register
from nnetbuild.nnet.components.layout import Field, Kind, Presence
from nnetbuild.settings import setting


@dataclass(kw_only=True)
class DropoutOptions:
    """The options of a DropoutComponent."""

    dim: int = dimension()
    dropout_proportion: float = setting(doc="The chance of a zero", at_least=0, at_most=1)
    dropout_per_frame: bool = setting(False, "Drop whole rows")
    test_mode: bool = setting(False, "Scale, and drop nothing, even in training")


@register
class DropoutComponent(Component[DropoutOptions]):
    """Zeroes each of `dim` values at random, with the probability p = `dropout-proportion`.

    In training, the values that are kept are not scaled. Evaluation gives the expected value of
    that, y = (1 - p) x.
    """

    options_type = DropoutOptions
    layout = (
        Field("Dim", Kind.INTEGER),
        Field("DropoutProportion", Kind.REAL),
        Field("DropoutPerFrame", Kind.BOOLEAN, Presence.NEWER),
        Field("TestMode", Kind.BOOLEAN, Presence.NEWER),
    )
    examples = (
        "dim=6 dropout-proportion=0.25",
        "dim=6 dropout-proportion=0.5 dropout-per-frame=true",
    )

    def __init__(self, options: DropoutOptions) -> None:
        super().__init__(options, options.dim, options.dim)

    @property
    def is_random(self) -> bool:
        return self.training and not self.options.test_mode and self.options.dropout_proportion > 0

    def forward(self, rows: Tensor) -> Tensor:
        proportion = self.options.dropout_proportion
        if not self.is_random:
            return rows * (1 - proportion)
        mask_shape = (*rows.shape[:-1], 1) if self.options.dropout_per_frame else rows.shape
        is_kept = torch.rand(mask_shape, device=rows.device) >= proportion
        return rows * is_kept.to(rows.dtype)

    def can_share(self, slice_dim: int) -> bool:
        return True
