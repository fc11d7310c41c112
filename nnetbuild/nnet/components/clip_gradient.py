"""The identity, with a limit on the derivative that passes back through it."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from nnetbuild.config.options import dimension
from nnetbuild.nnet.components.base import Component, register
from nnetbuild.nnet.components.layout import Field, Kind, Presence, Record
from nnetbuild.nnet.components.nonlinear import add_to_averages
from nnetbuild.nnet.recorder import on_gradient
from nnetbuild.settings import setting


@dataclass(kw_only=True)
class ClipGradientOptions:
    """The options of a ClipGradientComponent."""

    dim: int = dimension()
    clipping_threshold: float = setting(15.0, "0 lets no derivative through", at_least=0)
    norm_based_clipping: bool = setting(False, "Limit each row's norm, and not each value")
    self_repair_clipped_proportion_threshold: float = setting(
        0.01, "With norm-based clipping: repair when more of the rows are clipped", at_least=0
    )
    self_repair_target: float = setting(0.0, "The size that inputs are led down to", at_least=0)
    self_repair_scale: float = setting(1.0, "The repair's strength; 0 turns it off", at_least=0)


@register
class ClipGradientComponent(Component[ClipGradientOptions]):
    """Passes its `dim` values on unchanged, y = x, and clips the derivative.

    Each value of the derivative is held within plus or minus `clipping-threshold`. With
    `norm-based-clipping`, each row d of it instead becomes d min(1, `clipping-threshold` / |d|).

    Where too many rows are clipped by their norm, self-repair turns the derivative toward smaller
    inputs, and keeps its size. Kaldi adds twice that term on half the calls; here it is on all.
    """

    options_type = ClipGradientOptions
    layout = (
        Field("Dim", Kind.INTEGER),
        Field("ClippingThreshold", Kind.REAL),
        Field("NormBasedClipping", Kind.BOOLEAN),
        Field("SelfRepairClippedProportionThreshold", Kind.REAL, Presence.NEWER),
        Field("SelfRepairTarget", Kind.REAL, Presence.NEWER),
        Field("SelfRepairScale", Kind.REAL, Presence.NEWER),
        Field("NumElementsClipped", Kind.INTEGER, name="clipped"),
        Field("NumElementsProcessed", Kind.INTEGER, name="count"),
        Field("NumSelfRepaired", Kind.INTEGER, Presence.NEWER),
        Field("NumBackpropped", Kind.INTEGER, Presence.NEWER),
    )
    examples = ("dim=6 clipping-threshold=30 norm-based-clipping=true", "dim=6")

    clipped_proportion: Tensor  # Of recent rows, the share whose derivative was clipped.
    count: Tensor  # The rows behind that average.

    def __init__(self, options: ClipGradientOptions) -> None:
        super().__init__(options, options.dim, options.dim)
        self.declare_buffer("clipped_proportion", dtype=torch.float64)
        self.declare_buffer("count", dtype=torch.float64)

    def forward(self, rows: Tensor) -> Tensor:
        if not rows.requires_grad:
            return rows
        inputs = rows.detach()
        output = rows.view_as(rows)  # The hook must not touch other readers' gradients.
        on_gradient(output, lambda gradient: self._clipped(gradient, inputs))
        return output

    def _clipped(self, gradient: Tensor, inputs: Tensor) -> Tensor:
        """Return the gradient by `inputs`, clipped, and in training also repaired."""
        limit = self.options.clipping_threshold
        if not limit:
            return torch.zeros_like(gradient)
        if not self.options.norm_based_clipping:
            return gradient.clamp(-limit, limit)
        norms = _row_norms(gradient)
        gradient = gradient * (limit / norms.clamp_min(limit))
        if self.training:
            if self.options.self_repair_scale:
                gradient = self._repaired(gradient, inputs, size=norms.clamp_max(limit).sum())
            clipped_rows = (norms > limit).sum()
            add_to_averages(self.count, norms.numel(), (self.clipped_proportion, clipped_rows))
        return gradient

    def _repaired(self, gradient: Tensor, inputs: Tensor, size: Tensor) -> Tensor:
        """Return the gradient plus a term that leads large inputs down, if many rows are clipped.

        `size` is the sum of the gradient's row norms, which the result keeps.
        """
        options = self.options
        proportion = self.clipped_proportion
        excess = inputs - inputs.clamp(-options.self_repair_target, options.self_repair_target)
        weight = options.self_repair_scale * proportion * size / _row_norms(excess).sum()
        repaired = gradient + weight * excess
        factor = size / _row_norms(repaired).sum()  # Not finite where there is nothing to repair.
        is_needed = proportion > options.self_repair_clipped_proportion_threshold
        return torch.where(is_needed & factor.isfinite(), repaired * factor, gradient)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        # An older file has no fields for self-repair, and so has it off.
        no_repair = {"self_repair_clipped_proportion_threshold": 1.0, "self_repair_scale": 0.0}
        proportion = record["clipped"] / max(record["count"], 1)
        return super().from_record(no_repair | record | {"clipped_proportion": proportion})

    def to_record(self) -> Record:
        record = super().to_record()
        count = float(record["count"])
        clipped = float(record["clipped_proportion"]) * count
        return record | {"count": round(count), "clipped": round(clipped)}


def _row_norms(rows: Tensor) -> Tensor:
    """Return the Euclidean norms, (..., 1), of rows of shape (..., dim)."""
    norms: Tensor = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return norms
