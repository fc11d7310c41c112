"""Limiting the derivative that flows around a recurrence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nnetbuild.config.options import dimension
from nnetbuild.nnet.components.base import Component, register
from nnetbuild.nnet.components.layout import Field, Kind, Presence
from nnetbuild.nnet.frames import Frames, Piece, as_tensor, join
from nnetbuild.nnet.recorder import on_gradient
from nnetbuild.settings import setting


@dataclass(kw_only=True)
class TruncationOptions:
    """The options of a BackpropTruncationComponent."""

    dim: int = dimension()
    scale: float = setting(1.0, "Multiplies the value, so that old frames fade")
    clipping_threshold: float = setting(30.0, "Largest norm of a row's derivative", at_least=0)
    zeroing_threshold: float = setting(15.0, "At a boundary, larger ones become zero", at_least=0)
    zeroing_interval: int = dimension(20, doc="Frames between boundaries")
    recurrence_interval: int = dimension(1, doc="The recurrence's delay")


@register
class BackpropTruncationComponent(Component[TruncationOptions]):
    """Scales its input, y = scale x, and keeps the derivative in a recurrence from exploding.

    Let d be the derivative by one input row of `dim` values. Going backward, it becomes

        0                                     at a boundary, if |d| > zeroing-threshold
        d min(1, clipping-threshold / |d|)    otherwise

    Frame t of the minibatch's sequence n is at a boundary if (t - n) mod `zeroing-interval` is less
    than `recurrence-interval`. A threshold of 0 turns its part off.
    """

    options_type = TruncationOptions
    layout = (
        Field("Dim", Kind.INTEGER),
        Field("Scale", Kind.REAL, Presence.NEWER),
        Field("ClippingThreshold", Kind.REAL),
        Field("ZeroingThreshold", Kind.REAL),
        Field("ZeroingInterval", Kind.INTEGER),
        Field("RecurrenceInterval", Kind.INTEGER),
        Field("NumElementsClipped", Kind.DOUBLE),
        Field("NumElementsZeroed", Kind.DOUBLE),
        Field("NumElementsProcessed", Kind.DOUBLE),
        Field("NumZeroingBoundaries", Kind.DOUBLE),
    )
    examples = ("dim=6 scale=0.85 recurrence-interval=3",)

    def __init__(self, options: TruncationOptions) -> None:
        super().__init__(options, options.dim, options.dim)

    def forward_at(self, pieces: Sequence[Piece], frames: Frames) -> Tensor:
        output: Tensor = self(join(pieces), frames=frames)
        return output

    def forward(self, rows: Tensor, frames: Frames | None = None) -> Tensor:
        if frames is None:  # The rows are taken as frame 0 of as many sequences.
            one_frame = rows.reshape(1, -1, rows.shape[-1])
            return self.forward(one_frame, range(1)).view(rows.shape)
        if rows.requires_grad:
            rows = rows.view_as(rows)  # The hook must not touch other readers' gradients.
            on_gradient(rows, lambda derivative: self._limited(derivative, frames))
        return rows if self.options.scale == 1 else rows * self.options.scale

    def _limited(self, derivative: Tensor, frames: Frames) -> Tensor:
        """Return a derivative, (frames, sequences, dim), with its large rows zeroed or clipped."""
        frame_numbers = as_tensor(frames, derivative.device)
        limits = self.zeroing_limits(frame_numbers, derivative.shape[1], like=derivative)
        return derivative * self.limiting_factors(derivative, limits)

    def zeroing_limits(self, frames: Tensor, sequences: int, like: Tensor) -> Tensor:
        """Return the norm above which each row's derivative becomes zero, (frames, sequences, 1).

        `frames` holds the frames' numbers. The result has the type of `like`, and is infinite away
        from the boundaries.
        """
        options = self.options
        # Each sequence has its boundaries one frame later than the one before.
        phase = frames[:, None] - torch.arange(sequences, device=frames.device)
        at_boundary = phase % options.zeroing_interval < options.recurrence_interval
        limit = like.new_full((), options.zeroing_threshold or math.inf)
        return torch.where(at_boundary, limit, math.inf)[..., None]

    def limiting_factors(self, derivative: Tensor, zeroing_limits: Tensor) -> Tensor:
        """Return the factor, (..., 1), that zeroes, clips or keeps each row of a derivative."""
        norms: Tensor = torch.linalg.vector_norm(derivative, dim=-1, keepdim=True)
        is_kept = norms <= zeroing_limits
        if not self.options.clipping_threshold:
            return is_kept
        return is_kept / norms.div_(self.options.clipping_threshold).clamp_min_(1)
