"""The semi-orthogonal constraint of Povey et al. (2018)."""

import torch
from torch import Tensor


def constrain_orthonormal(weight: Tensor, scale: float) -> None:
    """Move the weight, in place, toward `scale` times a matrix with orthonormal rows or columns.

    With a negative `scale`, the scale is whichever the weight is nearest to.
    """
    matrix = weight if weight.shape[0] <= weight.shape[1] else weight.T
    gram = matrix @ matrix.T
    speed, squared_scale = gram.new_full((), 0.125), gram.new_full((), scale**2)
    if scale < 0:
        trace, energy = gram.trace(), gram.square().sum()
        squared_scale = energy / trace
        # The step converges only from nearby, so it is shortened where the spread is wide.
        spread = energy * len(gram) / trace.square()
        speed = torch.where(spread > 1.1, speed / 4, torch.where(spread > 1.02, speed / 2, speed))
    gram.diagonal().sub_(squared_scale)
    matrix -= (4 * speed / squared_scale * (gram @ matrix)).nan_to_num(0, 0, 0)
