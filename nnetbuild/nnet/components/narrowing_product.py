"""An affine map from several offsets of one wide input to a narrow output, on a CPU.

This is the first half of a TDNN-F layer. Its products wait for memory, and with one for each offset
they cross the input once for each. Here every block of the weight multiplies every frame in a
single product, and the narrow results are shifted and added.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from nnetbuild.bypass.conditions import can_bypass_torch
from nnetbuild.native.product import product
from nnetbuild.nnet.frames import Piece, zeros_outside
from nnetbuild.nnet.recorder import AffineRows, recorder_of

_LEAST_NARROWING = 3  # The input's width over that of all offsets' results.
_MOST_WASTE = 1.2  # The frames that are multiplied, over those that each offset needs.


class Offsets(NamedTuple):
    """The frames of the input that are read, and among those, the ones of each offset."""

    span: slice
    within: list[slice]


def narrowing_offsets(pieces: Sequence[Piece], outputs: int) -> Offsets | None:
    """Return the offsets of an input that suits `NarrowingAffine`, or else None."""
    source = pieces[0].source
    is_one_input = len(pieces) > 1 and all(piece.source is source for piece in pieces)
    is_narrowing = source.shape[-1] >= _LEAST_NARROWING * len(pieces) * outputs
    if not (is_one_input and is_narrowing and source.ndim == 3 and can_bypass_torch(source)):
        return None
    read = [range(len(source))[piece.frames] for piece in pieces]
    start, stop = min(frames.start for frames in read), max(frames.stop for frames in read)
    if any(frames.step != 1 for frames in read) or stop - start > _MOST_WASTE * len(read[0]):
        return None
    return Offsets(slice(start, stop), [slice(f.start - start, f.stop - start) for f in read])


class NarrowingAffine(torch.autograd.Function):
    """Gives (frames, sequences, outputs). `owner` is the component that the weight belongs to."""

    @staticmethod
    def forward(
        ctx: Any,
        owner: nn.Module,
        offsets: Offsets,
        weight: Tensor,
        bias: Tensor | None,
        source: Tensor,
    ) -> Tensor:
        inputs = source[offsets.span].contiguous()
        frames, sequences, width = inputs.shape
        stacked = torch.cat(torch.split(weight, width, dim=1))
        results = product(inputs.view(-1, width), stacked.T).view(frames, sequences, -1)
        by_offset = zip(torch.split(results, len(weight), dim=2), offsets.within, strict=True)
        first, second, *others = (result[within] for result, within in by_offset)
        output: Tensor = first + second
        for term in others if bias is None else [*others, bias]:
            output += term
        ctx.save_for_backward(stacked, inputs)
        ctx.owner, ctx.offsets, ctx.source_shape = owner, offsets, source.shape
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, derivative: Tensor) -> tuple[Tensor | None, ...]:
        offsets: Offsets = ctx.offsets
        stacked, inputs = ctx.saved_tensors
        _, _, needs_weight, needs_bias, needs_source = ctx.needs_input_grad
        frames, sequences, width = inputs.shape
        outputs = derivative.shape[2]
        d_results = derivative.new_zeros(frames, sequences, len(stacked))
        by_offset = torch.split(d_results, outputs, dim=2)
        for d_result, within in zip(by_offset, offsets.within, strict=True):
            d_result[within] = derivative
        d_results = d_results.flatten(0, 1)

        d_weight = d_source = None
        if needs_weight:
            d_stacked = product(d_results.T, inputs.view(-1, width))
            d_weight = torch.cat(torch.split(d_stacked, outputs), dim=1)
            if recorder := recorder_of(ctx.owner):
                rows = [inputs[within].flatten(0, 1) for within in offsets.within]
                recorder.rows[ctx.owner].append(AffineRows(rows, derivative.flatten(0, 1)))
        if needs_source:
            span = range(offsets.span.start, offsets.span.stop)
            d_source = zeros_outside(span, ctx.source_shape, stacked)
            product(d_results, stacked, out=d_source[offsets.span].view(-1, width))
        return None, None, d_weight, derivative.sum((0, 1)) if needs_bias else None, d_source
