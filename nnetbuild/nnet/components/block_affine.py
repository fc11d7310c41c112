"""Affine maps of each block of the input on its own, with shared or separate weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import register
from nnetbuild.nnet.components.layout import Field, Kind, Record
from nnetbuild.nnet.components.updatable import (
    OLD_IS_GRADIENT,
    UPDATABLE_HEADER,
    FisherOptions,
    LearningOptions,
    NaturalGradientOptions,
    TrainedComponent,
    normal,
)
from nnetbuild.settings import setting

_WEIGHTS = (
    Field("LinearParams", Kind.MATRIX, name="weight"),
    Field("BiasParams", Kind.VECTOR, name="bias"),
    OLD_IS_GRADIENT,
)


@dataclass(kw_only=True)
class _BlocksOptions(LearningOptions):
    input_dim: int = dimension()
    output_dim: int = dimension()
    param_stddev: float | None = setting(None, "Default: 1/sqrt(a block's inputs)", at_least=0)
    bias_mean: float = setting(0.0)
    bias_stddev: float = setting(0.0, at_least=0)

    def check_blocks(self, option: str, blocks: int) -> None:
        for name, dim in (("input-dim", self.input_dim), ("output-dim", self.output_dim)):
            if dim % blocks:
                raise InputError(f"{option}={blocks} must divide {name}={dim}")


BlocksOptionsT = TypeVar("BlocksOptionsT", bound=_BlocksOptions)


class _Blocks(TrainedComponent[BlocksOptionsT]):
    weight: Tensor
    bias: Tensor

    def __init__(self, options: BlocksOptionsT, rows: int, fan_in: int) -> None:
        super().__init__(options, options.input_dim, options.output_dim)
        self.declare_parameter("weight", rows, fan_in)
        self.declare_parameter("bias", rows)

    def initial_values(self) -> Mapping[str, Any]:
        options, fan_in = self.options, self.weight.shape[1]
        stddev = 1 / math.sqrt(fan_in) if options.param_stddev is None else options.param_stddev
        return {
            "weight": normal(self.weight.shape, 0, stddev),
            "bias": normal(self.bias.shape, options.bias_mean, options.bias_stddev),
        }


@dataclass(kw_only=True)
class RepeatedAffineOptions(_BlocksOptions):
    num_repeats: int = dimension()

    def __post_init__(self) -> None:
        self.check_blocks("num-repeats", self.num_repeats)


class _Repeated(_Blocks[RepeatedAffineOptions]):
    options_type = RepeatedAffineOptions
    layout = (*UPDATABLE_HEADER, Field("NumRepeats", Kind.INTEGER), *_WEIGHTS)
    examples = (
        "input-dim=18 output-dim=12 num-repeats=3 bias-mean=0.1",
        "input-dim=4 output-dim=8 num-repeats=4 bias-stddev=1 max-change=0.01 l2-regularize=0.01",
    )

    def __init__(self, options: RepeatedAffineOptions) -> None:
        repeats = options.num_repeats
        super().__init__(options, options.output_dim // repeats, options.input_dim // repeats)

    def forward(self, rows: Tensor) -> Tensor:
        output = functional.linear(rows.reshape(-1, self.weight.shape[1]), self.weight, self.bias)
        return output.view(*rows.shape[:-1], self.output_dim)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        rows, columns = (size * record["num_repeats"] for size in record["weight"].shape)
        return super().from_record(record | {"input_dim": columns, "output_dim": rows})


@register
class RepeatedAffineComponent(_Repeated):
    """One affine map, applied to each of num-repeats blocks; plain gradient descent."""


@register
class NaturalGradientRepeatedAffineComponent(_Repeated):
    """One affine map, applied to each of num-repeats blocks; natural gradient."""

    def natural_gradient(self) -> NaturalGradientOptions:
        rank = min(40, max(1, self.weight.shape[1] // 2))
        fisher = FisherOptions(rank, alpha=4.0, update_period=4)
        return NaturalGradientOptions(fisher, None, from_rows=False)


@dataclass(kw_only=True)
class BlockAffineOptions(_BlocksOptions):
    num_blocks: int = dimension()
    bias_stddev: float = setting(1.0, at_least=0)

    def __post_init__(self) -> None:
        self.check_blocks("num-blocks", self.num_blocks)


@register
class BlockAffineComponent(_Blocks[BlockAffineOptions]):
    """An affine map with a block-diagonal matrix; plain gradient descent."""

    options_type = BlockAffineOptions
    layout = (*UPDATABLE_HEADER, Field("NumBlocks", Kind.INTEGER), *_WEIGHTS)
    examples = ("input-dim=12 output-dim=6 num-blocks=3 max-change=0.75",)

    def __init__(self, options: BlockAffineOptions) -> None:
        super().__init__(options, options.output_dim, options.input_dim // options.num_blocks)

    def forward(self, rows: Tensor) -> Tensor:
        count, fan_in = self.options.num_blocks, self.weight.shape[1]
        blocks = rows.reshape(-1, count, fan_in).transpose(0, 1)
        weights = self.weight.view(count, -1, fan_in).transpose(1, 2)
        output = torch.baddbmm(self.bias.view(count, 1, -1), blocks, weights)
        return output.transpose(0, 1).reshape(*rows.shape[:-1], self.output_dim)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        rows, fan_in = record["weight"].shape
        dims = {"input_dim": fan_in * record["num_blocks"], "output_dim": rows}
        return super().from_record(record | dims)
