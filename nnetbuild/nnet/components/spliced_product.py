"""An affine map of spliced frames, computed without making the splice.

With the input in parts x_1 .. x_n, and the weight's columns in blocks W_1 .. W_n to match,

    y = b + W_1 x_1 + ... + W_n x_n.

Activations are time-major, so the frames at one offset are a contiguous run of rows, and each term
is one matrix product with no copy. In a recurrence, the terms whose parts are known early are
computed for all frames at once, and only the late ones are added round by round.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from nnetbuild.native.product import product
from nnetbuild.nnet.components.narrowing_product import NarrowingAffine, narrowing_offsets
from nnetbuild.nnet.frames import Piece, join, zeros_outside
from nnetbuild.nnet.recorder import AffineRows, recorder_of

# Below this width, one product of a copy is faster than several thin products.
_NARROWEST_PIECE = 128


class LatePart(NamedTuple):
    """A part of the input that a recurrence has yet to compute."""

    columns: Tensor  # Its block of the weight, (outputs, width), detached.
    inputs: list[Tensor]  # The caller appends its rows, (rows, width), before the backward pass.


class _EarlyPart(NamedTuple):
    """A part of the input that is some frames of one of the product's source tensors."""

    source_index: int
    frames: slice


class _SplicedInput(NamedTuple):
    """Where each part of a product's input comes from."""

    owner: nn.Module  # The component under which natural gradient finds the rows.
    rows: int
    widths: list[int]
    parts: list[_EarlyPart | LatePart]


