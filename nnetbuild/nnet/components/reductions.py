"""Components that multiply or add up the parts of a row."""

import functools
import operator
from dataclasses import dataclass

import torch
from torch import Tensor

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import Component, register
from nnetbuild.nnet.components.layout import Field, Kind
from nnetbuild.settings import setting

_DIMS = (Field("InputDim", Kind.INTEGER), Field("OutputDim", Kind.INTEGER))


def _check_divides(output_dim: int, input_dim: int) -> None:
    if input_dim % output_dim:
        raise InputError(f"output-dim={output_dim} must divide input-dim={input_dim}")


@dataclass(kw_only=True)
class BlockOptions:
    """The options of a component that cuts its input into blocks as wide as its output."""

    input_dim: int = dimension()
    output_dim: int = dimension()

    def __post_init__(self) -> None:
        _check_divides(self.output_dim, self.input_dim)


@register
class ElementwiseProductComponent(Component[BlockOptions]):
    """Cuts `input-dim` values into blocks of `output-dim`, and multiplies them value by value.

    With two blocks, `y[i] = x[i] * x[i + output-dim]`, which is how an LSTM applies a gate.
    """

    options_type = BlockOptions
    layout = _DIMS
    examples = ("input-dim=8 output-dim=4", "input-dim=6 output-dim=2")

    def __init__(self, options: BlockOptions) -> None:
        super().__init__(options, options.input_dim, options.output_dim)

    def forward(self, rows: Tensor) -> Tensor:
        blocks = rows.chunk(self.input_dim // self.output_dim, dim=-1)
        product: Tensor = functools.reduce(operator.mul, blocks)
        return product


@dataclass(kw_only=True)
class SumBlockOptions(BlockOptions):
    """The options of `SumBlockComponent`."""

    scale: float = setting(1.0, "Multiplies the sum")


@register
class SumBlockComponent(Component[SumBlockOptions]):
    """Cuts `input-dim` values into blocks of `output-dim`, and adds them value by value.

    That is, `y[i] = scale * (x[i] + x[i + output-dim] + x[i + 2 * output-dim] + ...)`.
    """

    options_type = SumBlockOptions
    layout = (*_DIMS, Field("Scale", Kind.REAL))
    examples = ("input-dim=12 output-dim=4 scale=0.25",)

    def __init__(self, options: SumBlockOptions) -> None:
        super().__init__(options, options.input_dim, options.output_dim)

    def forward(self, rows: Tensor) -> Tensor:
        blocks = torch.unflatten(rows, -1, (-1, self.output_dim))
        return blocks.sum(-2) * self.options.scale


@dataclass(kw_only=True)
class SumGroupOptions:
    """The options of `SumGroupComponent`. Once checked, `sizes` is always filled in."""

    sizes: tuple[int, ...] = setting((), "Of each group")
    input_dim: int = dimension(0, doc="With output-dim, for groups of one size")
    output_dim: int = dimension(0, doc="The number of groups")

    def __post_init__(self) -> None:
        dims = self.input_dim, self.output_dim
        if self.sizes and any(dims):
            raise InputError("give sizes=, or input-dim= and output-dim=, but not both")
        if not self.sizes:
            if not all(dims):
                raise InputError("add the missing option sizes=, or input-dim= and output-dim=")
            _check_divides(self.output_dim, self.input_dim)
            self.sizes = (self.input_dim // self.output_dim,) * self.output_dim
        if min(self.sizes) < 1:
            raise InputError(f"sizes holds {min(self.sizes)}, but each must be at least 1")


@register
class SumGroupComponent(Component[SumGroupOptions]):
    """Cuts a row into groups of neighbouring values, and gives the sum of each group.

    With `sizes=1,3,2`, six values become `x[0]`, `x[1] + x[2] + x[3]` and `x[4] + x[5]`.
    """

    options_type = SumGroupOptions
    layout = (Field("Sizes", Kind.INTEGERS),)
    examples = ("input-dim=6 output-dim=2", "sizes=1,3,2")

    groups: Tensor  # For each input, the output that it is added to.

    def __init__(self, options: SumGroupOptions) -> None:
        super().__init__(options, sum(options.sizes), len(options.sizes))
        self._even = len(set(options.sizes)) == 1
        groups = torch.repeat_interleave(torch.tensor(options.sizes))
        self.register_buffer("groups", groups, persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        if self._even:
            return torch.unflatten(rows, -1, (self.output_dim, -1)).sum(-1)
        sums = rows.new_zeros(*rows.shape[:-1], self.output_dim)
        return sums.scatter_add(-1, self.groups.expand(rows.shape), rows)
