"""A fixed offset for each dimension."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nnetbuild.config.options import VectorFile, dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import Component, agreed_size, register
from nnetbuild.nnet.components.layout import Field, Kind
from nnetbuild.settings import setting


@dataclass(kw_only=True)
class FixedBiasOptions:
    """The options of a FixedBiasComponent."""

    bias: VectorFile | None = setting(None, "File with one offset for each dimension; else random")
    dim: int = dimension(0, doc="Required without bias")

    def __post_init__(self) -> None:
        if self.bias is not None:
            self.dim = agreed_size("dim", self.dim, len(self.bias), "bias")
        if not self.dim:
            raise InputError("add the missing option bias=, or give dim=")


@register
class FixedBiasComponent(Component[FixedBiasOptions]):
    """Adds a vector of `dim` offsets that is not trained, y = x + b."""

    options_type = FixedBiasOptions
    layout = (Field("Bias", Kind.VECTOR, name="offsets", shape=("dim",)),)
    examples = ("dim=6",)

    offsets: Tensor  # (dim,)

    def __init__(self, options: FixedBiasOptions) -> None:
        super().__init__(options, options.dim, options.dim)
        self.declare_buffer("offsets", options.dim)

    def initial_values(self) -> Mapping[str, Any]:
        if self.options.bias is not None:
            return {"offsets": self.options.bias}
        return {"offsets": torch.randn(self.options.dim)}

    def forward(self, rows: Tensor) -> Tensor:
        return rows + self.offsets
