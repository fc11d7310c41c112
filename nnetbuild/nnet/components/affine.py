"""Affine maps: plain, with natural gradient, without a bias, and fixed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from nnetbuild.config.options import MatrixFile, dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import Component, agreed_size, register, split_bias
from nnetbuild.nnet.components.layout import Field, Kind, Presence
from nnetbuild.nnet.components.spliced_product import spliced_affine
from nnetbuild.nnet.components.updatable import (
    OLD_IS_GRADIENT,
    UPDATABLE_HEADER,
    FisherOptions,
    NaturalGradientOptions,
    UpdatableComponent,
    UpdatableOptions,
    WeightOptions,
)
from nnetbuild.nnet.graph.frames import Piece
from nnetbuild.settings import setting

_WEIGHTS = (
    Field("LinearParams", Kind.MATRIX, name="weight", shape=("output_dim", "input_dim")),
    Field("BiasParams", Kind.VECTOR, name="bias"),
)
_CONSTRAINT = Field("OrthonormalConstraint", Kind.REAL, Presence.IF_SET)


@dataclass(kw_only=True)
class _Dims:
    input_dim: int = dimension(0, doc="Required without matrix")
    output_dim: int = dimension(0, doc="Required without matrix")

    def settle_dims(self, matrix: MatrixFile | None, *, bias: bool = True) -> None:
        if matrix is not None:
            rows, columns = matrix.shape
            if bias and columns < 2:
                raise InputError("the matrix needs two columns or more: its last is the bias")
            self.input_dim = agreed_size("input-dim", self.input_dim, columns - bias, "matrix")
            self.output_dim = agreed_size("output-dim", self.output_dim, rows, "matrix")
        for name, dim in (("input-dim", self.input_dim), ("output-dim", self.output_dim)):
            if not dim:
                raise InputError(f"add the missing option {name}=, or give matrix=")


class _AffineMap(Component[Any]):
    weight: Tensor
    bias: Tensor

    def forward(self, rows: Tensor) -> Tensor:
        return self.forward_pieces([Piece(rows[None], slice(None))])[0]

    def forward_pieces(self, pieces: Sequence[Piece]) -> Tensor:
        return spliced_affine(self, pieces, self.weight, self.bias)

    def affine_map(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias


@dataclass(kw_only=True)
class _Constrained(_Dims):
    orthonormal_constraint: float = setting(
        0.0, "Keep the weights semi-orthogonal at this scale; negative lets the scale float"
    )


@dataclass(kw_only=True)
class AffineOptions(UpdatableOptions, _Constrained):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle_dims(self.matrix)


AffineOptionsT = TypeVar("AffineOptionsT", bound=AffineOptions)


class _TrainedAffine(UpdatableComponent[AffineOptionsT], _AffineMap):
    def __init__(self, options: AffineOptionsT) -> None:
        super().__init__(options, options.input_dim, options.output_dim)
        self.declare_weights(options.output_dim, options.input_dim)

    @property
    def orthonormal_constraint(self) -> float:
        return self.options.orthonormal_constraint


@register
class AffineComponent(_TrainedAffine[AffineOptions]):
    """Weights times the input, plus a bias, trained by plain gradient descent."""

    options_type = AffineOptions
    layout = (*UPDATABLE_HEADER, *_WEIGHTS, OLD_IS_GRADIENT, _CONSTRAINT)
    examples = ("input-dim=6 output-dim=4 max-change=0.75",)


@dataclass(kw_only=True)
class _FisherSettings(_Dims):
    rank_in: int = setting(-1, "Default: min(20, (input-dim + 1) / 2)", at_least=1)
    rank_out: int = setting(-1, "Default: min(80, (output-dim + 1) / 2)", at_least=1)
    update_period: int = setting(4, "Steps between updates of the Fisher estimates", at_least=1)
    num_samples_history: float = setting(2000.0, "Rows that the estimates remember", above=0)
    alpha: float = setting(4.0, "Smoothing of the estimates toward the identity", at_least=0)

    def settle_ranks(self) -> None:
        if self.rank_in < 0:
            self.rank_in = min(20, (self.input_dim + 1) // 2)
        if self.rank_out < 0:
            self.rank_out = min(80, (self.output_dim + 1) // 2)

    def natural_gradient(self) -> NaturalGradientOptions:
        input_side, output_side = (
            FisherOptions(rank, self.alpha, self.update_period, self.num_samples_history)
            for rank in (self.rank_in, self.rank_out)
        )
        return NaturalGradientOptions(input_side, output_side, from_rows=True)


@dataclass(kw_only=True)
class NaturalGradientAffineOptions(_FisherSettings, AffineOptions):
    bias_mean: float = setting(0.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.matrix is not None and self.bias_mean:
            raise InputError("bias-mean has no effect with matrix=; drop it")
        self.settle_ranks()


@register
class NaturalGradientAffineComponent(_TrainedAffine[NaturalGradientAffineOptions]):
    """Weights times the input, plus a bias, trained with online natural gradient."""

    options_type = NaturalGradientAffineOptions
    layout = (
        *UPDATABLE_HEADER,
        *_WEIGHTS,
        Field("RankIn", Kind.INTEGER),
        Field("RankOut", Kind.INTEGER),
        _CONSTRAINT,
        Field("UpdatePeriod", Kind.INTEGER),
        Field("NumSamplesHistory", Kind.REAL),
        Field("Alpha", Kind.REAL),
        Field("MaxChangePerSample", Kind.REAL, Presence.OBSOLETE),
        OLD_IS_GRADIENT,
        Field("UpdateCount", Kind.DOUBLE, Presence.OBSOLETE),
        Field("ActiveScalingCount", Kind.DOUBLE, Presence.OBSOLETE),
        Field("MaxChangeScaleStats", Kind.DOUBLE, Presence.OBSOLETE),
    )
    examples = (
        "input-dim=12 output-dim=8 max-change=0.75",
        "input-dim=9 output-dim=7 rank-in=3 rank-out=2 update-period=2 alpha=2 bias-mean=1 "
        "num-samples-history=500 l2-regularize=0.01 learning-rate-factor=0.5",
    )

    def initial_values(self) -> Mapping[str, Any]:
        values = dict(super().initial_values())
        values["bias"] = values["bias"] + self.options.bias_mean
        return values

    def natural_gradient(self) -> NaturalGradientOptions:
        return self.options.natural_gradient()


@dataclass(kw_only=True)
class LinearOptions(_FisherSettings, WeightOptions, _Constrained):
    use_natural_gradient: bool = setting(True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle_dims(self.matrix, bias=False)
        self.settle_ranks()


@register
class LinearComponent(UpdatableComponent[LinearOptions], _AffineMap):
    """Weights times the input, with no bias: the bottleneck of a factorized layer."""

    options_type = LinearOptions
    layout = (
        *UPDATABLE_HEADER,
        Field("Params", Kind.MATRIX, name="weight", shape=("output_dim", "input_dim")),
        _CONSTRAINT,
        Field("UseNaturalGradient", Kind.BOOLEAN),
        Field("RankInOut", Kind.INTEGER, name="rank_in"),
        Field("", Kind.INTEGER, name="rank_out"),
        Field("Alpha", Kind.REAL),
        Field("NumSamplesHistory", Kind.REAL),
        Field("UpdatePeriod", Kind.INTEGER),
    )
    examples = (
        "input-dim=12 output-dim=8 max-change=0.75 l2-regularize=0.01",
        "input-dim=9 output-dim=4 orthonormal-constraint=-1 rank-in=3 rank-out=2 alpha=2",
    )

    def __init__(self, options: LinearOptions) -> None:
        super().__init__(options, options.input_dim, options.output_dim)
        self.declare_weights(options.output_dim, options.input_dim, bias=False)

    def natural_gradient(self) -> NaturalGradientOptions | None:
        return self.options.natural_gradient() if self.options.use_natural_gradient else None

    @property
    def orthonormal_constraint(self) -> float:
        return self.options.orthonormal_constraint


@dataclass(kw_only=True)
class FixedAffineOptions(_Dims):
    matrix: MatrixFile | None = setting(None, "File whose last column is the bias; else random")

    def __post_init__(self) -> None:
        self.settle_dims(self.matrix)


@register
class FixedAffineComponent(_AffineMap):
    """An affine map that is not trained, such as LDA or an inverse DCT."""

    options_type = FixedAffineOptions
    layout = _WEIGHTS
    examples = ("input-dim=6 output-dim=4",)

    def __init__(self, options: FixedAffineOptions) -> None:
        super().__init__(options, options.input_dim, options.output_dim)
        self.declare_buffer("weight", self.output_dim, self.input_dim)
        self.declare_buffer("bias", self.output_dim)

    def initial_values(self) -> Mapping[str, Any]:
        matrix = self.options.matrix
        if matrix is None:
            matrix = torch.randn(self.output_dim, self.input_dim + 1).numpy()
        return split_bias(matrix)
