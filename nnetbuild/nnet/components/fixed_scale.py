"""A fixed factor for each dimension."""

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
class FixedScaleOptions:
    """The options of a FixedScaleComponent."""

    scales: VectorFile | None = setting(None, "File with one factor for each dimension")
    dim: int = dimension(0, doc="Required without scales")
    scale: float | None = setting(None, "One factor for all. With neither, they are random")

    def __post_init__(self) -> None:
        if self.scales is not None:
            if self.scale is not None:
                raise InputError("give scales= or scale=, not both")
            self.dim = agreed_size("dim", self.dim, len(self.scales), "scales")
        if not self.dim:
            raise InputError("add the missing option scales=, or give dim= and scale=")


@register
class FixedScaleComponent(Component[FixedScaleOptions]):
    """Multiplies each of `dim` values by a factor that is not trained, y[i] = s[i] x[i]."""

    options_type = FixedScaleOptions
    layout = (Field("Scales", Kind.VECTOR, name="factors", shape=("dim",)),)
    examples = ("dim=6 scale=0.5", "dim=6")

    factors: Tensor  # (dim,)

    def __init__(self, options: FixedScaleOptions) -> None:
        super().__init__(options, options.dim, options.dim)
        self.declare_buffer("factors", options.dim)

    def initial_values(self) -> Mapping[str, Any]:
        options = self.options
        if options.scales is not None:
            return {"factors": options.scales}
        if options.scale is None:
            return {"factors": torch.randn(options.dim)}
        return {"factors": torch.full((options.dim,), options.scale)}

    def forward(self, rows: Tensor) -> Tensor:
        return rows * self.factors
