"""Multiplying gradients by the inverses of Fisher estimates, F = B' diag(d) B + rho I.

Smoothed by adding alpha times its mean eigenvalue, the inverse of F is proportional to

    P = I - B' diag(e) B,    e = d / (d + beta),    beta = rho (1 + alpha) + alpha sum(d) / dim.

So P damps the directions in which the rows X vary most. Natural gradient replaces X by X P, scaled
back to the norm of X. A weight gradient is a product of two sets of rows, so multiplying it by P
on either side is the same as preconditioning the rows themselves, and `.grad` can stay the true
gradient. The rows are then needed only for the update of F, and for

    |X P|^2 = |X|^2 - |X B' diag(w)|^2,    with the weights w = sqrt(e (2 - e)).
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nnetbuild.native.product import product
from nnetbuild.optim.block_matrix import blocks_of, project
from nnetbuild.optim.fisher import Observation, Sample, stacked, started
from nnetbuild.optim.norms import SumsOfSquares
from nnetbuild.parallel.devices import uploaded

_LEAST_WEIGHT = 1e-3  # The update of F divides by the weights.


class Task(NamedTuple):
    """Matrices, (samples, any, dim), each with a sample. Those all have the same options."""

    matrices: Tensor
    samples: Sequence[Sample]


def precondition(tasks: Sequence[Task]) -> tuple[Tensor, list[Observation]]:
    """Multiply each matrix by the P of its sample, in place. No estimate is modified.

    Both results have an item for each sample of each task. The first is |X| / |X P|.
    """
    squares = SumsOfSquares()
    least_shares = []  # Of its energy that X P can have. Rounding must not go below these.
    projected = []
    for task in tasks:
        samples = [started(sample) for sample in task.samples]
        bases = stacked(samples, "basis")
        damping = _damping(samples, dim=bases.shape[2])
        weights = (damping * (2 - damping)).sqrt().clamp_min(_LEAST_WEIGHT)
        factors = torch.stack([-damping, weights]).to(bases.dtype)
        damped_bases, weighted_bases = bases * uploaded(factors[..., None], bases.device)
        _add_along(task.matrices, bases, damped_bases)
        least_shares.append((1 - functional.pad(damping, (0, 1)).amax(1)).square())
        for sample, basis, own_weights in zip(samples, weighted_bases, weights, strict=True):
            projection = project(sample.rows, basis)
            squares.add(blocks_of(sample.rows))
            squares.add([projection])
            projected.append((sample, projection, own_weights))

    energies, removed = squares.result().view(-1, 2).T
    shares = (1 - removed / energies).maximum(uploaded(torch.cat(least_shares), energies.device))
    observations = [
        Observation(*fields, energy) for fields, energy in zip(projected, energies, strict=True)
    ]
    return torch.where(energies == 0, 1.0, shares.rsqrt()), observations


def _damping(samples: Sequence[Sample], dim: int) -> Tensor:
    """Return e, (samples, rank), on the host."""
    d = stacked(samples, "d")
    rho = stacked(samples, "rho")[:, None]
    alpha = samples[0].options.alpha
    return d / (d + rho * (1 + alpha) + alpha / dim * d.sum(1, keepdim=True))


def _add_along(matrices: Tensor, bases: Tensor, directions: Tensor) -> None:
    """Add M B' D to each matrix M, where its basis B and its directions D are (rank, dim)."""
    if not matrices.is_cpu:
        matrices.baddbmm_(matrices @ bases.mT, directions)
        return
    for matrix, basis, own_directions in zip(matrices, bases, directions, strict=True):
        coordinates = product(matrix, basis.T)
        if matrix.stride(1) == 1:
            product(coordinates, own_directions, addend=matrix, out=matrix)
        else:  # A transpose. It is faster to go through it in the order of its memory.
            transposed = matrix.T
            product(own_directions.T, coordinates.T, addend=transposed, out=transposed)
