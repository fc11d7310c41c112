"""What trained components have in common, and those with a weight matrix in particular."""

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

UPDATABLE_HEADER = (
    Field("LearningRateFactor", Kind.REAL, Presence.IF_SET, default=1.0),
    Field("IsGradient", Kind.BOOLEAN, Presence.IF_SET, default=False),
    Field("MaxChange", Kind.REAL, Presence.IF_SET),
    Field("L2Regularize", Kind.REAL, Presence.IF_SET),
    Field("LearningRate", Kind.REAL),
)
OLD_IS_GRADIENT = Field("IsGradient", Kind.BOOLEAN, Presence.OBSOLETE)


@dataclass(kw_only=True)
class LearningOptions:
    learning_rate: float = setting(0.001, "Stored for Kaldi's tools", at_least=0)
    learning_rate_factor: float = setting(1.0, "Multiplies the learning rate", at_least=0)
    max_change: float = setting(0.0, "Largest norm of one update; 0 for no limit", at_least=0)
    l2_regularize: float = setting(0.0, "L2 weight, per sequence of a minibatch", at_least=0)


@dataclass(kw_only=True)
class WeightOptions(LearningOptions):
    matrix: MatrixFile | None = setting(
        None, "File of initial weights; its last column is the bias, if there is one"
    )
    param_stddev: float | None = setting(None, "Default: 1/sqrt(fan-in)", at_least=0)

    def __post_init__(self) -> None:
        if self.matrix is not None and self.param_stddev is not None:
            raise InputError("param-stddev has no effect with matrix=; drop it")


@dataclass(kw_only=True)
class UpdatableOptions(WeightOptions):
    bias_stddev: float | None = setting(None, "Default: 1", at_least=0)

    def __post_init__(self) -> None:
        if self.matrix is not None and (self.param_stddev, self.bias_stddev) != (None, None):
            raise InputError("param-stddev and bias-stddev have no effect with matrix=; drop them")


@dataclass(frozen=True)
class FisherOptions:
    """One side of natural gradient. History is counted in minibatches if those are given."""

    rank: int
    alpha: float
    update_period: int = 1
    samples_history: float = 2000.0
    minibatches_history: float = 0.0


@dataclass(frozen=True)
class NaturalGradientOptions:
    input: FisherOptions
    output: FisherOptions | None  # None preconditions one side only, as for a vector.
    from_rows: bool  # Estimate from the minibatch's rows, or else from the weight gradient's.


class ParameterBlock(NamedTuple):
    """Parameters that natural gradient treats as one matrix.

    They are a matrix, a matrix and then a bias as one more column, or a vector as one row.
    """

    names: tuple[str, ...]
    natural_gradient: NaturalGradientOptions | None


LearningOptionsT = TypeVar("LearningOptionsT", bound=LearningOptions)


class TrainedComponent(Component[LearningOptionsT]):
    """What the optimizer needs to know of a component with parameters of any shape."""

    def natural_gradient(self) -> NaturalGradientOptions | None:
        return None

    def parameter_blocks(self) -> list[ParameterBlock]:
        names = tuple(name for name, _ in self.named_parameters())
        return [ParameterBlock(names, self.natural_gradient())] if names else []

    @property
    def orthonormal_constraint(self) -> float:
        return 0.0


def normal(shape: Sequence[int], mean: float, stddev: float) -> Tensor:
    return torch.randn(tuple(shape)) * stddev + mean


UpdatableOptionsT = TypeVar("UpdatableOptionsT", bound=WeightOptions)


class UpdatableComponent(TrainedComponent[UpdatableOptionsT]):
    """A trained component with a weight matrix, and perhaps a bias."""

    weight: Tensor
    bias: Tensor  # None if there is none, as in torch.nn.Linear.

    def declare_weights(self, rows: int, fan_in: int, *, bias: bool = True) -> None:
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
        stddev = 1 / math.sqrt(fan_in) if options.param_stddev is None else options.param_stddev
        values = {"weight": torch.randn(rows, fan_in) * stddev}
        if self.bias is not None:
            bias_stddev = options.bias_stddev if isinstance(options, UpdatableOptions) else None
            values["bias"] = torch.randn(rows) * (1.0 if bias_stddev is None else bias_stddev)
        return values
