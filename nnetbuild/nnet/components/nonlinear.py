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
ROWS_REMEMBERED = 100_000

STATISTICS_FIELDS = (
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
NONLINEAR_LAYOUT = (
    Field("Dim", Kind.INTEGER),
    Field("BlockDim", Kind.INTEGER, Presence.IF_SET),
    *STATISTICS_FIELDS,
)


def add_to_averages(count: Tensor, rows: int, *totals: tuple[Tensor, Tensor]) -> None:
    """Take `rows` new rows into running averages over `count` rows, and update both in place.

    Each of `totals` pairs an average with the sum over the new rows. Old rows fade by the number
    of new ones, so it does not matter how many calls a minibatch takes. A sum that is not finite
    leaves its average as it was.
    """
    count.clamp_(max=ROWS_REMEMBERED).add_(rows)
    for average, total in totals:
        average += ((total - rows * average) / count).nan_to_num(0, 0, 0)


@dataclass(kw_only=True)
class NonlinearOptions:
    """The options of the ReLU, the sigmoid and tanh."""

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
    """A function of each value on its own, which keeps averages by unit for self-repair."""

    options_type = NonlinearOptions
    layout = NONLINEAR_LAYOUT
    examples = ("dim=6", "dim=6 block-dim=3 self-repair-lower-threshold=0.1")
    # By default, a unit is repaired if its average slope is outside these.
    lowest_slope: ClassVar[float]
    highest_slope: ClassVar[float | None] = None

    value_avg: Tensor
    deriv_avg: Tensor
    count: Tensor

    def __init__(self, options: NonlinearOptions) -> None:
        super().__init__(options, options.dim, options.dim)
        self._block_dim = block_size(options.block_dim, options.dim)
        if options.self_repair_upper_threshold is not None and self.highest_slope is None:
            raise InputError("self-repair-upper-threshold applies to ReLUs only; drop it")
        self.declare_buffer("value_avg", options.dim)
        self.declare_buffer("deriv_avg", options.dim)
        self.declare_buffer("count", dtype=torch.float64)

    @abstractmethod
    def value(self, inputs: Tensor) -> Tensor:
        """Return the function of each input."""

    @abstractmethod
    def slope(self, values: Tensor) -> Tensor:
        """Return the function's derivative at the inputs that gave `values`."""

    @abstractmethod
    def repair_gradient(self, values: Tensor) -> Tensor | float:
        """Return the gradient of a loss that draws the inputs toward where the slope is large."""

    def forward(self, rows: Tensor) -> Tensor:
        return self._forward(rows, None)

    def can_share(self, slice_dim: int) -> bool:
        return True

    def forward_shared(self, slices: Tensor, overlap: Overlap) -> Tensor:
        return self._forward(slices, overlap)

    @property
    def is_repaired(self) -> bool:
        """Whether self-repair acts on the gradients."""
        return self.training and self.options.self_repair_scale > 0

    def _forward(self, inputs: Tensor, overlap: Overlap | None) -> Tensor:
        if not (self.is_repaired and inputs.requires_grad):
            return self.value(inputs)
        inputs = inputs.view_as(inputs)  # The hook must not touch other readers' gradients.
        output = self.value(inputs)
        values = output.detach()
        strength = self.repair_strength(
            rows=self._count_rows(values, overlap),
            values=self._sum_by_unit(values, overlap),
            slopes=self._sum_by_unit(self.slope(values), overlap),
        )
        if strength.is_cpu and not strength.any():  # On a GPU, asking would cost more.
            return output
        if overlap:  # A shared slice gets the repairs of all the windows that hold it.
            strength_by_slice = strength.view(len(overlap.uses), -1)
            strength = (overlap.uses.T @ strength_by_slice)[:, None]

        def add_repair(gradient: Tensor) -> Tensor:
            return gradient + (strength * self.repair_gradient(values)).to(gradient.dtype)

        on_gradient(inputs, add_repair)
        return output

    def _count_rows(self, values: Tensor, overlap: Overlap | None) -> int:
        if overlap:
            return overlap.windows * values.shape[1]
        return values.numel() // self.input_dim

    def _sum_by_unit(self, values: Tensor, overlap: Overlap | None) -> Tensor:
        """Sum over the rows, to (dim,). A shared slice counts once in each window that holds it."""
        if overlap:
            return (overlap.uses @ values.sum(1).to(self.value_avg.dtype)).flatten()
        return values.reshape(-1, self.input_dim).sum(0)

    def repair_strength(self, rows: int, values: Tensor, slopes: Tensor) -> Tensor:
        """Update the averages, and return the weight of each unit's repair gradient, (dim,).

        `values` and `slopes`, (dim,), are sums over `rows` new rows. The weight is
        self-repair-scale where the average slope is too low, minus that where it is too high,
        and otherwise 0.
        """
        add_to_averages(self.count, rows, (self.value_avg, values), (self.deriv_avg, slopes))
        lowest, highest = self.healthy_slopes()
        slope = self.deriv_avg.view(-1, self._block_dim).mean(0)
        sign = (slope <= lowest).to(slope.dtype)
        if highest is not None:
            sign -= (slope > highest).to(slope.dtype)
        return self.options.self_repair_scale * sign.repeat(self.input_dim // self._block_dim)

    def healthy_slopes(self) -> tuple[float, float | None]:
        """Return the lowest and the highest average slope that need no repair."""
        lowest = self.options.self_repair_lower_threshold
        highest = self.options.self_repair_upper_threshold
        return (
            self.lowest_slope if lowest is None else lowest,
            self.highest_slope if highest is None else highest,
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        # Kaldi writes empty averages for a component that has seen no data.
        empty = [name for name in ("value_avg", "deriv_avg") if not record[name].size]
        return super().from_record({key: record[key] for key in record if key not in empty})

    def to_record(self) -> Record:
        record = super().to_record()
        if not record["count"]:
            del record["value_avg"], record["deriv_avg"]
        if self._block_dim == self.input_dim:
            del record["block_dim"]
        return record


@register
class RectifiedLinearComponent(_Nonlinearity):
    """Computes `max(x, 0)` for each of `dim` values: the ReLU.

    A unit's average slope is the share of frames on which it is positive. Self-repair raises the
    input of a unit that is seldom on, and lowers that of one that is nearly always on.
    """

    lowest_slope = 0.05
    highest_slope = 0.95

    def value(self, inputs: Tensor) -> Tensor:
        return inputs.relu()

    def slope(self, values: Tensor) -> Tensor:
        return values.sign()

    def repair_gradient(self, values: Tensor) -> float:
        return -1.0


@register
class SigmoidComponent(_Nonlinearity):
    """Computes `1 / (1 + exp(-x))` for each of `dim` values.

    Self-repair draws the input of a saturated unit toward 0, where the slope is largest (0.25).
    """

    lowest_slope = 0.05

    def value(self, inputs: Tensor) -> Tensor:
        return inputs.sigmoid()

    def slope(self, values: Tensor) -> Tensor:
        return values * (1 - values)

    def repair_gradient(self, values: Tensor) -> Tensor:
        return 2 * values - 1


@register
class TanhComponent(_Nonlinearity):
    """Computes `tanh(x)` for each of `dim` values.

    Self-repair draws the input of a saturated unit toward 0, where the slope is largest (1).
    """

    lowest_slope = 0.2

    def value(self, inputs: Tensor) -> Tensor:
        return inputs.tanh()

    def slope(self, values: Tensor) -> Tensor:
        return 1 - values.square()

    def repair_gradient(self, values: Tensor) -> Tensor:
        return values
