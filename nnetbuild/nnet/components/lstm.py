"""The element-wise core of an LSTM with peepholes, for one frame. Its class has the equations.

The five "units" are the values of i, f, g, o and tanh(c), in the order of Kaldi's files. The gates
i, f and o are sigmoids, and the other two are tanh.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nnetbuild.bypass.conditions import suits_compiled_loops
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

_IS_SIGMOID = (True, True, False, True, False)  # For each unit.
_UNITS = len(_IS_SIGMOID)
_GATES = 3  # Each of i, f and o has a row of peephole weights, and with dropout a mask.
_INPUT_PARTS = 5  # Those of i, f, g and o, and the previous cell.
_FISHER = FisherOptions(rank=20, alpha=4.0, update_period=2, samples_history=1000.0)


@dataclass(kw_only=True)
class LstmOptions(LearningOptions):
    """The options of an LstmNonlinearityComponent."""

    cell_dim: int = dimension()
    use_dropout: bool = setting(False, "The input ends with masks for the gates i, f and o")
    param_stddev: float = setting(1.0, "Of the initial peephole weights", at_least=0)
    sigmoid_self_repair_threshold: float = setting(
        0.05, "Repair gates whose average slope is less", at_least=0, at_most=0.25
    )
    tanh_self_repair_threshold: float = setting(0.2, "The same for tanh", at_least=0, at_most=1)
    self_repair_scale: float = setting(1e-05, "The repair's strength; 0 turns it off", at_least=0)


@register
class LstmNonlinearityComponent(TrainedComponent[LstmOptions]):
    """The gates and peepholes of an LSTM. Its affine maps and its recurrence are other nodes.

    An input row is (i part, f part, g part, o part, previous cell), each of `cell-dim` values, and
    an output row is (c, m). All products are element-wise:

        i = sigmoid(i part + w_i previous)
        f = sigmoid(f part + w_f previous)
        g = tanh(g part)
        c = f previous + i g
        o = sigmoid(o part + w_o c)
        m = o tanh(c)

    The peephole weights `w_i`, `w_f` and `w_o` are trained. With `use-dropout`, the input has three
    more values, which multiply i, f and o. In training, self-repair leads the input of a saturated
    sigmoid or tanh back toward zero.
    """

    options_type = LstmOptions
    layout = (
        *UPDATABLE_HEADER,
        Field("Params", Kind.MATRIX, name="weight"),
        Field("ValueAvg", Kind.MATRIX),
        Field("DerivAvg", Kind.MATRIX),
        Field("SelfRepairConfig", Kind.VECTOR),
        Field("SelfRepairProb", Kind.VECTOR, default=np.zeros(_UNITS)),
        Field("UseDropout", Kind.BOOLEAN, Presence.IF_SET, default=False),
        Field("Count", Kind.DOUBLE),
    )
    examples = (
        "cell-dim=4 max-change=0.75",
        "cell-dim=3 use-dropout=true l2-regularize=0.01 param-stddev=0.5 self-repair-scale=0",
    )

    weight: Tensor  # (3, cells): the peepholes w_i, w_f and w_o.
    value_avg: Tensor  # (5, cells): each unit's average value.
    deriv_avg: Tensor  # (5, cells): each unit's average slope.
    count: Tensor  # The rows behind those averages.
    is_sigmoid: Tensor  # (5, 1): 1 for a sigmoid and 0 for tanh, so that one formula serves both.

    def __init__(self, options: LstmOptions) -> None:
        cells = options.cell_dim
        masks = _GATES if options.use_dropout else 0
        super().__init__(options, input_dim=_INPUT_PARTS * cells + masks, output_dim=2 * cells)
        self.declare_parameter("weight", _GATES, cells)
        self.declare_buffer("value_avg", _UNITS, cells)
        self.declare_buffer("deriv_avg", _UNITS, cells)
        self.declare_buffer("count", dtype=torch.float64)
        is_sigmoid = torch.tensor(_IS_SIGMOID, dtype=torch.float32)[:, None]
        self.register_buffer("is_sigmoid", is_sigmoid, persistent=False)

    def initial_values(self) -> Mapping[str, Any]:
        return {"weight": normal(self.weight.shape, 0, self.options.param_stddev)}

    def natural_gradient(self) -> NaturalGradientOptions:
        return NaturalGradientOptions(input=_FISHER, output=None, from_rows=False)

    def forward(self, rows: Tensor) -> Tensor:
        if torch.is_grad_enabled() and (rows.requires_grad or self.weight.requires_grad):
            apply: Any = _LstmFrame.apply
            output: Tensor = apply(self, rows.to(self.weight.dtype), self.weight)
        else:
            output, _ = _compute_frame(rows, self.weight)
        return output

    def repair_strength(self, units: Tensor) -> Tensor:
        """Add `units`, (..., 5, cells), to the averages, and return how hard to repair each one.

        The result broadcasts to (5, cells). It is self-repair-scale where a unit's average slope
        is below its threshold, and 0 elsewhere.
        """
        options = self.options
        is_sigmoid = self.is_sigmoid
        if not (self.training and options.self_repair_scale):
            return torch.zeros_like(is_sigmoid)
        units = units.reshape(-1, *self.value_avg.shape)
        rows = len(units)
        value_sums, square_sums = _sums_and_squares(units)
        # The slope is y - y^2 for a sigmoid, and 1 - y^2 for tanh.
        slope_sums = rows * (1 - is_sigmoid) + is_sigmoid * value_sums - square_sums
        add_to_averages(
            self.count, rows, (self.value_avg, value_sums), (self.deriv_avg, slope_sums)
        )
        for_sigmoid = options.sigmoid_self_repair_threshold
        for_tanh = options.tanh_self_repair_threshold
        thresholds = for_tanh + (for_sigmoid - for_tanh) * is_sigmoid
        return (self.deriv_avg < thresholds).to(units.dtype) * options.self_repair_scale

    @classmethod
    def from_record(cls, record: Record) -> Self:
        repair = _SelfRepair.from_vector(record["self_repair_config"].tolist())
        options = {
            "cell_dim": record["weight"].shape[1],
            "sigmoid_self_repair_threshold": repair.sigmoid_threshold,
            "tanh_self_repair_threshold": repair.tanh_threshold,
            "self_repair_scale": repair.scale,
        }
        return super().from_record(record | options)

    def to_record(self) -> Record:
        repair = _SelfRepair(
            sigmoid_threshold=self.options.sigmoid_self_repair_threshold,
            tanh_threshold=self.options.tanh_self_repair_threshold,
            scale=self.options.self_repair_scale,
        )
        return super().to_record() | {"self_repair_config": np.array(repair.to_vector())}


class _SelfRepair(NamedTuple):
    """The options that a file holds as one vector: each unit's threshold, then each one's scale."""

    sigmoid_threshold: float
    tanh_threshold: float
    scale: float

    def to_vector(self) -> list[float]:
        thresholds = [
            self.sigmoid_threshold if is_sigmoid else self.tanh_threshold
            for is_sigmoid in _IS_SIGMOID
        ]
        return thresholds + [self.scale] * _UNITS

    @classmethod
    def from_vector(cls, vector: list[float]) -> Self:
        if len(vector) == 2 * _UNITS:
            repair = cls(
                sigmoid_threshold=vector[_IS_SIGMOID.index(True)],
                tanh_threshold=vector[_IS_SIGMOID.index(False)],
                scale=vector[_UNITS],
            )
            if repair.to_vector() == vector:
                return repair
        raise InputError("SelfRepairConfig must hold five thresholds and five equal scales")


def _sums_and_squares(units: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sums over the rows of `units`, (rows, 5, cells), and of their squares."""
    if not suits_compiled_loops(units):
        return units.sum(0), units.square().sum(0)
    from nnetbuild.nnet.components.lstm_loops import unit_sums

    sums = torch.from_numpy(unit_sums(units.detach().flatten(1).contiguous().numpy()))
    values, squares = sums.to(units.dtype).view(2, *units.shape[1:])
    return values, squares


