"""Natural gradient for all the parameter blocks of one step.

An affine layer with input rows X and output derivatives Y has the gradient G = Y' X. Natural
gradient replaces it by

    (s_out Y P_out)' (s_in X P_in) = s_in s_out P_out G P_in

where each P is proportional to the inverse of a smoothed Fisher matrix of those rows, and each s
gives the rows their old norm. `preconditioning.py` applies P. This module finds the rows.
"""

from collections.abc import Sequence
from enum import Enum
from typing import Any

from torch import Tensor, nn

from nnetbuild.nnet.components.updatable import ParameterBlock
from nnetbuild.nnet.recorder import Recorder
from nnetbuild.optim.block_matrix import BlockMatrix, joined
from nnetbuild.optim.fisher import Observation, Sample, next_estimates
from nnetbuild.optim.gradient_stack import GradientStack
from nnetbuild.optim.preconditioning import Task, precondition

# A recurrence leaves a band of a few rows for every frame, and one large product is faster.
_MOST_SEPARATE_BANDS = 4


class _Side(Enum):
    """A side of a gradient. The value is the key of its estimate in the optimizer's state."""

    INPUT = "input_fisher"
    OUTPUT = "output_fisher"


class NaturalGradient:
    """Natural gradient for one step. `recorder` holds the rows that its backward passes left."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._ones: dict[tuple[object, ...], Tensor] = {}
        self._observations: list[Observation] = []
        self._homes: list[tuple[dict[str, Any], _Side]] = []  # Of each one's estimate.

    def rows_of(
        self, component: nn.Module, block: ParameterBlock
    ) -> tuple[BlockMatrix, BlockMatrix]:
        """Return a block's input rows and output derivatives, with a band for each call."""
        if not (block.natural_gradient and block.natural_gradient.from_rows):
            return [], []
        if shares := self._recorder.shares.get((component, block.names[0])):
            # The parameter is a vector, and these are each row's share of its gradient.
            return _in_few_bands([[share] for share in shares]), []
        calls = self._recorder.rows[component]
        inputs = _in_few_bands([call.inputs for call in calls])
        if len(block.names) > 1:  # A bias is the weight of an input that is always 1.
            inputs = [[*band, self._ones_beside(band[0])] for band in inputs]
        return inputs, _in_few_bands([[call.derivative] for call in calls])

    def precondition(self, stacks: Sequence[GradientStack]) -> None:
        """Change each stack's `matrices` and `scales`, first for its inputs, then its outputs."""
        for side in _Side:
            tasks = {stack: task for stack in stacks if (task := _task_of(stack, side))}
            if not tasks:
                continue
            factors, observations = precondition(list(tasks.values()))
            self._observations += observations
            by_stack = factors.split_with_sizes([len(stack.blocks) for stack in tasks])
            for stack, scales in zip(tasks, by_stack, strict=True):
                stack.scales = scales if stack.scales is None else stack.scales * scales
                self._homes += [(block.state, side) for block in stack.blocks]

    def update_estimates(self) -> None:
        """Let the Fisher estimates take in this minibatch. Call it only if the step was applied."""
        estimates = next_estimates(self._observations)
        for (state, side), estimate in zip(self._homes, estimates, strict=True):
            state[side.value] = estimate

    def _ones_beside(self, rows: Tensor) -> Tensor:
        """Return a column of ones, (rows, 1). Layers share it, to spare a GPU's kernels."""
        key = rows.dtype, rows.device
        if key not in self._ones or len(self._ones[key]) < len(rows):
            self._ones[key] = rows.new_ones(len(rows), 1)
        return self._ones[key][: len(rows)]


def _in_few_bands(rows: BlockMatrix) -> BlockMatrix:
    return [[joined(rows)]] if len(rows) > _MOST_SEPARATE_BANDS else rows


def _task_of(stack: GradientStack, side: _Side) -> Task | None:
    """Return what preconditions one side of a stack, if anything does."""
    options = stack.blocks[0].natural_gradient
    is_input = side is _Side.INPUT
    if not options or not (fisher := options.input if is_input else options.output):
        return None
    matrices = stack.matrices if is_input else stack.matrices.mT
    if options.from_rows:
        rows = [block.input_rows if is_input else block.output_rows for block in stack.blocks]
    else:
        rows = [[[matrix]] for matrix in matrices.clone()]
    if not rows[0]:  # The gradient did not come through the layer.
        return None
    samples = [
        Sample(fisher, block.state.get(side.value, {}), own_rows)
        for block, own_rows in zip(stack.blocks, rows, strict=True)
    ]
    return Task(matrices, samples)
