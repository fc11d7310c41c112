"""The element-wise core of an LSTM with peepholes.

A row is (i, f, g, o, the previous cell), and with dropout three masks. The result is (c, m):

    i = sigmoid(i + w_i previous)        c = f previous + i tanh(g)
    f = sigmoid(f + w_f previous)        m = o tanh(c)
    o = sigmoid(o + w_o c)

The five "units" are the values of i, f, tanh(g), o and tanh(c), in the order of Kaldi's files.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import register
from nnetbuild.nnet.components.layout import Field, Kind, Presence, Record
from nnetbuild.nnet.components.nonlinear import add_to_averages
from nnetbuild.nnet.components.updatable import (
    UPDATABLE_HEADER,
    FisherOptions,
    LearningOptions,
    NaturalGradientOptions,
    TrainedComponent,
    normal,
)
from nnetbuild.settings import setting

_IS_SIGMOID = (True, True, False, True, False)
_FISHER = FisherOptions(rank=20, alpha=4.0, update_period=2, samples_history=1000.0)


@dataclass(kw_only=True)
class LstmOptions(LearningOptions):
    cell_dim: int = dimension()
    use_dropout: bool = setting(False, "The input ends with masks for the gates i, f and o")
    param_stddev: float = setting(1.0, "Of the peephole weights", at_least=0)
    sigmoid_self_repair_threshold: float = setting(
        0.05, "Repair gates whose average slope is less", at_least=0, at_most=0.25
    )
    tanh_self_repair_threshold: float = setting(0.2, "The same for tanh", at_least=0, at_most=1)
    self_repair_scale: float = setting(1e-05, "0 turns it off", at_least=0)


def _repair_config(sigmoid: float, tanh: float, scale: float) -> list[float]:
    """As a file holds it: each unit's threshold, and then each unit's scale."""
    return [sigmoid if kind else tanh for kind in _IS_SIGMOID] + 5 * [scale]


@register
class LstmNonlinearityComponent(TrainedComponent[LstmOptions]):
    """An LSTM's gates and peepholes: (i, f, c, o parts, previous cell) -> (cell, output)."""

    options_type = LstmOptions
    layout = (
        *UPDATABLE_HEADER,
        Field("Params", Kind.MATRIX, name="weight"),
        Field("ValueAvg", Kind.MATRIX),
        Field("DerivAvg", Kind.MATRIX),
        Field("SelfRepairConfig", Kind.VECTOR),
        Field("SelfRepairProb", Kind.VECTOR, default=np.zeros(5)),
        Field("UseDropout", Kind.BOOLEAN, Presence.IF_SET, default=False),
        Field("Count", Kind.DOUBLE),
    )
    examples = (
        "cell-dim=4 max-change=0.75",
        "cell-dim=3 use-dropout=true l2-regularize=0.01 param-stddev=0.5 self-repair-scale=0",
    )

    weight: Tensor
    value_avg: Tensor
    deriv_avg: Tensor
    count: Tensor
    is_sigmoid: Tensor

    def __init__(self, options: LstmOptions) -> None:
        cells = options.cell_dim
        super().__init__(options, 5 * cells + 3 * options.use_dropout, 2 * cells)
        self.declare_parameter("weight", 3, cells)
        self.declare_buffer("value_avg", 5, cells)
        self.declare_buffer("deriv_avg", 5, cells)
        self.declare_buffer("count", dtype=torch.float64)
        kinds = torch.tensor(_IS_SIGMOID, dtype=torch.float32)[:, None]
        self.register_buffer("is_sigmoid", kinds, persistent=False)

    def initial_values(self) -> Mapping[str, Any]:
        return {"weight": normal(self.weight.shape, 0, self.options.param_stddev)}

    def natural_gradient(self) -> NaturalGradientOptions:
        return NaturalGradientOptions(_FISHER, None, from_rows=False)

    def forward(self, rows: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and (rows.requires_grad or self.weight.requires_grad)):
            return _step(rows, self.weight)[0]
        apply: Any = _Step.apply
        output: Tensor = apply(self, rows.to(self.weight.dtype), self.weight)
        return output

    def repair_strength(self, units: Tensor) -> Tensor:
        """Take in the statistics of `units`, and give the scale of each one's repair."""
        options, sigmoid = self.options, self.is_sigmoid
        if not (self.training and options.self_repair_scale):
            return torch.zeros_like(sigmoid)
        units = units.reshape(-1, *self.value_avg.shape)
        values = units.sum(0)
        gradients = len(units) * (1 - sigmoid) + sigmoid * values - units.square().sum(0)
        add_to_averages(
            self.count, len(units), (self.value_avg, values), (self.deriv_avg, gradients)
        )
        low, tanh_low = options.sigmoid_self_repair_threshold, options.tanh_self_repair_threshold
        saturated = self.deriv_avg < tanh_low + (low - tanh_low) * sigmoid
        return saturated.to(units.dtype) * options.self_repair_scale

    @classmethod
    def from_record(cls, record: Record) -> Self:
        config = record["self_repair_config"].tolist()
        if len(config) != 10 or config != _repair_config(config[0], config[2], config[5]):
            raise InputError("SelfRepairConfig must hold five thresholds and five equal scales")
        options = {
            "cell_dim": record["weight"].shape[1],
            "sigmoid_self_repair_threshold": config[0],
            "tanh_self_repair_threshold": config[2],
            "self_repair_scale": config[5],
        }
        return super().from_record(record | options)

    def to_record(self) -> Record:
        options = self.options
        thresholds = options.sigmoid_self_repair_threshold, options.tanh_self_repair_threshold
        config = _repair_config(*thresholds, options.self_repair_scale)
        return super().to_record() | {"self_repair_config": np.array(config)}


