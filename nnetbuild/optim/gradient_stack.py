"""The gradients of parameter blocks that are alike, as one tensor.

A network repeats its layers. Taken one by one, their small operations would cost a CPU as much as
the products, and would leave a GPU idle.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnetbuild.nnet.components.updatable import NaturalGradientOptions
from nnetbuild.optim.block_matrix import BlockMatrix


class Block(NamedTuple):
    """A matrix, a matrix and its bias, or a vector, and what this step does with its gradient."""

    parameters: Sequence[Tensor]
    state: dict[str, Any]  # The optimizer's, for the first parameter.
    rate: float
    decay: float  # The share of the parameters that L2 takes away.
    natural_gradient: NaturalGradientOptions | None
    input_rows: BlockMatrix  # As the backward passes left them. Either may be empty.
    output_rows: BlockMatrix

    @property
    def kind(self) -> Hashable:
        """What the blocks of a stack have in common."""
        forms = tuple((parameter.shape, parameter.dtype) for parameter in self.parameters)
        has_rows = bool(self.input_rows), bool(self.output_rows)
        return forms, self.rate, self.decay, self.natural_gradient, has_rows


class GradientStack:
    """A copy of the gradients of blocks of one kind, which natural gradient changes in place.

    `matrices` is (blocks, outputs, inputs), with a bias as one more column, or a vector as one row.
    They have yet to be multiplied by `scales`, (blocks,), if natural gradient has set those.
    """

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = blocks
        self.scales: Tensor | None = None
        by_role = zip(*(block.parameters for block in blocks), strict=True)
        weights, *biases = (torch.stack(list(map(_gradient_of, alike))) for alike in by_role)
        if biases:
            self.matrices = torch.cat([weights, biases[0][..., None]], dim=2)
            self._by_role = [self.matrices[..., :-1], self.matrices[..., -1]]
        else:
            width = weights.shape[-1] if weights.ndim > 1 else 1
            self.matrices = weights.view(len(blocks), -1, width)
            self._by_role = [weights]

    def deltas(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each parameter that has a gradient, and what is to be taken from it, with L2."""
        rate, decay = self.blocks[0].rate, self.blocks[0].decay
        scales = None if self.scales is None else (self.scales * rate).to(self.matrices.dtype)
        parameters = []
        deltas: list[Tensor] = []
        for role, gradients in enumerate(self._by_role):
            ones = [1] * (gradients.ndim - 1)
            parameters += [block.parameters[role] for block in self.blocks]
            deltas += (gradients * (rate if scales is None else scales.view(-1, *ones))).unbind()
        if decay:
            torch._foreach_add_(deltas, parameters, alpha=decay)
        for parameter, delta in zip(parameters, deltas, strict=True):
            if parameter.grad is not None:
                yield parameter, delta


def _gradient_of(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
