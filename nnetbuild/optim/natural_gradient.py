"""Natural gradient for all the parameter blocks of one step."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nnetbuild.nnet.components.updatable import NaturalGradientOptions, ParameterBlock
from nnetbuild.nnet.recorder import Recorder
from nnetbuild.optim.fisher import Blocks, Preconditioners, Sample

_MOST_PARTS = 4


@dataclass
class BlockGradient:
    """A copy of a block's gradients as one matrix, which is preconditioned in place."""

    component: nn.Module
    block: ParameterBlock
    parameters: Sequence[Tensor]
    state: dict[str, Any]  # The optimizer's, for the first parameter.
    scale: Tensor | float  # Still to be applied to `matrix`.

    def __post_init__(self) -> None:
        first, *bias = (torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters)
        if bias:
            self.matrix = torch.column_stack([first, *bias])
            self.by_parameter = [self.matrix[:, :-1], self.matrix[:, -1]]
        else:
            copy = first.clone(memory_format=torch.contiguous_format)
            self.matrix = copy.view(-1, copy.shape[-1] if copy.ndim else 1)
            self.by_parameter = [copy]


class NaturalGradient:
    """Preconditions gradients on the input side, and then on the output side."""

    def __init__(self, gradients: Sequence[BlockGradient], recorder: Recorder) -> None:
        self._pending: list[tuple[str, list[BlockGradient], Preconditioners]] = []
        found = [
            (gradient, options, _rows_of(gradient, recorder))
            for gradient in gradients
            if (options := gradient.block.natural_gradient) and gradient.scale
        ]
        # Without rows, the gradient did not come through the layer.
        found = [
            (own, options, rows) for own, options, rows in found if rows[0] or not options.from_rows
        ]
        for is_output, key in enumerate(("input_fisher", "output_fisher")):
            kinds: dict[Hashable, list[tuple[BlockGradient, Tensor, Sample]]] = defaultdict(list)
            for gradient, options, rows in found:
                if fisher := options.output if is_output else options.input:
                    matrix = gradient.matrix.T if is_output else gradient.matrix
                    blocks = _samples(options, rows[is_output], matrix)
                    sample = Sample(fisher, gradient.state.get(key, {}), blocks)
                    kinds[sample.kind].append((gradient, matrix, sample))
            for alike in kinds.values():
                members, matrices, samples = map(list, zip(*alike, strict=True))
                preconditioners = Preconditioners(samples)
                for member, scale in zip(members, preconditioners.apply(matrices), strict=True):
                    member.scale = scale * member.scale
                self._pending.append((key, members, preconditioners))

    def learn(self) -> None:
        """Let the estimates take in this minibatch."""
        for key, members, preconditioners in self._pending:
            for member, estimate in zip(members, preconditioners.next_estimates(), strict=True):
                member.state[key] = estimate


def _rows_of(gradient: BlockGradient, recorder: Recorder) -> tuple[Blocks, Blocks]:
    """What the backward pass left for the input side and the output side."""
    if shares := recorder.shares.get((gradient.component, gradient.block.names[0])):
        return [[share] for share in shares], []
    rows = recorder.rows[gradient.component]
    inputs = [list(part.inputs) for part in rows]
    if len(gradient.parameters) > 1:  # A bias is the weight of an input that is always 1.
        for blocks in inputs:
            blocks.append(gradient.matrix.new_ones(len(blocks[0]), 1))
    return inputs, [[part.derivative] for part in rows]


def _samples(options: NaturalGradientOptions, rows: Blocks, matrix: Tensor) -> Blocks:
    if not options.from_rows:
        return [[matrix.clone()]]
    if len(rows) <= _MOST_PARTS:
        return rows
    # A recurrence leaves a few rows for every time step, and one large product is faster.
    return [[torch.cat([torch.cat(list(blocks), dim=1) for blocks in rows])]]
