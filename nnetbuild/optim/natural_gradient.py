"""Natural gradient for all the parameter blocks of one step.

An affine layer with input rows X and output derivatives Y has the gradient G = Y' X. Natural
gradient replaces it by

    (s_out Y P_out)' (s_in X P_in) = s_in s_out P_out G P_in

where each P is proportional to the inverse of a smoothed Fisher matrix of those rows, and each s
gives the rows their old norm. `fisher.py` estimates P and s. This module finds the rows.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nnetbuild.nnet.components.updatable import ParameterBlock
from nnetbuild.nnet.recorder import Recorder
from nnetbuild.optim.block_matrix import BlockMatrix, joined
from nnetbuild.optim.fisher import Preconditioners, Sample, SampleKind

# A recurrence leaves a band of a few rows for every frame, and one large product is faster.
_MOST_SEPARATE_BANDS = 4


@dataclass
class BlockGradient:
    """A copy of a block's gradients as one `matrix`, which is preconditioned in place.

    The matrix is (outputs, inputs), with a bias as one more column, or else a vector as one row.
    `by_parameter` holds a view of it for each of `parameters`, in that parameter's shape.
    """

    component: nn.Module
    block: ParameterBlock
    parameters: Sequence[Tensor]
    state: dict[str, Any]  # The optimizer's, for the first parameter.
    scale: Tensor | float  # Still to be applied to `matrix`.

    def __post_init__(self) -> None:
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            for parameter in self.parameters
        ]
        if self.has_bias_column:
            self.matrix = torch.column_stack(gradients)
            self.by_parameter = [self.matrix[:, :-1], self.matrix[:, -1]]
        else:
            copy = gradients[0].clone(memory_format=torch.contiguous_format)
            self.matrix = copy.view(-1, copy.shape[-1] if copy.ndim else 1)
            self.by_parameter = [copy]

    @property
    def has_bias_column(self) -> bool:
        """Whether the block is a weight and its bias."""
        return len(self.parameters) > 1


class _Side(Enum):
    """A side of a gradient. The value is the key of its estimate in the optimizer's state."""

    INPUT = "input_fisher"
    OUTPUT = "output_fisher"


class _Task(NamedTuple):
    """One side of one gradient, to be preconditioned."""

    gradient: BlockGradient
    matrix: Tensor  # A view of the gradient, with that side along each row.
    sample: Sample


class _Group(NamedTuple):
    """Tasks that are preconditioned as one stack."""

    side: _Side
    tasks: Sequence[_Task]
    preconditioners: Preconditioners


class NaturalGradient:
    """Natural gradient for one step. `recorder` holds the rows that its backward passes left."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._groups: list[_Group] = []

    def precondition(self, gradients: Sequence[BlockGradient]) -> None:
        """Change each gradient's `matrix` and `scale`, first for its inputs, then its outputs."""
        for side in _Side:
            for tasks in _grouped_by_kind(self._tasks(gradients, side)):
                preconditioners = Preconditioners([task.sample for task in tasks])
                factors = preconditioners.apply([task.matrix for task in tasks])
                for task, factor in zip(tasks, factors, strict=True):
                    task.gradient.scale = factor * task.gradient.scale
                self._groups.append(_Group(side, tasks, preconditioners))

    def update_estimates(self) -> None:
        """Let the Fisher estimates take in this minibatch. Call it only if the step was applied."""
        for side, tasks, preconditioners in self._groups:
            for task, estimate in zip(tasks, preconditioners.next_estimates(), strict=True):
                task.gradient.state[side.value] = estimate

    def _tasks(self, gradients: Sequence[BlockGradient], side: _Side) -> Iterator[_Task]:
        for gradient in gradients:
            options = gradient.block.natural_gradient
            if not options:
                continue
            fisher = options.input if side is _Side.INPUT else options.output
            if not fisher:
                continue
            matrix = gradient.matrix if side is _Side.INPUT else gradient.matrix.T
            rows = self._recorded_rows(gradient, side) if options.from_rows else [[matrix.clone()]]
            if not rows:  # The gradient did not come through the layer.
                continue
            if len(rows) > _MOST_SEPARATE_BANDS:
                rows = [[joined(rows)]]
            estimate = gradient.state.get(side.value, {})
            yield _Task(gradient, matrix, Sample(fisher, estimate, rows))

    def _recorded_rows(self, gradient: BlockGradient, side: _Side) -> BlockMatrix:
        """Return the rows that the backward passes left for one side, a band for each call."""
        component = gradient.component
        if shares := self._recorder.shares.get((component, gradient.block.names[0])):
            # The parameter is a vector, and these are each row's share of its gradient.
            return [[share] for share in shares] if side is _Side.INPUT else []
        calls = self._recorder.rows[component]
        if side is _Side.OUTPUT:
            return [[call.derivative] for call in calls]
        bands = [list(call.inputs) for call in calls]
        if gradient.has_bias_column:  # A bias is the weight of an input that is always 1.
            for band in bands:
                band.append(gradient.matrix.new_ones(len(band[0]), 1))
        return bands


def _grouped_by_kind(tasks: Iterable[_Task]) -> Iterable[list[_Task]]:
    groups: dict[SampleKind, list[_Task]] = defaultdict(list)
    for task in tasks:
        groups[task.sample.kind].append(task)
    return groups.values()
