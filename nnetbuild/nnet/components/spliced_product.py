"""An affine map of spliced frames, computed without making the splice.

Activations are time-major, so each offset is a contiguous block of rows, and there is one product
for each block of the weight's columns.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from nnetbuild.native.product import product
from nnetbuild.nnet.graph.frames import Piece, join, zeros_outside
from nnetbuild.nnet.recorder import AffineRows, recorder_of

# Below this width, one product of a copy is faster than several thin products.
_NARROWEST_PIECE = 128


class _Job(NamedTuple):
    """Each block of columns is frames of a source, or a list that a recurrence fills in later."""

    owner: nn.Module
    rows: int
    widths: list[int]
    blocks: list[tuple[int, slice] | list[Tensor]]
    low_precision: torch.dtype | None = None  # Of the products alone, under autocast.


def spliced_affine(
    owner: nn.Module, pieces: Sequence[Piece], weight: Tensor, bias: Tensor | None
) -> Tensor:
    if weight.shape[1] < _NARROWEST_PIECE * len(pieces):
        pieces = [Piece(join(pieces))]
    sources = {id(source): source for source, _ in pieces}
    shape = pieces[0].source[pieces[0].frames].shape[:-1]
    job = _Job(
        owner,
        shape.numel(),
        [source.shape[-1] for source, _ in pieces],
        [(list(sources).index(id(source)), frames) for source, frames in pieces],
    )
    return _product(job, weight, bias, list(sources.values())).view(*shape, len(weight))


def deferred_affine(
    owner: nn.Module,
    weight: Tensor,
    bias: Tensor | None,
    early: Sequence[Tensor | None],
    widths: Sequence[int],
    rows: int,
) -> tuple[Tensor, list[tuple[Tensor, list[Tensor]]]]:
    """The product with the parts of the input that are known `early`.

    For each other part come its columns of the weight, detached, and a list that must be given
    its rows. The weight's gradient then comes from this one product, whose derivative is the
    layer's own.
    """
    job, sources, late = _Job(owner, rows, list(widths), []), list[Tensor](), []
    for part, columns in zip(early, weight.detach().split_with_sizes(widths, 1), strict=True):
        if part is None:
            late.append((columns, seen := list[Tensor]()))
            job.blocks.append(seen)
        else:
            job.blocks.append((len(sources), slice(None)))
            sources.append(part)
    return _product(job, weight, bias, sources), late


class RecurrentAffine:
    """An affine layer inside a cycle, whose late parts are added round by round."""

    def __init__(
        self,
        owner: nn.Module,
        weight: Tensor,
        bias: Tensor | None,
        early: Sequence[Tensor | None],
        widths: Sequence[int],
        round_sizes: list[int],
        like: Tensor,
    ) -> None:
        rows = sum(round_sizes) * like.shape[1]
        known, self._late = deferred_affine(owner, weight, bias, early, widths, rows)
        self._keeps_inputs = known.requires_grad
        self._rounds = iter(known.split_with_sizes([size * like.shape[1] for size in round_sizes]))
        self._shape = -1, like.shape[1], len(weight)

    def advance(self, parts: Sequence[Tensor]) -> Tensor:
        output = next(self._rounds)
        for part, (columns, seen) in zip(parts, self._late, strict=True):
            rows = part.flatten(0, 1)
            output = torch.addmm(output, rows, columns.T)
            if self._keeps_inputs:
                seen.append(rows.detach())
        return output.view(self._shape)


def _product(job: _Job, weight: Tensor, bias: Tensor | None, sources: list[Tensor]) -> Tensor:
    kind = weight.device.type
    if kind != "meta" and weight.dtype == torch.float32 and torch.is_autocast_enabled(kind):
        job = job._replace(low_precision=torch.get_autocast_dtype(kind))
    apply: Any = _SplicedAffine.apply
    rows: Tensor = apply(job, weight, bias, *sources)
    return rows


def _multiply(
    left: Tensor, right: Tensor, addend: Tensor | None, out: Tensor, low: torch.dtype | None
) -> Tensor:
    if not low:
        return product(left, right, addend, out)
    result = left.to(low) @ right.to(low)
    return out.copy_(result) if addend is None else torch.add(addend, result, out=out)


class _SplicedAffine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, job: _Job, weight: Tensor, bias: Tensor | None, *sources: Tensor
    ) -> Tensor:
        output = weight.new_empty(job.rows, len(weight))
        inputs, so_far = [], bias
        for block, columns in zip(job.blocks, weight.split_with_sizes(job.widths, 1), strict=True):
            if isinstance(block, tuple):
                # The types differ under autocast.
                inputs.append(sources[block[0]][block[1]].flatten(0, -2).to(weight.dtype))
                so_far = _multiply(inputs[-1], columns.T, so_far, output, job.low_precision)
        if not inputs:
            output[:] = 0 if bias is None else bias
        ctx.save_for_backward(weight, *inputs)
        ctx.job, ctx.shapes = job, [source.shape for source in sources]
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, derivative: Tensor) -> tuple[Tensor | None, ...]:
        job: _Job = ctx.job
        weight, *saved = ctx.saved_tensors
        derivative = derivative.contiguous()

        weight_grad = None
        if ctx.needs_input_grad[1]:
            inputs = [
                saved.pop(0) if isinstance(block, tuple) else torch.cat(block).to(weight.dtype)
                for block in job.blocks
            ]
            weight_grad = torch.empty_like(weight)
            for rows, columns in zip(
                inputs, weight_grad.split_with_sizes(job.widths, 1), strict=True
            ):
                _multiply(derivative.T, rows, None, columns, job.low_precision)
            if recorder := recorder_of(job.owner):
                recorder.rows[job.owner].append(AffineRows(inputs, derivative))
        bias_grad = derivative.sum(0) if ctx.needs_input_grad[2] else None

        source_grads: list[Tensor | None] = [None] * len(ctx.shapes)
        for block, columns in zip(job.blocks, weight.split_with_sizes(job.widths, 1), strict=True):
            if not isinstance(block, tuple) or not ctx.needs_input_grad[3 + block[0]]:
                continue
            (index, frames), shape = block, ctx.shapes[block[0]]
            is_first = (grad := source_grads[index]) is None
            if grad is None:
                grad = source_grads[index] = zeros_outside(range(shape[0])[frames], shape, weight)
            target = grad[frames]
            if target.is_contiguous():
                rows = target.view(-1, columns.shape[1])
                _multiply(derivative, columns, None if is_first else rows, rows, job.low_precision)
            else:
                target += product(derivative, columns).view(target.shape)
        return None, weight_grad, bias_grad, *source_grads
