"""The cores of two kinds of GRU, for one frame. Their gates and recurrences are other nodes."""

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
    weight_stddev,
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
    self_repair_scale: float = setting(1e-05, "The repair's strength; 0 turns it off", at_least=0)
    alpha: float = setting(4.0, "Smoothing of the Fisher estimates", at_least=0)


CellOptionsT = TypeVar("CellOptionsT", bound=_CellOptions)


class _Cell(TrainedComponent[CellOptionsT]):
    """What both kinds share: all that follows the input of the tanh, and its self-repair."""

    weight: Tensor
    value_avg: Tensor  # (cell_dim,): the average of h.
    deriv_avg: Tensor  # (cell_dim,): the average slope of the tanh.
    count: Tensor  # The rows behind those averages.

    def __init__(
        self, options: CellOptionsT, input_dim: int, weight_shape: tuple[int, ...]
    ) -> None:
        super().__init__(options, input_dim, output_dim=2 * options.cell_dim)
        self.declare_parameter("weight", *weight_shape)
        self.declare_buffer("value_avg", options.cell_dim)
        self.declare_buffer("deriv_avg", options.cell_dim)
        self.declare_buffer("count", dtype=torch.float64)

    def _output(self, activation: Tensor, z: Tensor, previous: Tensor) -> Tensor:
        """Return (h, c), where h = tanh(activation) and c = h + z (previous - h)."""
        h = activation.tanh()
        if self.training and self.options.self_repair_scale and activation.requires_grad:
            self._repair(activation, h.detach())
        return torch.cat([h, h.addcmul(z, previous - h)], dim=-1)

    def _repair(self, activation: Tensor, h: Tensor) -> None:
        """Add `h` to the averages, and have the backward pass lead saturated units toward zero."""
        rows = h.reshape(-1, self.options.cell_dim)
        value_sums = rows.sum(0)
        slope_sums = len(rows) - rows.square().sum(0)  # The slope of tanh is 1 - h^2.
        add_to_averages(
            self.count, len(rows), (self.value_avg, value_sums), (self.deriv_avg, slope_sums)
        )
        is_saturated = (self.deriv_avg < self.options.self_repair_threshold).to(h.dtype)
        scale = self.options.self_repair_scale
        on_gradient(activation, lambda gradient: gradient.addcmul(h, is_saturated, value=scale))


@dataclass(kw_only=True)
class GruOptions(_CellOptions):
    """The options of a GruNonlinearityComponent."""

    recurrent_dim: int = dimension(0, doc="Of the projection s, if any. Default: cell-dim")
    param_stddev: float | None = setting(
        None, "Of the initial weights. Default: 1/sqrt(cell-dim)", at_least=0
    )
    rank_in: int = setting(20, "Of the input's Fisher estimate", at_least=1)
    rank_out: int = setting(80, "Of the output's Fisher estimate", at_least=1)
    update_period: int = setting(4, "Steps between updates of the Fisher estimates", at_least=1)

    def __post_init__(self) -> None:
        self.recurrent_dim = self.recurrent_dim or self.cell_dim
        if self.recurrent_dim > self.cell_dim:
            raise InputError(
                f"recurrent-dim={self.recurrent_dim} cannot be above cell-dim={self.cell_dim}"
            )


@register
class GruNonlinearityComponent(_Cell[GruOptions]):
    """The core of a GRU, whose recurrence may pass through a projection.

    An input row is (z, r, h part, previous cell, s). The gates z and r have been through their
    sigmoids, and s is the previous frame's projection. r and s have `recurrent-dim` values, and the
    rest have `cell-dim`. An output row is (h, c):

        h = tanh(h part + W (r s))
        c = (1 - z) h + z previous

    W is a trained matrix of shape (`cell-dim`, `recurrent-dim`), and the other products are
    element-wise. If the two dimensions are equal, the input has no s, and the previous cell stands
    for it.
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
        cell_dim = options.cell_dim
        recurrent_dim = options.recurrent_dim
        sizes = [cell_dim, recurrent_dim, cell_dim, cell_dim]
        if recurrent_dim < cell_dim:
            sizes.append(recurrent_dim)
        super().__init__(options, input_dim=sum(sizes), weight_shape=(cell_dim, recurrent_dim))
        self._sizes = sizes  # Of the parts of an input row.

    def initial_values(self) -> Mapping[str, Any]:
        stddev = weight_stddev(self.options.param_stddev, self.options.cell_dim)
        return {"weight": normal(self.weight.shape, 0, stddev)}

    def natural_gradient(self) -> NaturalGradientOptions:
        options = self.options
        return NaturalGradientOptions(
            input=FisherOptions(options.rank_in, options.alpha, options.update_period),
            output=FisherOptions(options.rank_out, options.alpha, options.update_period),
            from_rows=True,
        )

    def forward(self, rows: Tensor) -> Tensor:
        z, r, h_part, previous, *projection = rows.split_with_sizes(self._sizes, dim=-1)
        s = projection[0] if projection else previous
        gated = r * s
        product = functional.linear(gated, self.weight)
        on_gradient(product, lambda derivative: self._record_rows(gated, derivative))
        return self._output(h_part + product, z, previous)

    def _record_rows(self, gated: Tensor, derivative: Tensor) -> None:
        """Hand natural gradient the input of the product with W, and the derivative by it."""
        recorder = recorder_of(self)
        if recorder and self.weight.requires_grad:
            recorder.rows[self].append(
                AffineRows([self._as_matrix(gated)], self._as_matrix(derivative))
            )

    def _as_matrix(self, values: Tensor) -> Tensor:
        """Return (..., dim) as (rows, dim) in the weight's type, which differs under autocast."""
        return values.detach().reshape(-1, values.shape[-1]).to(self.weight.dtype)


@dataclass(kw_only=True)
class OutputGruOptions(_CellOptions):
    """The options of an OutputGruNonlinearityComponent."""

    param_mean: float = setting(0.0, "Of the initial weights")
    param_stddev: float = setting(1.0, "Of the initial weights", at_least=0)
    rank: int = setting(8, "Of the Fisher estimate", at_least=1)
    update_period: int = setting(10, "Steps between updates of the Fisher estimate", at_least=1)


@register
class OutputGruNonlinearityComponent(_Cell[OutputGruOptions]):
    """The core of an output-gate GRU, which has no reset gate and a diagonal recurrent weight.

    An input row is (z, h part, previous cell), each of `cell-dim` values. The gate z has been
    through its sigmoid. An output row is (h, c):

        h = tanh(h part + w previous)
        c = (1 - z) h + z previous

    w is a trained vector, and all products are element-wise.
    """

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
        super().__init__(options, input_dim=3 * options.cell_dim, weight_shape=(options.cell_dim,))

    def initial_values(self) -> Mapping[str, Any]:
        options = self.options
        return {"weight": normal(self.weight.shape, options.param_mean, options.param_stddev)}

    def natural_gradient(self) -> NaturalGradientOptions:
        fisher = FisherOptions(self.options.rank, self.options.alpha, self.options.update_period)
        return NaturalGradientOptions(input=fisher, output=None, from_rows=True)

    def forward(self, rows: Tensor) -> Tensor:
        z, h_part, previous = rows.chunk(3, dim=-1)
        activation = h_part.addcmul(previous, per_row(self, "weight", rows))
        return self._output(activation, z, previous)
