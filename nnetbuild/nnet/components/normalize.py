"""Components built on the 2-norm of part of a row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.native.product import can_bypass_torch
from nnetbuild.nnet.components.base import Component, block_size, register
from nnetbuild.nnet.components.layout import Field, Kind, Presence, Record
from nnetbuild.nnet.graph.frames import Piece, join
from nnetbuild.settings import setting

SMALLEST_RMS = 2.0**-33


def _block_norms(blocks: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(blocks, dim=-1, keepdim=True)
    return norms


def _block_rms(blocks: Tensor, target: float) -> Tensor:
    return (_block_norms(blocks) / math.sqrt(blocks.shape[-1])).clamp_min(SMALLEST_RMS * target)


class _Normalize(torch.autograd.Function):
    """Rows can be very wide, and autograd's own backward pass would cross them seven times."""

    @staticmethod
    def forward(ctx: Any, blocks: Tensor, target: float) -> tuple[Tensor, Tensor]:
        ctx.floor, ctx.target = SMALLEST_RMS * target, target
        rms = _block_rms(blocks, target)
        ctx.save_for_backward(blocks, rms)
        return blocks * (target * rms.reciprocal()), rms

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, derivative: Tensor, d_rms: Tensor) -> tuple[Tensor, None]:
        blocks, rms = ctx.saved_tensors
        scale, gradient = ctx.target / rms, derivative * blocks
        d_rms = d_rms - gradient.sum(-1, keepdim=True) * scale / rms
        along = torch.where(rms > ctx.floor, d_rms / (rms * blocks.shape[-1]), 0)
        return torch.mul(derivative, scale, out=gradient).addcmul_(blocks, along), None


@dataclass(kw_only=True)
class NormalizeOptions:
    dim: int = dimension(aliases=("input-dim",))
    block_dim: int = dimension(0, doc="Normalize each block of this size on its own")
    target_rms: float = setting(1.0, above=0)
    add_log_stddev: bool = setting(False, "Append the log of each block's root mean square")


@register
class NormalizeComponent(Component[NormalizeOptions]):
    """Scales each row to a fixed root mean square."""

    options_type = NormalizeOptions
    layout = (
        Field("Dim", Kind.INTEGER, Presence.OBSOLETE, name="dim"),
        Field("InputDim", Kind.INTEGER, Presence.NEWER, name="dim"),
        Field("BlockDim", Kind.INTEGER, Presence.IF_SET),
        Field("TargetRms", Kind.REAL, Presence.NEWER),
        Field("AddLogStddev", Kind.BOOLEAN, Presence.NEWER),
        Field("ValueAvg", Kind.VECTOR, Presence.OBSOLETE),
        Field("DerivAvg", Kind.VECTOR, Presence.OBSOLETE),
        Field("Count", Kind.DOUBLE, Presence.OBSOLETE),
    )
    examples = ("dim=6", "input-dim=6 block-dim=3 target-rms=0.5 add-log-stddev=true")

    def __init__(self, options: NormalizeOptions) -> None:
        block_dim = block_size(options.block_dim, options.dim)
        added = options.dim // block_dim if options.add_log_stddev else 0
        super().__init__(options, options.dim, options.dim + added)
        self._block_dim = block_dim

    def forward(self, rows: Tensor) -> Tensor:
        target = self.options.target_rms
        blocks = torch.unflatten(rows, -1, (-1, self._block_dim))
        apply: Any = _Normalize.apply
        blocks, rms = apply(blocks, target)
        if self.options.add_log_stddev:
            blocks = torch.cat([blocks, rms.log()], dim=-1)
        return blocks.flatten(-2)

    def forward_pieces(self, pieces: Sequence[Piece]) -> Tensor:
        """Joining pieces makes a copy, which inference can scale in place."""
        rows = join(pieces)
        is_ours = len(pieces) > 1 and not (rows.requires_grad or self.has_hooks)
        if self.options.add_log_stddev or not (is_ours and can_bypass_torch(rows)):
            result: Tensor = self(rows)
            return result
        target = self.options.target_rms
        blocks = torch.unflatten(rows, -1, (-1, self._block_dim))
        return blocks.mul_(target * _block_rms(blocks, target).reciprocal()).flatten(-2)

    def can_share(self, slice_dim: int) -> bool:
        return slice_dim % self._block_dim == 0

    def to_record(self) -> Record:
        whole_rows = self._block_dim == self.input_dim
        return super().to_record() | {"block_dim": 0 if whole_rows else self._block_dim}


@dataclass(kw_only=True)
class PnormOptions:
    input_dim: int = dimension()
    output_dim: int = dimension()


@register
class PnormComponent(Component[PnormOptions]):
    """The 2-norm of each group of input-dim / output-dim neighbouring values."""

    options_type = PnormOptions
    layout = (Field("InputDim", Kind.INTEGER), Field("OutputDim", Kind.INTEGER))
    examples = ("input-dim=6 output-dim=2",)

    def __init__(self, options: PnormOptions) -> None:
        super().__init__(options, options.input_dim, options.output_dim)
        self._group, rest = divmod(self.input_dim, self.output_dim)
        if rest:
            raise InputError(f"output-dim={self.output_dim} must divide input-dim={self.input_dim}")

    def forward(self, rows: Tensor) -> Tensor:
        return _block_norms(torch.unflatten(rows, -1, (-1, self._group)))[..., 0]

    def can_share(self, slice_dim: int) -> bool:
        return slice_dim % self._group == 0
