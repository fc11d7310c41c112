"""Kaldi's way of spreading a row over the x index."""

from dataclasses import dataclass

from torch import Tensor

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import Component, register
from nnetbuild.nnet.components.layout import Field, Kind


@dataclass(kw_only=True)
class DistributeOptions:
    input_dim: int = dimension()
    output_dim: int = dimension()


@register
class DistributeComponent(Component[DistributeOptions]):
    """Block x of its input. Read the blocks after the first with `ReplaceIndex(node, x, n)`."""

    options_type = DistributeOptions
    layout = (Field("InputDim", Kind.INTEGER), Field("OutputDim", Kind.INTEGER))
    examples = ("input-dim=6 output-dim=2",)

    def __init__(self, options: DistributeOptions) -> None:
        super().__init__(options, options.input_dim, options.output_dim)
        if self.input_dim % self.output_dim:
            raise InputError(f"output-dim={self.output_dim} must divide input-dim={self.input_dim}")

    def forward(self, rows: Tensor) -> Tensor:
        return rows[..., : self.output_dim]
