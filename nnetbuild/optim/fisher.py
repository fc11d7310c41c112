"""An online low-rank estimate of the Fisher matrix of some rows.

The method is that of Povey, Zhang and Khudanpur (2015), appendix C. The rows X, (N, dim), are a
layer's inputs or the derivatives of its outputs. The estimate of X'X / N is

    F = B' diag(d) B + rho I,    with orthonormal rows in the basis B, (rank, dim).

B is on the device of the rows. d and rho are on the host, in double precision, where all the small
sums are done. An update of any number of estimates waits once for the device.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnetbuild.nnet.components.updatable import FisherOptions
from nnetbuild.optim.block_matrix import (
    BlockMatrix,
    blocks_of,
    count_columns,
    count_rows,
    project,
    weighted_row_sums,
)
from nnetbuild.optim.grouping import grouped
from nnetbuild.optim.norms import joint_norm, row_norms
from nnetbuild.parallel.devices import fetched, uploaded

# A dict, to suit an optimizer's state: `basis`, `d`, `rho` and `steps`. It is empty at first.
Estimate = dict[str, Any]

_SMALLEST_EIGENVALUE = 1e-10
_SMALLEST_EIGENVALUE_RATIO = 5e-4  # To the largest.
_LARGEST_CONDITION = 1e6  # Beyond it, rounding spoils the orthogonality of a new basis.
_LARGEST_ETA = 0.9
_EAGER_STEPS = 10  # The first steps all update the estimate, whatever its period.
_WARM_UP_ROUNDS = 3
_FIRST_COLUMN_WEIGHT = 1.1  # In each row of the starting basis.


class Sample(NamedTuple):
    """An estimate, with one minibatch of the rows that it describes."""

    options: FisherOptions
    estimate: Estimate
    rows: BlockMatrix

    @property
    def num_rows(self) -> int:
        """N, the number of rows in the minibatch."""
        return count_rows(self.rows)

    @property
    def eta(self) -> float:
        """The minibatch's share of the next estimate."""
        if self.options.minibatches_history:
            return 1 / self.options.minibatches_history
        return min(_LARGEST_ETA, 1 - math.exp(-self.num_rows / self.options.samples_history))

    @property
    def is_due(self) -> bool:
        """Whether the estimate takes in this minibatch."""
        steps: int = self.estimate["steps"]
        return steps <= _EAGER_STEPS or (steps - _EAGER_STEPS) % self.options.update_period == 0


class Observation(NamedTuple):
    """A sample, and what preconditioning has already found out about its rows."""

    sample: Sample
    projection: Tensor  # X B' diag(weights), (N, rank).
    weights: Tensor  # (rank,), on the host.
    energy: Tensor  # The trace of X'X, a scalar in double precision.


def stacked(samples: Sequence[Sample], key: str) -> Tensor:
    """Return one part of the estimates of some samples, with a first axis for the sample."""
    return torch.stack([sample.estimate[key] for sample in samples])


def started(sample: Sample) -> Sample:
    """Return the sample, ready for use. If it has no estimate, one is made from its rows."""
    if estimate := sample.estimate:  # Loading a state puts all of it on the device.
        return sample._replace(estimate=estimate | {k: estimate[k].cpu() for k in ("d", "rho")})
    dim = count_columns(sample.rows)
    rank = min(sample.options.rank, dim - 1)  # A direction must be left for rho to describe.
    tiny = torch.tensor(_SMALLEST_EIGENVALUE, dtype=torch.float64, device="cpu")
    basis = _starting_basis(rank, dim, like=sample.rows[0][0])
    estimate = {"basis": basis, "d": tiny.repeat(rank), "rho": tiny, "steps": 0}
    energy = joint_norm(blocks_of(sample.rows)).square()
    if energy.isfinite():  # Or else the optimizer will skip this step.
        for _ in range(_WARM_UP_ROUNDS if sample.num_rows > rank else 1):
            projection = project(sample.rows, estimate["basis"])
            weights = torch.ones_like(estimate["d"])
            so_far = Observation(sample._replace(estimate=estimate), projection, weights, energy)
            estimate = next_estimates([so_far])[0] | {"steps": 0}
    return sample._replace(estimate=estimate)


