"""Components built on the 2-norm of part of a row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nnetbuild.bypass.conditions import can_bypass_torch
from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import Component, block_size, register
from nnetbuild.nnet.components.layout import Field, Kind, Presence, Record
from nnetbuild.nnet.frames import Piece, join
from nnetbuild.settings import setting

SMALLEST_RMS = 2.0**-33  # Kaldi's floor, relative to the target.


def _block_norms(blocks: Tensor) -> Tensor:
    """Return the 2-norms, (..., 1), of blocks (..., block_dim)."""
    norms: Tensor = torch.linalg.vector_norm(blocks, dim=-1, keepdim=True)
    return norms


def _block_rms(blocks: Tensor, target: float) -> Tensor:
    """Return the floored root mean squares, (..., 1), of blocks (..., block_dim)."""
    return (_block_norms(blocks) / math.sqrt(blocks.shape[-1])).clamp_min(SMALLEST_RMS * target)


class _Normalize(torch.autograd.Function):
    """Gives y = x * target / rms(x) for each block x, and rms(x) itself.

    Rows can be very wide, and autograd's own backward pass would cross them seven times.
    """

    @staticmethod
    def forward(ctx: Any, blocks: Tensor, target: float) -> tuple[Tensor, Tensor]:
        rms = _block_rms(blocks, target)
        ctx.target = target
        ctx.save_for_backward(blocks, rms)
        return blocks * (target * rms.reciprocal()), rms

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor, d_rms: Tensor) -> tuple[Tensor, None]:
        blocks, rms = ctx.saved_tensors
        scale = ctx.target / rms
        products = d_output * blocks
        d_rms = d_rms - products.sum(-1, keepdim=True) * scale / rms  # y depends on rms too.
        # The derivative of rms by x is x / (rms * block_dim), or 0 where the floor acts.
        is_above_floor = rms > SMALLEST_RMS * ctx.target
        along_input = torch.where(is_above_floor, d_rms / (rms * blocks.shape[-1]), 0)
        d_blocks = torch.mul(d_output, scale, out=products)
        return d_blocks.addcmul_(blocks, along_input), None


@dataclass(kw_only=True)
class NormalizeOptions:
    """The options of `NormalizeComponent`."""

    dim: int = dimension(aliases=("input-dim",))
    block_dim: int = dimension(0, doc="Normalize each block of this size on its own")
    target_rms: float = setting(1.0, above=0)
    add_log_stddev: bool = setting(False, "Append the log of each block's root mean square")


@register
class NormalizeComponent(Component[NormalizeOptions]):
    """Scales each row, or each block of a row, to a root mean square of `target-rms`.

    A block x becomes `x * target-rms / rms(x)`, where `rms(x) = sqrt(mean(x^2))` has a tiny floor.
    The output has `dim` values. With `add-log-stddev=true`, `log(rms(x))` follows each block, so
    there is one more value for each.
    """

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
        log_columns = options.dim // block_dim if options.add_log_stddev else 0
        super().__init__(options, options.dim, options.dim + log_columns)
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
        rows = join(pieces)
        is_copy = len(pieces) > 1  # Inference can then scale it in place.
        can_overwrite = is_copy and not rows.requires_grad
        if self.options.add_log_stddev or not (can_overwrite and can_bypass_torch(rows)):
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
    """The options of `PnormComponent`."""

    input_dim: int = dimension()
    output_dim: int = dimension()


@register
class PnormComponent(Component[PnormOptions]):
    """Cuts `input-dim` values into `output-dim` groups of neighbours, and gives their 2-norms.

    A group x gives `sqrt(sum(x^2))`. As in Kaldi's nnet3, p is always 2.
    """

    options_type = PnormOptions
    layout = (Field("InputDim", Kind.INTEGER), Field("OutputDim", Kind.INTEGER))
    examples = ("input-dim=6 output-dim=2",)

    def __init__(self, options: PnormOptions) -> None:
        super().__init__(options, options.input_dim, options.output_dim)
        if self.input_dim % self.output_dim:
            raise InputError(f"output-dim={self.output_dim} must divide input-dim={self.input_dim}")
        self._group = self.input_dim // self.output_dim  # The values in each.

    def forward(self, rows: Tensor) -> Tensor:
        groups = torch.unflatten(rows, -1, (-1, self._group))
        return _block_norms(groups)[..., 0]

    def can_share(self, slice_dim: int) -> bool:
        return slice_dim % self._group == 0
