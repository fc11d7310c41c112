"""Affine maps of each block of the input on its own, with shared or separate weights."""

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
    weight_stddev,
)
from nnetbuild.settings import setting

_WEIGHTS = (
    Field("LinearParams", Kind.MATRIX, name="weight"),
    Field("BiasParams", Kind.VECTOR, name="bias"),
    OLD_IS_GRADIENT,
)
_LARGEST_FISHER_RANK = 40


@dataclass(kw_only=True)
class _BlocksOptions(LearningOptions):
    input_dim: int = dimension()
    output_dim: int = dimension()
    param_stddev: float | None = setting(
        None, "Of the initial weights. Default: 1/sqrt(a block's inputs)", at_least=0
    )
    bias_mean: float = setting(0.0, "Of the initial bias")
    bias_stddev: float = setting(0.0, "Of the initial bias", at_least=0)

    def check_blocks(self, option: str, blocks: int) -> None:
        """Raise an InputError unless `blocks`, the value of `option`, divides both dimensions."""
        for name, dim in (("input-dim", self.input_dim), ("output-dim", self.output_dim)):
            if dim % blocks:
                raise InputError(f"{option}={blocks} must divide {name}={dim}")


BlocksOptionsT = TypeVar("BlocksOptionsT", bound=_BlocksOptions)


class _Blocks(TrainedComponent[BlocksOptionsT]):
    """A component whose weight has one column for each input of a block."""

    weight: Tensor  # (rows, fan_in)
    bias: Tensor  # (rows,)

    def __init__(self, options: BlocksOptionsT, rows: int, fan_in: int) -> None:
        super().__init__(options, options.input_dim, options.output_dim)
        self.declare_parameter("weight", rows, fan_in)
        self.declare_parameter("bias", rows)

    def initial_values(self) -> Mapping[str, Any]:
        options = self.options
        stddev = weight_stddev(options.param_stddev, fan_in=self.weight.shape[1])
        return {
            "weight": normal(self.weight.shape, 0, stddev),
            "bias": normal(self.bias.shape, options.bias_mean, options.bias_stddev),
        }


@dataclass(kw_only=True)
class RepeatedAffineOptions(_BlocksOptions):
    """The options of both kinds of repeated affine component."""

    num_repeats: int = dimension(doc="Must divide both dimensions")

    def __post_init__(self) -> None:
        self.check_blocks("num-repeats", self.num_repeats)


class _Repeated(_Blocks[RepeatedAffineOptions]):
    """One affine map for all blocks, however it is trained."""

    options_type = RepeatedAffineOptions
    layout = (*UPDATABLE_HEADER, Field("NumRepeats", Kind.INTEGER), *_WEIGHTS)
    examples = (
        "input-dim=18 output-dim=12 num-repeats=3 bias-mean=0.1",
        "input-dim=4 output-dim=8 num-repeats=4 bias-stddev=1 max-change=0.01 l2-regularize=0.01",
    )

    def __init__(self, options: RepeatedAffineOptions) -> None:
        repeats = options.num_repeats
        super().__init__(
            options, rows=options.output_dim // repeats, fan_in=options.input_dim // repeats
        )

    def forward(self, rows: Tensor) -> Tensor:
        blocks = rows.reshape(-1, self.weight.shape[1])
        output = functional.linear(blocks, self.weight, self.bias)
        return output.view(*rows.shape[:-1], self.output_dim)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        rows, fan_in = record["weight"].shape
        repeats = record["num_repeats"]
        dims = {"input_dim": fan_in * repeats, "output_dim": rows * repeats}
        return super().from_record(record | dims)


@register
class RepeatedAffineComponent(_Repeated):
    """One affine map applied to each block of a row, y[k] = W x[k] + b.

    The input and the output are each cut into n = `num-repeats` equal blocks, so W has the shape
    (`output-dim` / n, `input-dim` / n). It is trained by plain gradient descent.
    """


@register
class NaturalGradientRepeatedAffineComponent(_Repeated):
    """One affine map applied to each block of a row, y[k] = W x[k] + b, with natural gradient.

    The input and the output are each cut into n = `num-repeats` equal blocks, so W has the shape
    (`output-dim` / n, `input-dim` / n). Only the input side of its gradient is preconditioned.
    """

    def natural_gradient(self) -> NaturalGradientOptions:
        rank = min(_LARGEST_FISHER_RANK, max(1, self.weight.shape[1] // 2))
        fisher = FisherOptions(rank, alpha=4.0, update_period=4)
        return NaturalGradientOptions(input=fisher, output=None, from_rows=False)


@dataclass(kw_only=True)
class BlockAffineOptions(_BlocksOptions):
    """The options of a BlockAffineComponent."""

    num_blocks: int = dimension(doc="Must divide both dimensions")
    bias_stddev: float = setting(1.0, "Of the initial bias", at_least=0)

    def __post_init__(self) -> None:
        self.check_blocks("num-blocks", self.num_blocks)


@register
class BlockAffineComponent(_Blocks[BlockAffineOptions]):
    """An affine map with a block-diagonal matrix, y[k] = W[k] x[k] + b[k].

    The input and the output are each cut into n = `num-blocks` equal blocks, and each W[k] has the
    shape (`output-dim` / n, `input-dim` / n). It is trained by plain gradient descent.
    """

    options_type = BlockAffineOptions
    layout = (*UPDATABLE_HEADER, Field("NumBlocks", Kind.INTEGER), *_WEIGHTS)
    examples = ("input-dim=12 output-dim=6 num-blocks=3 max-change=0.75",)

    def __init__(self, options: BlockAffineOptions) -> None:
        fan_in = options.input_dim // options.num_blocks
        super().__init__(options, rows=options.output_dim, fan_in=fan_in)

    def forward(self, rows: Tensor) -> Tensor:
        num_blocks = self.options.num_blocks
        fan_in = self.weight.shape[1]
        # One product for each block: (blocks, rows, fan_in) @ (blocks, fan_in, a block's outputs).
        blocks = rows.reshape(-1, num_blocks, fan_in).transpose(0, 1)
        weights = self.weight.view(num_blocks, -1, fan_in).transpose(1, 2)
        output = torch.baddbmm(self.bias.view(num_blocks, 1, -1), blocks, weights)
        return output.transpose(0, 1).reshape(*rows.shape[:-1], self.output_dim)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        rows, fan_in = record["weight"].shape
        dims = {"input_dim": fan_in * record["num_blocks"], "output_dim": rows}
        return super().from_record(record | dims)
