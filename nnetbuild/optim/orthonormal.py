"""The semi-orthogonal constraint of Povey et al. (2018).

A matrix M, with no more rows than columns, should have M M' = s^2 I. Each call takes one step of
gradient descent on the squared norm of the difference:

    M <- M - (4 * speed / s^2) (M M' - s^2 I) M
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_FULL_SPEED = 0.125  # At this speed, the steps converge quadratically.
# The spread is the mean square of the eigenvalues of M M' over their squared mean: 1 at the goal.
_HALF_SPEED_SPREAD = 1.02
_QUARTER_SPEED_SPREAD = 1.1


def constrain_orthonormal(weights: Sequence[Tensor], scale: float) -> None:
    """Move weights of one shape, in place, toward `scale` times orthonormal rows or columns.

    With a negative `scale`, the scale is whichever each weight is nearest to.
    """
    stack = torch.stack(list(weights))
    is_wide = stack.shape[1] <= stack.shape[2]
    matrices = stack if is_wide else stack.mT
    grams = matrices @ matrices.mT
    diagonals = grams.diagonal(dim1=1, dim2=2)
    if scale < 0:
        traces = diagonals.sum(1, keepdim=True)
        squared_scales = grams.flatten(1).square().sum(1, keepdim=True) / traces
        # The step converges only from nearby, so it is shortened where the spread is wide.
        spreads = (squared_scales / traces).mul_(matrices.shape[1])
        rates = 4 * _FULL_SPEED / squared_scales
        for wide_spread in (_HALF_SPEED_SPREAD, _QUARTER_SPEED_SPREAD):
            rates = torch.where(spreads > wide_spread, rates / 2, rates)
        diagonals.sub_(squared_scales)
        grams.mul_(rates[..., None])
    else:
        diagonals.sub_(scale**2)
        grams.mul_(4 * _FULL_SPEED / scale**2)
    steps = grams @ stack if is_wide else stack @ grams
    torch._foreach_sub_(list(weights), steps.nan_to_num_(0, 0, 0).unbind())
