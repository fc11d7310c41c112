"""The cores of two kinds of GRU. Both give (h, c), where c = (1 - z) h + z previous."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import register
from nnetbuild.nnet.components.layout import Field, Kind
from nnetbuild.nnet.components.nonlinear import add_to_averages
from nnetbuild.nnet.components.updatable import (
    UPDATABLE_HEADER,
    FisherOptions,
    LearningOptions,
    NaturalGradientOptions,
    TrainedComponent,
    normal,
)
from nnetbuild.nnet.recorder import AffineRows, on_gradient, per_row, recorder_of
from nnetbuild.settings import setting

_STATISTICS = (
    Field("ValueAvg", Kind.VECTOR),
    Field("DerivAvg", Kind.VECTOR),
    Field("SelfRepairTotal", Kind.DOUBLE),
    Field("Count", Kind.DOUBLE),
    Field("SelfRepairThreshold", Kind.REAL),
    Field("SelfRepairScale", Kind.REAL),
)


@dataclass(kw_only=True)
class _CellOptions(LearningOptions):
    cell_dim: int = dimension()
    self_repair_threshold: float = setting(
        0.2, "Repair units whose average slope is less", at_least=0
    )
    self_repair_scale: float = setting(1e-05, "0 turns it off", at_least=0)
    alpha: float = setting(4.0, "Smoothing of the Fisher estimates", at_least=0)


CellOptionsT = TypeVar("CellOptionsT", bound=_CellOptions)


class _Cell(TrainedComponent[CellOptionsT]):
    weight: Tensor
    value_avg: Tensor
    deriv_avg: Tensor
    count: Tensor

    def __init__(self, options: CellOptionsT, input_dim: int, *weight_shape: int) -> None:
        super().__init__(options, input_dim, 2 * options.cell_dim)
        self.declare_parameter("weight", *weight_shape)
        self.declare_buffer("value_avg", options.cell_dim)
        self.declare_buffer("deriv_avg", options.cell_dim)
        self.declare_buffer("count", dtype=torch.float64)

    def _output(self, activation: Tensor, z: Tensor, previous: Tensor) -> Tensor:
        h = activation.tanh()
        if self.training and self.options.self_repair_scale and activation.requires_grad:
            self._repair(activation, h.detach())
        return torch.cat([h, h.addcmul(z, previous - h)], dim=-1)

    def _repair(self, activation: Tensor, values: Tensor) -> None:
        rows = values.reshape(-1, self.options.cell_dim)
        totals = (self.value_avg, rows.sum(0)), (self.deriv_avg, len(rows) - rows.square().sum(0))
        add_to_averages(self.count, len(rows), *totals)
        saturated = (self.deriv_avg < self.options.self_repair_threshold).to(values.dtype)
        scale = self.options.self_repair_scale
        on_gradient(activation, lambda gradient: gradient.addcmul(values, saturated, value=scale))


@dataclass(kw_only=True)
class GruOptions(_CellOptions):
    recurrent_dim: int = dimension(0, doc="Of the projection s, if any. Default: cell-dim")
    param_stddev: float | None = setting(None, "Default: 1/sqrt(cell-dim)", at_least=0)
    rank_in: int = setting(20, at_least=1)
    rank_out: int = setting(80, at_least=1)
    update_period: int = setting(4, "Steps between updates of the Fisher estimates", at_least=1)

    def __post_init__(self) -> None:
        self.recurrent_dim = self.recurrent_dim or self.cell_dim
        if self.recurrent_dim > self.cell_dim:
            raise InputError(
                f"recurrent-dim={self.recurrent_dim} cannot be above cell-dim={self.cell_dim}"
            )


@register
class GruNonlinearityComponent(_Cell[GruOptions]):
    """(z, r, h part, previous cell, s) -> (h, cell), with h = tanh(h part + W (r s)).

    Without a projection the input has no s, and the previous cell stands for it.
    """

    options_type = GruOptions
    layout = (
        *UPDATABLE_HEADER,
        Field("CellDim", Kind.INTEGER),
        Field("RecurrentDim", Kind.INTEGER),
        Field("w_h", Kind.MATRIX, name="weight"),
        *_STATISTICS,
        Field("Alpha", Kind.REAL),
        Field("RankInOut", Kind.INTEGER, name="rank_in"),
        Field("", Kind.INTEGER, name="rank_out"),
        Field("UpdatePeriod", Kind.INTEGER),
    )
    examples = (
        "cell-dim=6 max-change=0.75",
        "cell-dim=9 recurrent-dim=4 rank-in=2 rank-out=3 alpha=2 update-period=2",
    )

    def __init__(self, options: GruOptions) -> None:
        cells, recurrent = options.cell_dim, options.recurrent_dim
        sizes = [cells, recurrent, cells, cells] + [recurrent] * (recurrent < cells)
        super().__init__(options, sum(sizes), cells, recurrent)
        self._sizes = sizes

    def initial_values(self) -> Mapping[str, Any]:
        stddev = self.options.param_stddev
        if stddev is None:
            stddev = 1 / math.sqrt(self.options.cell_dim)
        return {"weight": normal(self.weight.shape, 0, stddev)}

    def natural_gradient(self) -> NaturalGradientOptions:
        options = self.options
        input_side, output_side = (
            FisherOptions(rank, options.alpha, options.update_period)
            for rank in (options.rank_in, options.rank_out)
        )
        return NaturalGradientOptions(input_side, output_side, from_rows=True)

    def forward(self, rows: Tensor) -> Tensor:
        parts = rows.split_with_sizes(self._sizes, dim=-1)
        z, r, h_part, previous = parts[:4]
        gated = r * parts[-1]
        product = functional.linear(gated, self.weight)

        def record(derivative: Tensor) -> None:
            if self.weight.requires_grad and (recorder := recorder_of(self)):
                x, d = (t.detach().reshape(-1, t.shape[-1]) for t in (gated, derivative))
                dtype = self.weight.dtype  # Theirs differs under autocast.
                recorder.rows[self].append(AffineRows([x.to(dtype)], d.to(dtype)))

        on_gradient(product, record)
        return self._output(h_part + product, z, previous)


@dataclass(kw_only=True)
class OutputGruOptions(_CellOptions):
    param_mean: float = setting(0.0)
    param_stddev: float = setting(1.0, at_least=0)
    rank: int = setting(8, at_least=1)
    update_period: int = setting(10, "Steps between updates of the Fisher estimate", at_least=1)


@register
class OutputGruNonlinearityComponent(_Cell[OutputGruOptions]):
    """(z, h part, previous cell) -> (h, cell), with h = tanh(h part + w previous)."""

    options_type = OutputGruOptions
    layout = (
        *UPDATABLE_HEADER,
        Field("CellDim", Kind.INTEGER),
        Field("w_h", Kind.VECTOR, name="weight"),
        *_STATISTICS,
        Field("Alpha", Kind.REAL),
        Field("Rank", Kind.INTEGER),
        Field("UpdatePeriod", Kind.INTEGER),
    )
    examples = (
        "cell-dim=12 max-change=0.75",
        "cell-dim=6 param-mean=0.5 param-stddev=0.1 rank=2 alpha=2 update-period=2",
    )

    def __init__(self, options: OutputGruOptions) -> None:
        super().__init__(options, 3 * options.cell_dim, options.cell_dim)

    def initial_values(self) -> Mapping[str, Any]:
        options = self.options
        return {"weight": normal(self.weight.shape, options.param_mean, options.param_stddev)}

    def natural_gradient(self) -> NaturalGradientOptions:
        fisher = FisherOptions(self.options.rank, self.options.alpha, self.options.update_period)
        return NaturalGradientOptions(fisher, None, from_rows=True)

    def forward(self, rows: Tensor) -> Tensor:
        z, h_part, previous = rows.chunk(3, dim=-1)
        return self._output(h_part.addcmul(previous, per_row(self, "weight", rows)), z, previous)
