"""The identity, with a limit on the derivative that passes back through it.

Where too many rows are clipped, self-repair turns the derivative toward smaller inputs, and keeps
its size. Kaldi adds twice the term on half the calls; here it is added on all.
"""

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
    dim: int = dimension()
    clipping_threshold: float = setting(15.0, "0 lets no derivative through", at_least=0)
    norm_based_clipping: bool = setting(False, "Limit each row's norm, and not each value")
    self_repair_clipped_proportion_threshold: float = setting(
        0.01, "With norm-based clipping: repair when more of the rows are clipped", at_least=0
    )
    self_repair_target: float = setting(0.0, "The size that inputs are led down to", at_least=0)
    self_repair_scale: float = setting(1.0, "0 turns it off", at_least=0)


@register
class ClipGradientComponent(Component[ClipGradientOptions]):
    """Passes its input on unchanged, and clips the derivative."""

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

    clipped_proportion: Tensor
    count: Tensor

    def __init__(self, options: ClipGradientOptions) -> None:
        super().__init__(options, options.dim, options.dim)
        self.declare_buffer("clipped_proportion", dtype=torch.float64)
        self.declare_buffer("count", dtype=torch.float64)

    def forward(self, rows: Tensor) -> Tensor:
        if not rows.requires_grad:
            return rows
        inputs, output = rows.detach(), rows.view_as(rows)  # Other readers' gradients stay whole.
        on_gradient(output, lambda gradient: self._clipped(gradient, inputs))
        return output

    def _clipped(self, gradient: Tensor, inputs: Tensor) -> Tensor:
        limit = self.options.clipping_threshold
        if not limit:
            return torch.zeros_like(gradient)
        if not self.options.norm_based_clipping:
            return gradient.clamp(-limit, limit)
        norms = _norms(gradient)
        gradient = gradient * (limit / norms.clamp_min(limit))
        if self.training:
            if self.options.self_repair_scale:
                gradient = self._repaired(gradient, norms.clamp_max(limit).sum(), inputs)
            clipped = self.clipped_proportion, (norms > limit).sum()
            add_to_averages(self.count, norms.numel(), clipped)
        return gradient

    def _repaired(self, gradient: Tensor, size: Tensor, inputs: Tensor) -> Tensor:
        """`size` is the sum of the gradient's row norms."""
        options, proportion = self.options, self.clipped_proportion
        excess = inputs - inputs.clamp(-options.self_repair_target, options.self_repair_target)
        weight = options.self_repair_scale * proportion * size / _norms(excess).sum()
        repaired = gradient + weight * excess
        factor = size / _norms(repaired).sum()  # Not finite where there is nothing to repair.
        needed = proportion > options.self_repair_clipped_proportion_threshold
        return torch.where(needed & factor.isfinite(), repaired * factor, gradient)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        before_repair = {"self_repair_clipped_proportion_threshold": 1.0, "self_repair_scale": 0.0}
        proportion = record["clipped"] / max(record["count"], 1)
        return super().from_record(before_repair | record | {"clipped_proportion": proportion})

    def to_record(self) -> Record:
        record = super().to_record()
        count = float(record["count"])
        clipped = float(record["clipped_proportion"]) * count
        return record | {"count": round(count), "clipped": round(clipped)}


def _norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return norms
