"""An affine map of several frames."""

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
    UPDATABLE_HEADER,
    FisherOptions,
    NaturalGradientOptions,
    UpdatableComponent,
    UpdatableOptions,
)
from nnetbuild.nnet.graph.frames import Piece
from nnetbuild.settings import setting

_UPDATE_PERIOD = 4


@dataclass(kw_only=True)
class TdnnOptions(UpdatableOptions):
    input_dim: int = dimension(doc="Of one frame")
    output_dim: int = dimension()
    time_offsets: tuple[int, ...] = setting(at_least=-MAX_CONTEXT, at_most=MAX_CONTEXT)
    use_bias: bool = setting(True)
    bias_mean: float = setting(0.0)
    orthonormal_constraint: float = setting(
        0.0, "Keep the weights semi-orthogonal at this scale; negative lets the scale float"
    )
    use_natural_gradient: bool = setting(True)
    rank_in: int = setting(-1, "Default: min(20, (spliced dimension + 1) / 2)", at_least=1)
    rank_out: int = setting(-1, "Default: min(80, (output-dim + 1) / 2)", at_least=1)
    alpha_in: float = setting(4.0, at_least=0)
    alpha_out: float = setting(4.0, at_least=0)
    num_samples_history: float = setting(2000.0, above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.time_offsets or len(set(self.time_offsets)) < len(self.time_offsets):
            raise InputError("time-offsets must list one offset or more, each once")
        if self.bias_mean and (self.matrix is not None or not self.use_bias):
            raise InputError("bias-mean has no effect with matrix= or use-bias=false; drop it")
        if self.rank_in < 0:
            self.rank_in = min(20, (self.input_dim * len(self.time_offsets) + 1) // 2)
        if self.rank_out < 0:
            self.rank_out = min(80, (self.output_dim + 1) // 2)


@register
class TdnnComponent(UpdatableComponent[TdnnOptions]):
    """An affine map of its input at each of `time-offsets`: one factor of a TDNN-F layer."""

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
        fan_in = options.input_dim * len(options.time_offsets)
        self.declare_weights(options.output_dim, fan_in, bias=options.use_bias)

    def initial_values(self) -> Mapping[str, Any]:
        values = dict(super().initial_values())
        if self.options.use_bias:
            values["bias"] = values["bias"] + self.options.bias_mean
        return values

    def splice(self) -> Splice:
        return Splice(self.options.time_offsets, self.options.time_offsets)

    def forward(self, spliced: Tensor) -> Tensor:
        return self.forward_pieces([Piece(spliced[None])])[0]

    def forward_pieces(self, pieces: Sequence[Piece]) -> Tensor:
        return spliced_affine(self, pieces, self.weight, self.bias)

    def affine_map(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias

    def natural_gradient(self) -> NaturalGradientOptions | None:
        options = self.options
        input_side, output_side = (
            FisherOptions(rank, alpha, _UPDATE_PERIOD, options.num_samples_history)
            for rank, alpha in (
                (options.rank_in, options.alpha_in),
                (options.rank_out, options.alpha_out),
            )
        )
        both = NaturalGradientOptions(input_side, output_side, from_rows=True)
        return both if options.use_natural_gradient else None

    @property
    def orthonormal_constraint(self) -> float:
        return self.options.orthonormal_constraint

    @classmethod
    def from_record(cls, record: Record) -> Self:
        derived = {
            "input_dim": record["weight"].shape[1] // max(len(record["time_offsets"]), 1),
            "use_bias": bool(record["bias"].size),
            "alpha_out": record.get("alpha_in", 4.0),
        }
        return super().from_record(derived | record)
