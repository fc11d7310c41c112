"""What trained components have in common: their options, and what they tell the optimizer.

`TrainedComponent` is the base of any component with parameters, which Kaldi calls updatable.
`WeightMatrixComponent` adds a weight matrix and a bias, with their usual initial values.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from nnetbuild.config.options import MatrixFile
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import Component, split_bias
from nnetbuild.nnet.components.layout import Field, Kind, Presence
from nnetbuild.settings import setting

LEARNING_RATE_FACTOR = Field("LearningRateFactor", Kind.REAL, Presence.IF_SET, default=1.0)
IS_GRADIENT = Field("IsGradient", Kind.BOOLEAN, Presence.IF_SET, default=False)
MAX_CHANGE = Field("MaxChange", Kind.REAL, Presence.IF_SET)
L2_REGULARIZE = Field("L2Regularize", Kind.REAL, Presence.IF_SET)
LEARNING_RATE = Field("LearningRate", Kind.REAL)
# The fields with which the layout of nearly every trained component starts.
UPDATABLE_HEADER = (LEARNING_RATE_FACTOR, IS_GRADIENT, MAX_CHANGE, L2_REGULARIZE, LEARNING_RATE)
# Older files have this field after the parameters.
OLD_IS_GRADIENT = Field("IsGradient", Kind.BOOLEAN, Presence.OBSOLETE)

# Kaldi's ranks for the Fisher estimates on the two sides of an affine map.
AFFINE_RANK_IN = 20
AFFINE_RANK_OUT = 80


@dataclass(kw_only=True)
class LearningOptions:
    """The options that every trained component takes."""

    learning_rate: float = setting(0.001, "Stored for Kaldi's tools", at_least=0)
    learning_rate_factor: float = setting(1.0, "Multiplies the learning rate", at_least=0)
    max_change: float = setting(0.0, "Largest norm of one update; 0 for no limit", at_least=0)
    l2_regularize: float = setting(0.0, "L2 weight, per sequence of a minibatch", at_least=0)


@dataclass(kw_only=True)
class WeightOptions(LearningOptions):
    """The options of a component with a weight matrix, which starts from a file or at random."""

    matrix: MatrixFile | None = setting(
        None, "File of initial weights; its last column is the bias, if there is one"
    )
    param_stddev: float | None = setting(
        None, "Of the initial weights. Default: 1/sqrt(fan-in)", at_least=0
    )

    def __post_init__(self) -> None:
        if self.matrix is not None and self.param_stddev is not None:
            raise InputError("param-stddev has no effect with matrix=; drop it")


@dataclass(kw_only=True)
class WeightAndBiasOptions(WeightOptions):
    """The options of a component with a weight matrix and a bias."""

    bias_stddev: float | None = setting(None, "Of the initial bias. Default: 1", at_least=0)

    def __post_init__(self) -> None:
        has_stddev = self.param_stddev is not None or self.bias_stddev is not None
        if self.matrix is not None and has_stddev:
            raise InputError("param-stddev and bias-stddev have no effect with matrix=; drop them")


@dataclass(frozen=True)
class FisherOptions:
    """How natural gradient estimates the Fisher matrix on one side of a weight matrix.

    The estimate is a matrix of low rank plus a multiple of the identity (Povey et al., 2015).
    """

    rank: int
    alpha: float  # How strongly the estimate is smoothed toward the identity.
    update_period: int = 1  # Steps between updates of the estimate.
    samples_history: float = 2000.0  # Roughly how many rows the estimate remembers.
    minibatches_history: float = 0.0  # If not 0, it remembers this many minibatches instead.


@dataclass(frozen=True)
class NaturalGradientOptions:
    """How natural gradient preconditions the gradient of one block of parameters."""

    input: FisherOptions
    output: FisherOptions | None  # None preconditions one side only, as for a vector.
    from_rows: bool  # Estimate from the minibatch's rows, or else from the weight gradient's.


class ParameterBlock(NamedTuple):
    """Parameters that natural gradient treats as one matrix.

    They are a matrix, a matrix and then a bias as one more column, or a vector as one row.
    """

    names: tuple[str, ...]
    natural_gradient: NaturalGradientOptions | None  # None for plain gradient descent.


LearningOptionsT = TypeVar("LearningOptionsT", bound=LearningOptions)


class TrainedComponent(Component[LearningOptionsT]):
    """A component with parameters of any shape, and what the optimizer needs to know of them."""

    def natural_gradient(self) -> NaturalGradientOptions | None:
        """Return how to precondition the gradient, or None for plain gradient descent."""
        return None

    def parameter_blocks(self) -> list[ParameterBlock]:
        """Return the groups in which the parameters are updated: by default, one for them all."""
        names = tuple(name for name, _ in self.named_parameters())
        return [ParameterBlock(names, self.natural_gradient())] if names else []

    @property
    def orthonormal_constraint(self) -> float:
        """The scale s at which training keeps the weight semi-orthogonal: W W' = s^2 I.

        0 means no constraint, and a negative value lets the scale float.
        """
        return 0.0


WeightOptionsT = TypeVar("WeightOptionsT", bound=WeightOptions)


class WeightMatrixComponent(TrainedComponent[WeightOptionsT]):
    """A trained component with a weight matrix, and perhaps a bias."""

    weight: Tensor
    bias: Tensor  # None if there is none, as in torch.nn.Linear.

    def declare_weights(self, rows: int, fan_in: int, *, bias: bool = True) -> None:
        """Declare `weight`, (rows, fan_in), and unless told not to, `bias`, (rows,)."""
        self.declare_parameter("weight", rows, fan_in)
        if bias:
            self.declare_parameter("bias", rows)
        else:
            self.register_parameter("bias", None)

    def initial_values(self) -> Mapping[str, Any]:
        options = self.options
        if options.matrix is not None:
            return {"weight": options.matrix} if self.bias is None else split_bias(options.matrix)
        rows, fan_in = self.weight.shape
        values = {"weight": torch.randn(rows, fan_in) * weight_stddev(options.param_stddev, fan_in)}
        if self.bias is not None:
            bias_stddev = options.bias_stddev if isinstance(options, WeightAndBiasOptions) else None
            values["bias"] = torch.randn(rows) * (1.0 if bias_stddev is None else bias_stddev)
        return values


def normal(shape: Sequence[int], mean: float, stddev: float) -> Tensor:
    """Draw a tensor of normally distributed values from torch's global generator."""
    return torch.randn(tuple(shape)) * stddev + mean


def weight_stddev(param_stddev: float | None, fan_in: int) -> float:
    """Return the option param-stddev, or else 1/sqrt(fan_in), which keeps the input's variance."""
    return 1 / math.sqrt(fan_in) if param_stddev is None else param_stddev


def capped_rank(rank: int, dim: int) -> int:
    """Return the rank for a Fisher estimate of size `dim`: at most half of it, rounded up."""
    return min(rank, (dim + 1) // 2)
