"""An affine map of several frames, of which time-delay neural networks are made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from nnetbuild.config.limits import MAX_CONTEXT
from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import Splice, register
from nnetbuild.nnet.components.layout import Field, Kind, Presence, Record
from nnetbuild.nnet.components.spliced_product import spliced_affine
from nnetbuild.nnet.components.updatable import (
    AFFINE_RANK_IN,
    AFFINE_RANK_OUT,
    UPDATABLE_HEADER,
    FisherOptions,
    NaturalGradientOptions,
    WeightAndBiasOptions,
    WeightMatrixComponent,
    capped_rank,
)
from nnetbuild.nnet.frames import Piece
from nnetbuild.settings import setting

_UPDATE_PERIOD = 4  # Steps between updates of the Fisher estimates.
_DEFAULT_ALPHA = 4.0


@dataclass(kw_only=True)
class TdnnOptions(WeightAndBiasOptions):
    """The options of a TdnnComponent."""

    input_dim: int = dimension(doc="Of one frame")
    output_dim: int = dimension()
    time_offsets: tuple[int, ...] = setting(
        doc="The frames that it reads, relative to t", at_least=-MAX_CONTEXT, at_most=MAX_CONTEXT
    )
    use_bias: bool = setting(True)
    bias_mean: float = setting(0.0, "Of the initial bias")
    orthonormal_constraint: float = setting(
        0.0, "Keep the weights semi-orthogonal at this scale; negative lets the scale float"
    )
    use_natural_gradient: bool = setting(True, "False gives plain gradient descent")
    rank_in: int = setting(
        -1, "Of the input's Fisher estimate. Default: min(20, (fan-in + 1) / 2)", at_least=1
    )
    rank_out: int = setting(
        -1, "Of the output's Fisher estimate. Default: min(80, (output-dim + 1) / 2)", at_least=1
    )
    alpha_in: float = setting(_DEFAULT_ALPHA, "Smoothing of the input's estimate", at_least=0)
    alpha_out: float = setting(_DEFAULT_ALPHA, "Smoothing of the output's estimate", at_least=0)
    num_samples_history: float = setting(2000.0, "Rows that the estimates remember", above=0)

    @property
    def fan_in(self) -> int:
        """The dimension of the spliced input."""
        return self.input_dim * len(self.time_offsets)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.time_offsets or len(set(self.time_offsets)) < len(self.time_offsets):
            raise InputError("time-offsets must list one offset or more, each once")
        if self.bias_mean and (self.matrix is not None or not self.use_bias):
            raise InputError("bias-mean has no effect with matrix= or use-bias=false; drop it")
        if self.rank_in < 0:
            self.rank_in = capped_rank(AFFINE_RANK_IN, self.fan_in)
        if self.rank_out < 0:
            self.rank_out = capped_rank(AFFINE_RANK_OUT, self.output_dim)


@register
class TdnnComponent(WeightMatrixComponent[TdnnOptions]):
    """An affine map of the input at several frames, such as one factor of a TDNN-F layer.

        y[t] = b + sum over k of W[k] x[t + time-offsets[k]]

    Each W[k] has the shape (`output-dim`, `input-dim`). The weight matrix holds them side by side,
    so its fan-in is `input-dim` times the number of offsets.
    """

    options_type = TdnnOptions
    layout = (
        *UPDATABLE_HEADER,
        Field("TimeOffsets", Kind.INTEGERS),
        Field("LinearParams", Kind.MATRIX, name="weight", shape=("output_dim",)),
        Field("BiasParams", Kind.VECTOR, name="bias"),
        Field("OrthonormalConstraint", Kind.REAL),
        Field("UseNaturalGradient", Kind.BOOLEAN),
        Field("NumSamplesHistory", Kind.REAL),
        Field("Alpha", Kind.REAL, Presence.OBSOLETE, name="alpha_in"),
        Field("AlphaInOut", Kind.REAL, Presence.NEWER, name="alpha_in"),
        Field("", Kind.REAL, name="alpha_out"),
        Field("RankInOut", Kind.INTEGER, name="rank_in"),
        Field("", Kind.INTEGER, name="rank_out"),
    )
    examples = (
        "input-dim=6 output-dim=8 time-offsets=-1,0,2 max-change=0.75",
        "input-dim=7 output-dim=4 time-offsets=0,3 use-bias=false alpha-in=2 rank-out=2",
    )

    def __init__(self, options: TdnnOptions) -> None:
        super().__init__(options, options.input_dim, options.output_dim)
        self.declare_weights(options.output_dim, options.fan_in, bias=options.use_bias)

    def initial_values(self) -> Mapping[str, Any]:
        values = dict(super().initial_values())
        if self.options.use_bias:
            values["bias"] = values["bias"] + self.options.bias_mean
        return values

    def splice(self) -> Splice:
        return Splice(offsets=self.options.time_offsets, required=self.options.time_offsets)

    def forward(self, spliced: Tensor) -> Tensor:
        return self.forward_pieces([Piece(spliced[None])])[0]

    def forward_pieces(self, pieces: Sequence[Piece]) -> Tensor:
        return spliced_affine(self, pieces, self.weight, self.bias)

    def affine_map(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias

    def natural_gradient(self) -> NaturalGradientOptions | None:
        options = self.options
        if not options.use_natural_gradient:
            return None
        history = options.num_samples_history
        return NaturalGradientOptions(
            input=FisherOptions(options.rank_in, options.alpha_in, _UPDATE_PERIOD, history),
            output=FisherOptions(options.rank_out, options.alpha_out, _UPDATE_PERIOD, history),
            from_rows=True,
        )

    @property
    def orthonormal_constraint(self) -> float:
        return self.options.orthonormal_constraint

    @classmethod
    def from_record(cls, record: Record) -> Self:
        num_offsets = max(len(record["time_offsets"]), 1)  # The options report an empty list.
        derived = {
            "input_dim": record["weight"].shape[1] // num_offsets,
            "use_bias": bool(record["bias"].size),
            "alpha_out": record.get("alpha_in", _DEFAULT_ALPHA),  # Older files have one alpha.
        }
        return super().from_record(derived | record)