def _split(rows: Tensor, cells: int) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The five parts of the rows, and the masks if they have any."""
    parts = rows.split_with_sizes([cells] * 5 + [1] * (rows.shape[-1] - 5 * cells), dim=-1)
    return parts[:5], parts[5:]


def _step(rows: Tensor, weight: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The output, and the five units."""
    (i, f, g, o, previous), masks = _split(rows, weight.shape[1])
    w_i, w_f, w_o = weight.unbind()
    i, f, g = i.addcmul(previous, w_i).sigmoid_(), f.addcmul(previous, w_f).sigmoid_(), g.tanh()
    kept, added = f * previous, i * g
    cell = (kept * masks[1]).addcmul_(added, masks[0]) if masks else kept.add_(added)
    o, squashed = o.addcmul(cell, w_o).sigmoid_(), cell.tanh()
    output = o * squashed * masks[2] if masks else o * squashed
    return torch.cat([cell, output], dim=-1), [i, f, g, o, squashed]


def slopes(units: Tensor, is_sigmoid: Tensor) -> Tensor:
    """y (1 - y) for a sigmoid, and 1 - y y for tanh."""
    return torch.addcmul(1 - is_sigmoid, units, is_sigmoid - units)


class _Step(torch.autograd.Function):
    """One node in place of twenty, since a recurrence runs it at every time step."""

    @staticmethod
    def forward(ctx: Any, owner: LstmNonlinearityComponent, rows: Tensor, weight: Tensor) -> Tensor:
        output, parts = _step(rows, weight)
        units = torch.stack(parts, dim=-2)
        ctx.save_for_backward(rows, weight, output, units)
        ctx.is_sigmoid, ctx.strength = owner.is_sigmoid, owner.repair_strength(units)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, derivative: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, output, units = ctx.saved_tensors
        cells, sigmoid = weight.shape[1], ctx.is_sigmoid
        (*_, previous), masks = _split(rows, cells)
        i, f, g, o, squashed = units.unbind(-2)
        slope_i, slope_f, slope_g, slope_o, slope_c = slopes(units, sigmoid).unbind(-2)
        w_i, w_f, w_o = weight.unbind()
        d_cell, d_output = derivative.chunk(2, dim=-1)

        # Each unit's input derivative starts as its repair: 2y - 1 for a sigmoid, y for tanh.
        result = torch.addcmul(-ctx.strength * sigmoid, ctx.strength * (1 + sigmoid), units)
        d_i, d_f, d_g, d_o, d_c = result.unbind(-2)
        d_gated = d_output * masks[2] if masks else d_output
        d_o.addcmul_(slope_o, d_gated * squashed)
        d_c.addcmul_(slope_c, d_gated * o).addcmul_(d_o, w_o).add_(d_cell)
        d_added, d_kept = (d_c * masks[0], d_c * masks[1]) if masks else (d_c, d_c)
        d_i.addcmul_(slope_i, d_added * g)
        d_g.addcmul_(slope_g, d_added * i)
        d_f.addcmul_(slope_f, d_kept * previous)

        by_mask = [d_c * i * g, d_c * f * previous, d_output * o * squashed] if masks else []
        by_weight = d_i * previous, d_f * previous, d_o * output[..., :cells]
        d_weight = torch.stack([part.reshape(-1, cells).sum(0) for part in by_weight])
        # The fifth place now passes from this step's cell to the previous one.
        torch.mul(d_kept, f, out=d_c).addcmul_(d_i, w_i).addcmul_(d_f, w_f)
        d_rows = result.flatten(-2)
        if masks:
            d_rows = torch.cat([d_rows, *(part.sum(-1, keepdim=True) for part in by_mask)], dim=-1)
        return None, d_rows, d_weight
