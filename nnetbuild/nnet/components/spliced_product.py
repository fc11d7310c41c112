"""An affine map of spliced frames, computed without making the splice.

Activations are time-major, so each offset is a contiguous block of rows, and the product is one
`addmm_` for each block of the weight's columns.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from nnetbuild.nnet.components.base import Piece, join
from nnetbuild.nnet.recorder import AffineRows, recorder_of

# Below this width, one product of a copy is faster than several thin products.
_NARROWEST_PIECE = 128


def spliced_affine(
    owner: nn.Module, pieces: Sequence[Piece], weight: Tensor, bias: Tensor
) -> Tensor:
    if weight.shape[1] < _NARROWEST_PIECE * len(pieces):
        pieces = [Piece(join(pieces), slice(None))]
    sources = {id(source): source for source, _ in pieces}
    spans = [(list(sources).index(id(source)), frames) for source, frames in pieces]
    apply: Any = _SplicedAffine.apply
    rows: Tensor = apply(owner, spans, weight, bias, *sources.values())
    return rows.view(*pieces[0].source[pieces[0].frames].shape[:-1], len(weight))


class _SplicedAffine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        owner: nn.Module,
        spans: list[tuple[int, slice]],
        weight: Tensor,
        bias: Tensor,
        *sources: Tensor,
    ) -> Tensor:
        blocks = [sources[index][frames].flatten(0, -2) for index, frames in spans]
        columns = weight.split_with_sizes([block.shape[1] for block in blocks], dim=1)
        output = bias.expand(len(blocks[0]), -1).clone(memory_format=torch.contiguous_format)
        for block, part in zip(blocks, columns, strict=True):
            output.addmm_(block.to(output.dtype), part.T)
        ctx.save_for_backward(weight, *blocks)
        ctx.owner, ctx.spans, ctx.shapes = owner, spans, [source.shape for source in sources]
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, derivative: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = ctx.saved_tensors
        blocks = [block.to(weight.dtype) for block in saved]  # They differ under autocast.
        widths = [block.shape[1] for block in blocks]
        derivative = derivative.contiguous()

        weight_grad = None
        if ctx.needs_input_grad[2]:
            weight_grad = torch.empty_like(weight)
            for block, part in zip(
                blocks, weight_grad.split_with_sizes(widths, dim=1), strict=True
            ):
                torch.mm(derivative.T, block, out=part)
            if recorder := recorder_of(ctx.owner):
                recorder.rows[ctx.owner].append(AffineRows(blocks, derivative))
        bias_grad = derivative.sum(0) if ctx.needs_input_grad[3] else None

        source_grads = [
            derivative.new_zeros(shape) if needed else None
            for shape, needed in zip(ctx.shapes, ctx.needs_input_grad[4:], strict=True)
        ]
        for (index, frames), part in zip(ctx.spans, weight.split(widths, dim=1), strict=True):
            if (grad := source_grads[index]) is None:
                continue
            target = grad[frames]
            if target.is_contiguous():
                target.view(-1, part.shape[1]).addmm_(derivative, part)
            else:
                target += (derivative @ part).view(target.shape)
        return None, None, weight_grad, bias_grad, *source_grads
