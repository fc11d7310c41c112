"""Element-wise nonlinearities, with self-repair.

Self-repair watches each unit's average slope. Where that shows a unit to be saturated (or, for a
ReLU, always on), a small term is added to its input derivative to lead it back. Kaldi adds twice
the term on half the minibatches; here it is added on all, which needs no random numbers.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import Component, Overlap, block_size, register
from nnetbuild.nnet.components.layout import Field, Kind, Presence, Record
from nnetbuild.nnet.recorder import on_gradient
from nnetbuild.settings import setting

# Kaldi clears the averages every few hundred thousand rows. Here they fade over this many.
_ROWS_REMEMBERED = 100_000

NONLINEAR_LAYOUT = (
    Field("Dim", Kind.INTEGER),
    Field("BlockDim", Kind.INTEGER, Presence.IF_SET),
    Field("ValueAvg", Kind.VECTOR),
    Field("DerivAvg", Kind.VECTOR),
    Field("Count", Kind.DOUBLE),
    Field("OderivRms", Kind.VECTOR, Presence.NEWER),
    Field("OderivCount", Kind.DOUBLE, Presence.NEWER),
    Field("NumDimsSelfRepaired", Kind.DOUBLE, Presence.NEWER),
    Field("NumDimsProcessed", Kind.DOUBLE, Presence.NEWER),
    Field("SelfRepairLowerThreshold", Kind.REAL, Presence.IF_SET, default=None),
    Field("SelfRepairUpperThreshold", Kind.REAL, Presence.IF_SET, default=None),
    Field("SelfRepairScale", Kind.REAL, Presence.IF_SET),
)


def add_to_averages(count: Tensor, rows: int, *totals: tuple[Tensor, Tensor]) -> None:
    """Update each (average, total over the new rows) in place. The fading is by rows, so it
    does not matter how many calls a minibatch takes."""
    count.clamp_(max=_ROWS_REMEMBERED).add_(rows)
    for average, total in totals:
        average += ((total - rows * average) / count).nan_to_num(0, 0, 0)


@dataclass(kw_only=True)
class NonlinearOptions:
    dim: int = dimension()
    block_dim: int = dimension(0, doc="Self-repair pools units that are this far apart")
    self_repair_scale: float = setting(0.0, "Usually 1e-05; 0 turns it off", at_least=0)
    self_repair_lower_threshold: float | None = setting(
        None, "Repair units whose average slope is less. Default: 0.05, or 0.2 for tanh"
    )
    self_repair_upper_threshold: float | None = setting(
        None, "ReLU only: repair units whose average slope is more. Default: 0.95"
    )


class _Nonlinearity(Component[NonlinearOptions], ABC):
    options_type = NonlinearOptions
    layout = NONLINEAR_LAYOUT
    examples = ("dim=6", "dim=6 block-dim=3 self-repair-lower-threshold=0.1")
    slope_range: ClassVar[tuple[float, float | None]]

    value_avg: Tensor
    deriv_avg: Tensor
    count: Tensor

    def __init__(self, options: NonlinearOptions) -> None:
        super().__init__(options, options.dim, options.dim)
        self._block_dim = block_size(options.block_dim, options.dim)
        if options.self_repair_upper_threshold is not None and self.slope_range[1] is None:
            raise InputError("self-repair-upper-threshold applies to ReLUs only; drop it")
        self.declare_buffer("value_avg", options.dim)
        self.declare_buffer("deriv_avg", options.dim)
        self.declare_buffer("count", dtype=torch.float64)

    @abstractmethod
    def value(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def slope(self, values: Tensor) -> Tensor: ...

    @abstractmethod
    def repair_gradient(self, values: Tensor) -> Tensor | float:
        """The gradient of a loss that draws the input toward where the slope is large."""

    def forward(self, rows: Tensor) -> Tensor:
        return self._forward(rows, None)

    def can_share(self, slice_dim: int) -> bool:
        return True

    def forward_shared(self, slices: Tensor, overlap: Overlap) -> Tensor:
        return self._forward(slices, overlap)

    @property
    def is_repaired(self) -> bool:
        return self.training and self.options.self_repair_scale > 0

    def _forward(self, inputs: Tensor, overlap: Overlap | None) -> Tensor:
        if not (self.is_repaired and inputs.requires_grad):
            return self.value(inputs)
        inputs = inputs.view_as(inputs)  # The hook must not touch other readers' gradients.
        output = self.value(inputs)
        values = output.detach()
        strength = self.repair_strength(*self._totals(values, overlap))
        if strength.is_cpu and not strength.any():  # On a GPU, asking would cost more.
            return output
        if overlap:
            strength = (overlap.uses.T @ strength.view(len(overlap.uses), -1))[:, None]
        on_gradient(
            inputs, lambda grad: grad + (strength * self.repair_gradient(values)).to(grad.dtype)
        )
        return output

    def _totals(self, values: Tensor, overlap: Overlap | None) -> tuple[int, Tensor, Tensor]:
        rows = overlap.windows * values.shape[1] if overlap else values.numel() // self.input_dim

        def total(samples: Tensor) -> Tensor:
            if overlap:
                return (overlap.uses @ samples.sum(1).to(self.value_avg.dtype)).flatten()
            return samples.reshape(-1, self.input_dim).sum(0)

        return rows, total(values), total(self.slope(values))

    def repair_strength(self, rows: int, values: Tensor, slopes: Tensor) -> Tensor:
        """By unit: the scale where the slope is too low, and minus that where it is too high.

        It first takes in the totals over `rows` new rows.
        """
        add_to_averages(self.count, rows, (self.value_avg, values), (self.deriv_avg, slopes))
        options, (lower, upper) = self.options, self.slope_range
        if options.self_repair_lower_threshold is not None:
            lower = options.self_repair_lower_threshold
        if options.self_repair_upper_threshold is not None:
            upper = options.self_repair_upper_threshold
        slope = self.deriv_avg.view(-1, self._block_dim).mean(0)
        sign = (slope <= lower).to(slope.dtype)
        if upper is not None:
            sign -= (slope > upper).to(slope.dtype)
        return options.self_repair_scale * sign.repeat(self.input_dim // self._block_dim)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        unused = [name for name in ("value_avg", "deriv_avg") if not record[name].size]
        return super().from_record({key: record[key] for key in record if key not in unused})

    def to_record(self) -> Record:
        record = super().to_record()
        if not record["count"]:
            del record["value_avg"], record["deriv_avg"]
        if self._block_dim == self.input_dim:
            del record["block_dim"]
        return record


@register
class RectifiedLinearComponent(_Nonlinearity):
    """max(x, 0)."""

    slope_range = (0.05, 0.95)

    def value(self, inputs: Tensor) -> Tensor:
        return inputs.relu()

    def slope(self, values: Tensor) -> Tensor:
        return values.sign()

    def repair_gradient(self, values: Tensor) -> float:
        return -1.0


@register
class SigmoidComponent(_Nonlinearity):
    """1 / (1 + exp(-x))."""

    slope_range = (0.05, None)

    def value(self, inputs: Tensor) -> Tensor:
        return inputs.sigmoid()

    def slope(self, values: Tensor) -> Tensor:
        return values * (1 - values)

    def repair_gradient(self, values: Tensor) -> Tensor:
        return 2 * values - 1


@register
class TanhComponent(_Nonlinearity):
    """tanh(x)."""

    slope_range = (0.2, None)

    def value(self, inputs: Tensor) -> Tensor:
        return inputs.tanh()

    def slope(self, values: Tensor) -> Tensor:
        return 1 - values.square()

    def repair_gradient(self, values: Tensor) -> Tensor:
        return values