def unit_slopes(units: Tensor, is_sigmoid: Tensor) -> Tensor:
    """Return the slope of each of `units`, (..., 5, cells), by its own input.

    For a value y, that is y (1 - y) for a sigmoid and 1 - y^2 for tanh.
    """
    is_sigmoid = is_sigmoid.repeat(1, units.shape[-1])  # Or the last line would not be vectorized.
    slopes = is_sigmoid - units
    return torch.addcmul(1 - is_sigmoid, units, slopes, out=slopes)


def repair_terms(units: Tensor, is_sigmoid: Tensor, strength: Tensor) -> Tensor:
    """Return what self-repair adds to the derivative by each unit's input, (..., 5, cells).

    For a value y, that is `strength` times 2y - 1 for a sigmoid, and times y for tanh.
    """
    return torch.addcmul(-strength * is_sigmoid, strength * (1 + is_sigmoid), units)


class _Masks(NamedTuple):
    """The dropout masks of the three gates, each (..., 1)."""

    i: Tensor
    f: Tensor
    o: Tensor


def _split_input(rows: Tensor, cells: int) -> tuple[tuple[Tensor, ...], _Masks | None]:
    """Return the five parts of the rows, each (..., cells), and the masks if there are any."""
    num_masks = rows.shape[-1] - _INPUT_PARTS * cells
    columns = rows.split_with_sizes([cells] * _INPUT_PARTS + [1] * num_masks, dim=-1)
    masks = _Masks._make(columns[_INPUT_PARTS:]) if num_masks else None
    return columns[:_INPUT_PARTS], masks


