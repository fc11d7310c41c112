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
    AFFINE_RANK_IN,
    AFFINE_RANK_OUT,
    OLD_IS_GRADIENT,
    UPDATABLE_HEADER,
    FisherOptions,
    NaturalGradientOptions,
    WeightAndBiasOptions,
    WeightMatrixComponent,
    WeightOptions,
    capped_rank,
)
from nnetbuild.nnet.frames import Piece
from nnetbuild.settings import setting

_WEIGHTS = (
    Field("LinearParams", Kind.MATRIX, name="weight", shape=("output_dim", "input_dim")),
    Field("BiasParams", Kind.VECTOR, name="bias"),
)
_CONSTRAINT = Field("OrthonormalConstraint", Kind.REAL, Presence.IF_SET)


@dataclass(kw_only=True)
class _DimOptions:
    """The two dimensions of an affine map, which a matrix file may give instead."""

    input_dim: int = dimension(0, doc="Required without matrix")
    output_dim: int = dimension(0, doc="Required without matrix")

    def settle_dims(self, matrix: MatrixFile | None, *, has_bias: bool = True) -> None:
        """Take the dimensions from `matrix` if there is one, and check that both are known."""
        if matrix is not None:
            rows, columns = matrix.shape
            if has_bias and columns < 2:
                raise InputError("the matrix needs two columns or more: its last is the bias")
            inputs = columns - 1 if has_bias else columns
            self.input_dim = agreed_size("input-dim", self.input_dim, inputs, "matrix")
            self.output_dim = agreed_size("output-dim", self.output_dim, rows, "matrix")
        for name, dim in (("input-dim", self.input_dim), ("output-dim", self.output_dim)):
            if not dim:
                raise InputError(f"add the missing option {name}=, or give matrix=")


class _AffineMap(Component[Any]):
    """Computes y = W x + b, however the weights come to be."""

    weight: Tensor  # (output_dim, input_dim)
    bias: Tensor  # (output_dim,), or None.

    def forward(self, rows: Tensor) -> Tensor:
        return self.forward_pieces([Piece(rows[None])])[0]

    def forward_pieces(self, pieces: Sequence[Piece]) -> Tensor:
        return spliced_affine(self, pieces, self.weight, self.bias)

    def affine_map(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias


@dataclass(kw_only=True)
class _ConstraintOptions(_DimOptions):
    orthonormal_constraint: float = setting(
        0.0, "Keep the weights semi-orthogonal at this scale; negative lets the scale float"
    )


@dataclass(kw_only=True)
class AffineOptions(WeightAndBiasOptions, _ConstraintOptions):
    """The options of an AffineComponent."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle_dims(self.matrix)


AffineOptionsT = TypeVar("AffineOptionsT", bound=AffineOptions)


class _TrainedAffine(WeightMatrixComponent[AffineOptionsT], _AffineMap):
    def __init__(self, options: AffineOptionsT) -> None:
        super().__init__(options, options.input_dim, options.output_dim)
        self.declare_weights(options.output_dim, options.input_dim)

    @property
    def orthonormal_constraint(self) -> float:
        return self.options.orthonormal_constraint


@register
class AffineComponent(_TrainedAffine[AffineOptions]):
    """An affine map, y = W x + b, trained by plain gradient descent.

    W has the shape (`output-dim`, `input-dim`), and b has `output-dim` values.
    """

    options_type = AffineOptions
    layout = (*UPDATABLE_HEADER, *_WEIGHTS, OLD_IS_GRADIENT, _CONSTRAINT)
    examples = ("input-dim=6 output-dim=4 max-change=0.75",)


@dataclass(kw_only=True)
class _FisherEstimateOptions(_DimOptions):
    """The options of natural gradient, which has a Fisher estimate for each side of the map."""

    rank_in: int = setting(
        -1, "Of the input's Fisher estimate. Default: min(20, (input-dim + 1) / 2)", at_least=1
    )
    rank_out: int = setting(
        -1, "Of the output's Fisher estimate. Default: min(80, (output-dim + 1) / 2)", at_least=1
    )
    update_period: int = setting(4, "Steps between updates of the Fisher estimates", at_least=1)
    num_samples_history: float = setting(2000.0, "Rows that the estimates remember", above=0)
    alpha: float = setting(4.0, "Smoothing of the estimates toward the identity", at_least=0)

    def settle_ranks(self) -> None:
        """Give the ranks that were left out their defaults, once the dimensions are known."""
        if self.rank_in < 0:
            self.rank_in = capped_rank(AFFINE_RANK_IN, self.input_dim)
        if self.rank_out < 0:
            self.rank_out = capped_rank(AFFINE_RANK_OUT, self.output_dim)

    def natural_gradient(self) -> NaturalGradientOptions:
        """Return these options in the form that the optimizer takes."""
        history = self.num_samples_history
        return NaturalGradientOptions(
            input=FisherOptions(self.rank_in, self.alpha, self.update_period, history),
            output=FisherOptions(self.rank_out, self.alpha, self.update_period, history),
            from_rows=True,
        )


@dataclass(kw_only=True)
class NaturalGradientAffineOptions(_FisherEstimateOptions, AffineOptions):
    """The options of a NaturalGradientAffineComponent."""

    bias_mean: float = setting(0.0, "Of the initial bias")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.matrix is not None and self.bias_mean:
            raise InputError("bias-mean has no effect with matrix=; drop it")
        self.settle_ranks()


@register
class NaturalGradientAffineComponent(_TrainedAffine[NaturalGradientAffineOptions]):
    """An affine map, y = W x + b, trained with online natural gradient.

    W has the shape (`output-dim`, `input-dim`), and b has `output-dim` values. The gradient of
    [W b] is multiplied on each side by the inverse of an estimated Fisher matrix: on the right by
    that of the inputs, and on the left by that of the outputs' derivatives.
    """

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
class LinearOptions(_FisherEstimateOptions, WeightOptions, _ConstraintOptions):
    """The options of a LinearComponent."""

    use_natural_gradient: bool = setting(True, "False gives plain gradient descent")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle_dims(self.matrix, has_bias=False)
        self.settle_ranks()


@register
class LinearComponent(WeightMatrixComponent[LinearOptions], _AffineMap):
    """A linear map with no bias, y = W x, where W has the shape (`output-dim`, `input-dim`).

    With `orthonormal-constraint`, it is the bottleneck of a factorized layer.
    """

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
class FixedAffineOptions(_DimOptions):
    """The options of a FixedAffineComponent."""

    matrix: MatrixFile | None = setting(None, "File whose last column is the bias; else random")

    def __post_init__(self) -> None:
        self.settle_dims(self.matrix)


@register
class FixedAffineComponent(_AffineMap):
    """An affine map that is not trained, y = W x + b, such as LDA or an inverse DCT.

    The file that `matrix` names holds [W b], of shape (`output-dim`, `input-dim` + 1).
    """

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