def next_estimates(observations: Sequence[Observation]) -> list[Estimate]:
    """Return each sample's estimate for the next step, which may take in its rows."""
    samples = [observation.sample for observation in observations]
    estimates = [sample.estimate | {"steps": sample.estimate["steps"] + 1} for sample in samples]
    bases = [estimate["basis"] for estimate in estimates]
    due = [index for index, sample in enumerate(samples) if sample.is_due and len(bases[index])]
    groups = grouped(due, key=lambda index: (bases[index].shape, bases[index].dtype))
    iterations = [_PowerIteration([observations[index] for index in group]) for group in groups]
    results = iter(fetched([part for each in iterations for part in (each.grams, each.energies)]))
    for group, iteration in zip(groups, iterations, strict=True):
        changes = iteration.finish(grams=next(results), energies=next(results))
        for index, change in zip(group, changes, strict=True):
            estimates[index] |= change
    return estimates


class _PowerIteration:
    """One power iteration on T = (eta / N) X'X + (1 - eta) F, for estimates of one shape.

    Making it starts the device on the images Y = B T, and on `grams`, Y Y'. With that equal to
    U diag(c) U', the eigenvalues are sqrt(c), and the rows of diag(1 / sqrt(c)) U' Y are the basis.
    """

    def __init__(self, observations: Sequence[Observation]) -> None:
        samples = [observation.sample for observation in observations]
        bases = stacked(samples, "basis")
        self._dtype = bases.dtype
        self._d = stacked(samples, "d")
        self._rho = stacked(samples, "rho")[:, None]
        self._old_share = self._d.new_tensor([[1 - sample.eta] for sample in samples])
        self._row_share = self._d.new_tensor([[sample.eta / sample.num_rows] for sample in samples])

        # B T = (eta / N) (X B')' X + (1 - eta) diag(d + rho) B.
        weights = torch.stack([observation.weights for observation in observations])
        factors = torch.stack([self._row_share / weights, self._old_share * (self._d + self._rho)])
        of_scatters, of_bases = uploaded(factors[..., None], bases.device)
        scatters = [weighted_row_sums(each.sample.rows, each.projection) for each in observations]
        # Doubles from here, since the next product squares the range of the numbers.
        self._images = torch.stack(scatters).double().mul_(of_scatters).addcmul_(of_bases, bases)
        self.grams = self._images @ self._images.mT
        self.energies = torch.stack([observation.energy for observation in observations])

    def finish(self, grams: Tensor, energies: Tensor) -> list[Estimate]:
        """Return each new `basis`, `d` and `rho`, given copies on the host of those attributes."""
        _, rank, dim = self._images.shape
        bases, eigenvalues = self._orthonormalized(grams)
        # What the basis leaves of T's trace is spread over all other directions.
        old_trace = dim * self._rho + self._d.sum(1, keepdim=True)
        trace = self._row_share * energies[:, None] + self._old_share * old_trace
        rho = (trace - eigenvalues.sum(1, keepdim=True)) / (dim - rank)
        floor = (_SMALLEST_EIGENVALUE_RATIO * eigenvalues[:, :1]).clamp_min(_SMALLEST_EIGENVALUE)
        new = zip(bases, (eigenvalues - rho).maximum(floor), rho.maximum(floor)[:, 0], strict=True)
        # Copies, because a checkpoint cannot hold tensors that share memory.
        return [
            {"basis": basis.to(self._dtype, copy=True), "d": d.clone(), "rho": rho.clone()}
            for basis, d, rho in new
        ]

    def _orthonormalized(self, grams: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new bases, and T's eigenvalues along them, the largest first."""
        squares, rotations = torch.linalg.eigh(grams)
        squares = squares.flip(1)
        least_square = (self._old_share * self._rho).square()  # Only rounding can go below it.
        eigenvalues = squares.maximum(least_square).sqrt()
        transforms = (rotations.flip(2) / eigenvalues[:, None]).mT
        bases = uploaded(transforms, self._images.device) @ self._images

        largest = squares[:, 0]
        smallest = squares[:, -1]
        is_degenerate = (smallest < least_square[:, 0]) | (largest > _LARGEST_CONDITION * smallest)
        for (index,) in is_degenerate.nonzero().tolist():
            bases[index] = torch.linalg.qr(bases[index].T).Q.T
        return bases, eigenvalues


def _starting_basis(rank: int, dim: int, like: Tensor) -> Tensor:
    """Return Kaldi's: row r has every rank-th column from r, the first a little larger."""
    columns = torch.arange(dim, device=like.device)
    is_used = columns % max(rank, 1) == columns[:rank, None]
    basis = is_used.to(torch.promote_types(like.dtype, torch.float32))
    basis[:, :rank] *= _FIRST_COLUMN_WEIGHT
    return basis / row_norms(basis)[:, None]
