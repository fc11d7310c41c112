"""The semi-orthogonal constraint of Povey et al. (2018).

A matrix M, with no more rows than columns, should have M M' = s^2 I. Each call takes one step of
gradient descent on the squared norm of the difference:

    M <- M - (4 * speed / s^2) (M M' - s^2 I) M
"""

import torch
from torch import Tensor

_FULL_SPEED = 0.125  # At this speed, the steps converge quadratically.
# The spread is the mean square of the eigenvalues of M M' over their squared mean: 1 at the goal.
_HALF_SPEED_SPREAD = 1.02
_QUARTER_SPEED_SPREAD = 1.1


def constrain_orthonormal(weight: Tensor, scale: float) -> None:
    """Move the weight, in place, toward `scale` times a matrix with orthonormal rows or columns.

    With a negative `scale`, the scale is whichever the weight is nearest to.
    """
    matrix = weight if weight.shape[0] <= weight.shape[1] else weight.T
    gram = matrix @ matrix.T
    full_speed = gram.new_full((), _FULL_SPEED)
    if scale < 0:
        trace = gram.trace()
        energy = gram.square().sum()
        squared_scale = energy / trace
        # The step converges only from nearby, so it is shortened where the spread is wide.
        spread = energy * len(gram) / trace.square()
        speed = torch.where(spread > _HALF_SPEED_SPREAD, full_speed / 2, full_speed)
        speed = torch.where(spread > _QUARTER_SPEED_SPREAD, full_speed / 4, speed)
    else:
        squared_scale = gram.new_full((), scale**2)
        speed = full_speed
    gram.diagonal().sub_(squared_scale)
    matrix -= (4 * speed / squared_scale * (gram @ matrix)).nan_to_num(0, 0, 0)
