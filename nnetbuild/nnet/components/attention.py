"""Self-attention over a window of frames (Povey et al., 2018)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nnetbuild.config.limits import MAX_CONTEXT
from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import Component, Splice, register
from nnetbuild.nnet.components.layout import Field, Kind
from nnetbuild.nnet.graph.frames import Piece, join
from nnetbuild.settings import setting


@dataclass(kw_only=True)
class AttentionOptions:
    num_heads: int = dimension(1)
    key_dim: int = dimension()
    value_dim: int = dimension()
    num_left_inputs: int = setting(at_least=0, at_most=MAX_CONTEXT)
    num_right_inputs: int = setting(at_least=0, at_most=MAX_CONTEXT)
    time_stride: int = setting(1, "Frames between the inputs", at_least=1, at_most=MAX_CONTEXT)
    num_left_inputs_required: int | None = setting(None, "Default, or if negative: all")
    num_right_inputs_required: int | None = setting(None, "Likewise")
    output_context: bool = setting(True, "Append the attention weights to each head's output")
    key_scale: float | None = setting(None, "Default, or if negative: 1/sqrt(key-dim)")

    def __post_init__(self) -> None:
        for side in ("left", "right"):
            count, required = (getattr(self, f"num_{side}_inputs{s}") for s in ("", "_required"))
            if required is None or required < 0:
                setattr(self, f"num_{side}_inputs_required", count)
            elif required > count:
                raise InputError(f"num-{side}-inputs-required is above num-{side}-inputs={count}")
        if self.key_scale is None or self.key_scale < 0:
            self.key_scale = self.key_dim**-0.5


@register
class RestrictedAttentionComponent(Component[AttentionOptions]):
    """Each head's input is a key, a value and a query, whose tail scores the positions."""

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
        positions = options.num_left_inputs + 1 + options.num_right_inputs
        widths = [options.key_dim, options.value_dim, options.key_dim, positions]
        head_output = options.value_dim + (positions if options.output_context else 0)
        super().__init__(options, options.num_heads * sum(widths), options.num_heads * head_output)
        self._widths = widths

    def splice(self) -> Splice:
        options, stride = self.options, self.options.time_stride

        def window(left: int | None, right: int | None) -> range:
            return range(-(left or 0) * stride, (right or 0) * stride + 1, stride)

        return Splice(
            window(options.num_left_inputs, options.num_right_inputs),
            window(options.num_left_inputs_required, options.num_right_inputs_required),
        )

    def forward(self, spliced: Tensor) -> Tensor:
        return self.forward_pieces([Piece(frame) for frame in spliced.chunk(self._widths[3], -1)])

    def forward_pieces(self, pieces: Sequence[Piece]) -> Tensor:
        options = self.options
        heads = (torch.unflatten(join([piece]), -1, (options.num_heads, -1)) for piece in pieces)
        frames = [head.split_with_sizes(self._widths, -1) for head in heads]
        _, _, query, position_scores = frames[options.num_left_inputs]
        scores = torch.stack([(query * key).sum(-1) for key, *_ in frames], dim=-1)
        weights = (scores * (options.key_scale or 0) + position_scores).softmax(-1)
        terms = [
            w[..., None] * frame[1] for w, frame in zip(weights.unbind(-1), frames, strict=True)
        ]
        output = sum(terms[1:], terms[0])
        if options.output_context:
            output = torch.cat([output, weights], dim=-1)
        return output.flatten(-2)
