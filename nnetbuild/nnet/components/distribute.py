"""Kaldi's way of spreading a row over the x index.

The component itself gives only block 0. `nnet.graph.x_index` rewires the nodes that read the rest.
"""

from dataclasses import dataclass

from torch import Tensor

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import Component, register
from nnetbuild.nnet.components.layout import Field, Kind


@dataclass(kw_only=True)
class DistributeOptions:
    """The options of a DistributeComponent."""

    input_dim: int = dimension()
    output_dim: int = dimension(doc="Of one block; must divide input-dim")


@register
class DistributeComponent(Component[DistributeOptions]):
    """Cuts a row of `input-dim` values into blocks of `output-dim`, and gives block n at x = n.

    A node is read at the index x = 0 unless a descriptor says otherwise, so read the blocks after
    the first with `ReplaceIndex(node, x, n)`.
    """

    options_type = DistributeOptions
    layout = (Field("InputDim", Kind.INTEGER), Field("OutputDim", Kind.INTEGER))
    examples = ("input-dim=6 output-dim=2",)

    def __init__(self, options: DistributeOptions) -> None:
        super().__init__(options, options.input_dim, options.output_dim)
        if self.input_dim % self.output_dim:
            raise InputError(f"output-dim={self.output_dim} must divide input-dim={self.input_dim}")

    def forward(self, rows: Tensor) -> Tensor:
        return rows[..., : self.output_dim]
