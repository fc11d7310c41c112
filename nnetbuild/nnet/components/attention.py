"""Self-attention over a window of frames (Povey et al., 2018)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nnetbuild.config.limits import MAX_CONTEXT
from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import Component, Splice, register
from nnetbuild.nnet.components.layout import Field, Kind
from nnetbuild.nnet.frames import Piece, join
from nnetbuild.settings import setting


@dataclass(kw_only=True)
class AttentionOptions:
    """The options of a RestrictedAttentionComponent."""

    num_heads: int = dimension(1)
    key_dim: int = dimension(doc="Of one head's key")
    value_dim: int = dimension(doc="Of one head's value")
    num_left_inputs: int = setting(doc="Positions before t", at_least=0, at_most=MAX_CONTEXT)
    num_right_inputs: int = setting(doc="Positions after t", at_least=0, at_most=MAX_CONTEXT)
    time_stride: int = setting(1, "Frames between the positions", at_least=1, at_most=MAX_CONTEXT)
    num_left_inputs_required: int | None = setting(
        None, "Positions further out read zeros if missing. Default, or if negative: all"
    )
    num_right_inputs_required: int | None = setting(None, "The same after t")
    output_context: bool = setting(True, "Append the attention weights to each head's output")
    key_scale: float | None = setting(None, "Default, or if negative: 1/sqrt(key-dim)")

    def __post_init__(self) -> None:
        self.num_left_inputs_required = _required_inputs(
            "left", self.num_left_inputs_required, self.num_left_inputs
        )
        self.num_right_inputs_required = _required_inputs(
            "right", self.num_right_inputs_required, self.num_right_inputs
        )
        if self.key_scale is None or self.key_scale < 0:
            self.key_scale = self.key_dim**-0.5

    @property
    def num_positions(self) -> int:
        """How many frames one output frame attends to, its own included."""
        return self.num_left_inputs + 1 + self.num_right_inputs


def _required_inputs(side: str, required: int | None, inputs: int) -> int:
    """Return how many of one side's `inputs` must exist, which is all unless the option says."""
    if required is None or required < 0:
        return inputs
    if required > inputs:
        raise InputError(f"num-{side}-inputs-required is above num-{side}-inputs={inputs}")
    return required


class _Heads(NamedTuple):
    """The input at one position, split into its parts, each of shape (..., heads, width)."""

    key: Tensor
    value: Tensor
    query: Tensor
    position_scores: Tensor


@register
class RestrictedAttentionComponent(Component[AttentionOptions]):
    """Self-attention with several heads, over a fixed window of frames around t.

    The window has P = `num-left-inputs` + 1 + `num-right-inputs` positions, `time-stride` frames
    apart. For each head in turn, an input row holds a key (`key-dim` values), a value
    (`value-dim`), a query (`key-dim`), and a score for each position (P). With the query and the
    scores of frame t, and the key and the value at position p, a head computes

        weight[p] = softmax over p of (key-scale (query . key[p]) + score[p])
        output    = sum over p of weight[p] value[p]

    For each head in turn, an output row holds that output, and with `output-context` its P weights.
    """

    options_type = AttentionOptions
    layout = (
        Field("NumHeads", Kind.INTEGER),
        Field("KeyDim", Kind.INTEGER),
        Field("ValueDim", Kind.INTEGER),
        Field("NumLeftInputs", Kind.INTEGER),
        Field("NumRightInputs", Kind.INTEGER),
        Field("TimeStride", Kind.INTEGER),
        Field("NumLeftInputsRequired", Kind.INTEGER),
        Field("NumRightInputsRequired", Kind.INTEGER),
        Field("OutputContext", Kind.BOOLEAN),
        Field("KeyScale", Kind.REAL),
        Field("StatsCount", Kind.DOUBLE),
        Field("EntropyStats", Kind.DOUBLE_VECTOR),
        Field("PosteriorStats", Kind.DOUBLE_MATRIX),
    )
    examples = (
        "num-heads=2 key-dim=4 value-dim=3 num-left-inputs=2 num-right-inputs=1 time-stride=2",
        "key-dim=2 value-dim=3 num-left-inputs=3 num-right-inputs=2 num-left-inputs-required=1 "
        "num-right-inputs-required=0 output-context=false key-scale=0.5",
    )

    def __init__(self, options: AttentionOptions) -> None:
        positions = options.num_positions
        widths = [options.key_dim, options.value_dim, options.key_dim, positions]
        head_output_dim = options.value_dim + (positions if options.output_context else 0)
        super().__init__(
            options,
            input_dim=options.num_heads * sum(widths),
            output_dim=options.num_heads * head_output_dim,
        )
        self._widths = widths  # Of the parts in `_Heads`.

    def splice(self) -> Splice:
        options = self.options
        stride = options.time_stride

        def window(left: int | None, right: int | None) -> range:
            return range(-(left or 0) * stride, (right or 0) * stride + 1, stride)

        return Splice(
            offsets=window(options.num_left_inputs, options.num_right_inputs),
            required=window(options.num_left_inputs_required, options.num_right_inputs_required),
        )

    def forward(self, spliced: Tensor) -> Tensor:
        by_position = spliced.chunk(self.options.num_positions, dim=-1)
        return self.forward_pieces([Piece(rows) for rows in by_position])

    def forward_pieces(self, pieces: Sequence[Piece]) -> Tensor:
        options = self.options
        window = [self._split_heads(piece) for piece in pieces]
        centre = window[options.num_left_inputs]
        key_scores = torch.stack([(centre.query * heads.key).sum(-1) for heads in window], dim=-1)
        scores = key_scores * (options.key_scale or 0) + centre.position_scores
        weights = scores.softmax(-1)  # (..., heads, positions)
        terms = [
            weight[..., None] * heads.value
            for weight, heads in zip(weights.unbind(-1), window, strict=True)
        ]
        output = sum(terms[1:], start=terms[0])
        if options.output_context:
            output = torch.cat([output, weights], dim=-1)
        return output.flatten(-2)

    def _split_heads(self, piece: Piece) -> _Heads:
        by_head = torch.unflatten(join([piece]), -1, (self.options.num_heads, -1))
        return _Heads._make(by_head.split_with_sizes(self._widths, -1))