def spliced_affine(
    owner: nn.Module, pieces: Sequence[Piece], weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Return W x + b, (frames, sequences, outputs), where x is the `pieces` side by side.

    `weight` is (outputs, the sum of the pieces' widths), and belongs to the component `owner`.
    """
    if weight.shape[1] < _NARROWEST_PIECE * len(pieces):
        pieces = [Piece(join(pieces))]
    if offsets := narrowing_offsets(pieces, len(weight)):
        return _in_autocast(NarrowingAffine, (owner, offsets), weight, bias, [pieces[0].source])
    # Pieces of one tensor share one entry, so that they add to one gradient.
    sources = {id(source): source for source, _ in pieces}
    source_ids = list(sources)
    shape = pieces[0].source[pieces[0].frames].shape[:-1]
    spliced = _SplicedInput(
        owner,
        rows=shape.numel(),
        widths=[source.shape[-1] for source, _ in pieces],
        parts=[_EarlyPart(source_ids.index(id(source)), frames) for source, frames in pieces],
    )
    output = _in_autocast(_SplicedAffine, [spliced], weight, bias, list(sources.values()))
    return output.view(*shape, len(weight))


def deferred_affine(
    owner: nn.Module,
    weight: Tensor,
    bias: Tensor | None,
    early: Sequence[Tensor | None],
    widths: Sequence[int],
    rows: int,
) -> tuple[Tensor, list[LatePart]]:
    """Return the bias plus the terms that are known early, (rows, outputs), and the late parts.

    `early` has an entry for each of `widths`: that part of the input, (frames, sequences, width),
    or None if it is late. The caller adds the late terms, and appends their inputs to the late
    parts. The derivative of the sum is then that of the tensor returned here, so the gradient of
    the whole weight comes from this one autograd node.
    """
    sources: list[Tensor] = []
    parts: list[_EarlyPart | LatePart] = []
    for source, columns in zip(early, weight.detach().split_with_sizes(widths, 1), strict=True):
        if source is None:
            parts.append(LatePart(columns, inputs=[]))
        else:
            parts.append(_EarlyPart(len(sources), slice(None)))
            sources.append(source)
    spliced = _SplicedInput(owner, rows, list(widths), parts)
    output = _in_autocast(_SplicedAffine, [spliced], weight, bias, sources)
    return output, [part for part in parts if isinstance(part, LatePart)]


class RecurrentAffine:
    """An affine map inside a recurrence, whose late parts are added round by round.

    `round_sizes` counts the frames of each round, and `like` is any tensor of shape
    (frames, sequences, dim). The other arguments are those of `deferred_affine`.
    """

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
        sequences = like.shape[1]
        round_rows = [size * sequences for size in round_sizes]
        known, self._late_parts = deferred_affine(
            owner, weight, bias, early, widths, sum(round_rows)
        )
        self._keeps_inputs = known.requires_grad
        self._known_by_round = iter(known.split_with_sizes(round_rows))
        self._output_shape = (-1, sequences, len(weight))

    def advance(self, parts: Sequence[Tensor]) -> Tensor:
        """Return the next round's output, (frames, sequences, outputs), given its late parts."""
        output = next(self._known_by_round)
        for part, (columns, inputs) in zip(parts, self._late_parts, strict=True):
            rows = part.flatten(0, 1)
            output = torch.addmm(output, rows, columns.T)
            if self._keeps_inputs:
                inputs.append(rows.detach())
        return output.view(self._output_shape)


def _in_autocast(
    function: Any, facts: Sequence[Any], weight: Tensor, bias: Tensor | None, sources: list[Tensor]
) -> Tensor:
    """Apply an autograd function in the type that autocast wants, and return the weight's type."""
    dtype = _autocast_dtype(weight)
    operands = [weight, bias, *sources]
    converted = [None if operand is None else operand.to(dtype) for operand in operands]
    output: Tensor = function.apply(*facts, *converted)
    return output.to(weight.dtype)


def _autocast_dtype(weight: Tensor) -> torch.dtype:
    """Return the type in which to multiply by `weight`: its own, unless autocast lowers it."""
    device = weight.device.type
    if device != "meta" and weight.dtype == torch.float32 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return weight.dtype


class _SplicedAffine(torch.autograd.Function):
    """Adds up the early terms, and gives the gradient of the whole weight, late blocks included."""

    @staticmethod
    def forward(
        ctx: Any, spliced: _SplicedInput, weight: Tensor, bias: Tensor | None, *sources: Tensor
    ) -> Tensor:
        output = weight.new_empty(spliced.rows, len(weight))
        blocks = weight.split_with_sizes(spliced.widths, 1)
        early_inputs = []
        sum_so_far = bias
        for part, columns in zip(spliced.parts, blocks, strict=True):
            if isinstance(part, _EarlyPart):
                rows = sources[part.source_index][part.frames].flatten(0, -2)
                early_inputs.append(rows)
                sum_so_far = product(rows, columns.T, sum_so_far, output)
        if not early_inputs:
            output[:] = 0 if bias is None else bias
        ctx.save_for_backward(weight, *early_inputs)
        ctx.spliced = spliced
        ctx.source_shapes = [source.shape for source in sources]
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, derivative: Tensor) -> tuple[Tensor | None, ...]:
        spliced: _SplicedInput = ctx.spliced
        weight, *early_inputs = ctx.saved_tensors
        _, needs_weight, needs_bias, *needs_source = ctx.needs_input_grad
        derivative = derivative.contiguous()

        d_weight = None
        if needs_weight:
            inputs = _inputs_of_all_parts(spliced, early_inputs, weight.dtype)
            d_weight = torch.empty_like(weight)
            d_blocks = d_weight.split_with_sizes(spliced.widths, 1)
            for rows, d_columns in zip(inputs, d_blocks, strict=True):
                product(derivative.T, rows, out=d_columns)
            if recorder := recorder_of(spliced.owner):
                recorder.rows[spliced.owner].append(AffineRows(inputs, derivative))
        d_bias = derivative.sum(0) if needs_bias else None

        d_sources: list[Tensor | None] = [None] * len(needs_source)
        blocks = weight.split_with_sizes(spliced.widths, 1)
        for part, columns in zip(spliced.parts, blocks, strict=True):
            if isinstance(part, _EarlyPart) and needs_source[part.source_index]:
                index = part.source_index
                d_sources[index] = _add_source_gradient(
                    d_sources[index], ctx.source_shapes[index], part.frames, derivative, columns
                )
        return None, d_weight, d_bias, *d_sources


def _inputs_of_all_parts(
    spliced: _SplicedInput, early_inputs: Sequence[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    """Return each part's rows, (rows, width), once the recurrence has supplied the late ones."""
    early = iter(early_inputs)
    return [
        next(early) if isinstance(part, _EarlyPart) else torch.cat(part.inputs).to(dtype)
        for part in spliced.parts
    ]


def _add_source_gradient(
    d_source: Tensor | None, shape: torch.Size, frames: slice, derivative: Tensor, columns: Tensor
) -> Tensor:
    """Add derivative @ columns to some frames of a source's gradient, and return that gradient.

    `d_source` is None for the first part that reads the source.
    """
    is_first = d_source is None
    if d_source is None:
        d_source = zeros_outside(range(shape[0])[frames], shape, columns)
    d_frames = d_source[frames]
    if d_frames.is_contiguous():
        rows = d_frames.view(-1, columns.shape[1])
        product(derivative, columns, None if is_first else rows, rows)
    else:
        d_frames += product(derivative, columns).view(d_frames.shape)
    return d_source