def _compute_frame(rows: Tensor, peepholes: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the output, (..., 2 * cells), and the five units, each (..., cells)."""
    (i_part, f_part, g_part, o_part, previous), masks = _split_input(rows, peepholes.shape[1])
    w_i, w_f, w_o = peepholes.unbind()
    i = i_part.addcmul(previous, w_i).sigmoid_()
    f = f_part.addcmul(previous, w_f).sigmoid_()
    g = g_part.tanh()
    kept = f * previous
    added = i * g
    cell = (kept * masks.f).addcmul_(added, masks.i) if masks else kept.add_(added)
    o = o_part.addcmul(cell, w_o).sigmoid_()
    tanh_cell = cell.tanh()
    m = o * tanh_cell * masks.o if masks else o * tanh_cell
    return torch.cat([cell, m], dim=-1), [i, f, g, o, tanh_cell]


class _LstmFrame(torch.autograd.Function):
    """One autograd node in place of twenty, since a recurrence runs it at every frame."""

    @staticmethod
    def forward(
        ctx: Any, component: LstmNonlinearityComponent, rows: Tensor, peepholes: Tensor
    ) -> Tensor:
        output, unit_values = _compute_frame(rows, peepholes)
        units = torch.stack(unit_values, dim=-2)
        ctx.save_for_backward(rows, peepholes, output, units)
        ctx.is_sigmoid = component.is_sigmoid
        ctx.repair_strength = component.repair_strength(units)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, derivative: Tensor) -> tuple[Tensor | None, ...]:
        rows, peepholes, output, units = ctx.saved_tensors
        cells = peepholes.shape[1]
        (_, _, _, _, previous), masks = _split_input(rows, cells)
        cell = output[..., :cells]
        i, f, g, o, tanh_cell = units.unbind(-2)
        slope_i, slope_f, slope_g, slope_o, slope_c = unit_slopes(units, ctx.is_sigmoid).unbind(-2)
        w_i, w_f, w_o = peepholes.unbind()
        d_cell, d_m = derivative.chunk(2, dim=-1)

        # The derivative by each unit's input starts as its repair, and is completed in place.
        d_parts = repair_terms(units, ctx.is_sigmoid, ctx.repair_strength)
        d_i, d_f, d_g, d_o, d_c = d_parts.unbind(-2)
        d_gated = d_m * masks.o if masks else d_m
        d_o.addcmul_(slope_o, d_gated * tanh_cell)
        d_c.addcmul_(slope_c, d_gated * o).addcmul_(d_o, w_o).add_(d_cell)
        d_added = d_c * masks.i if masks else d_c
        d_kept = d_c * masks.f if masks else d_c
        d_i.addcmul_(slope_i, d_added * g)
        d_g.addcmul_(slope_g, d_added * i)
        d_f.addcmul_(slope_f, d_kept * previous)

        by_peephole = [d_i * previous, d_f * previous, d_o * cell]
        d_peepholes = torch.stack([term.reshape(-1, cells).sum(0) for term in by_peephole])
        by_mask = [d_c * i * g, d_c * f * previous, d_m * o * tanh_cell] if masks else []

        # The input's fifth part is the previous cell, so its derivative takes the place of d_c.
        torch.mul(d_kept, f, out=d_c).addcmul_(d_i, w_i).addcmul_(d_f, w_f)
        d_rows = d_parts.flatten(-2)
        if masks:
            d_masks = [term.sum(-1, keepdim=True) for term in by_mask]
            d_rows = torch.cat([d_rows, *d_masks], dim=-1)
        return None, d_rows, d_peepholes
