"""An online low-rank estimate of the Fisher matrix of some rows.

The method is that of Povey, Zhang and Khudanpur (2015), appendix C. The rows X, (N, dim), are a
layer's inputs or the derivatives of its outputs. The estimate of X'X / N is

    F = B' diag(d) B + rho I,    with orthonormal rows in the basis B, (rank, dim).

Smoothed by adding alpha times its mean eigenvalue, its inverse is proportional to

    P = I - B' diag(e) B,    e = d / (d + beta),    beta = rho (1 + alpha) + alpha sum(d) / dim.

So P damps the directions in which the rows vary most. Natural gradient replaces X by X P, scaled
back to the norm of X. A weight gradient is a product of two sets of rows, so multiplying it by P
on either side is the same as preconditioning the rows themselves. The rows are then needed only
for their norm and for the update of F, and `.grad` can stay the true gradient.

A network repeats its layers, so estimates that are alike are handled as one stack: the small
operations would otherwise cost as much as the products.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnetbuild.native.product import product
from nnetbuild.nnet.components.updatable import FisherOptions
from nnetbuild.optim.block_matrix import (
    BlockMatrix,
    count_columns,
    count_rows,
    frobenius_norm,
    project,
    weighted_row_sums,
)
from nnetbuild.optim.norms import row_norms

# A dict, to suit an optimizer's state: `basis`, `d`, `rho` and `steps`. It is empty at first.
Estimate = dict[str, Any]

_SMALLEST_EIGENVALUE = 1e-10
_SMALLEST_EIGENVALUE_RATIO = 5e-4  # To the largest.
_LARGEST_CONDITION = 1e6  # Beyond it, rounding spoils the orthogonality of a new basis.
_LARGEST_ETA = 0.9
_EAGER_STEPS = 10  # The first steps all update the estimate, whatever its period.
_WARM_UP_ROUNDS = 3
_FIRST_COLUMN_WEIGHT = 1.1  # In each row of the starting basis.


class SampleKind(NamedTuple):
    """What samples must have in common to share a `Preconditioners`."""

    options: FisherOptions
    dim: int
    steps: int | None
    has_more_rows_than_rank: bool
    dtype: torch.dtype
    device: torch.device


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
    def kind(self) -> SampleKind:
        """The key by which samples are sorted into stacks."""
        dim = count_columns(self.rows)
        return SampleKind(
            options=self.options,
            dim=dim,
            steps=self.estimate.get("steps"),
            has_more_rows_than_rank=self.num_rows > _usable_rank(self.options, dim),
            dtype=torch.promote_types(self.rows[0][0].dtype, torch.float32),
            device=self.rows[0][0].device,
        )


class _Stack(NamedTuple):
    """The estimates of several samples."""

    bases: Sequence[Tensor]  # Each is (rank, dim), in the precision of the rows, or float32.
    d: Tensor  # (samples, rank), in double precision.
    rho: Tensor  # (samples, 1), in double precision.


class Preconditioners:
    """The matrices P of some samples of one kind. The samples' estimates are never modified."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples = samples
        self._options = samples[0].options
        self._dim = count_columns(samples[0].rows)
        self._steps = samples[0].estimate.get("steps", 0)
        self._stack = self._stored_stack() if samples[0].estimate else self._first_stack()

        self._projections = []  # X B' for each sample, (N, rank).
        norms = []
        for sample, basis in zip(samples, self._stack.bases, strict=True):
            self._projections.append(project(sample.rows, basis))
            norms.append(frobenius_norm(sample.rows))  # While the rows are in the cache.
        self._energy = torch.stack(norms).square()[:, None]  # The trace of X'X, (samples, 1).

        _, d, rho = self._stack
        alpha = self._options.alpha
        beta = rho * (1 + alpha) + alpha / self._dim * d.sum(1, keepdim=True)
        self._damping = d / (d + beta)  # e, (samples, rank).

    def apply(self, matrices: Sequence[Tensor]) -> Tensor:
        """Multiply each sample's matrix, (any, dim), by its P, in place.

        Returns the factors, (samples,), that would give each sample's X P the norm of its X.
        """
        bases = self._stack.bases
        negated_dampings = -self._damping.to(bases[0].dtype)
        for matrix, basis, negated in zip(matrices, bases, negated_dampings, strict=True):
            corrections = product(matrix, basis.T).mul_(negated)
            if matrix.stride(1) == 1:
                product(corrections, basis, addend=matrix, out=matrix)
            else:  # A transpose. It is faster to go through it in the order of its memory.
                transposed = matrix.T
                product(basis.T, corrections.T, addend=transposed, out=transposed)
        return self._norm_restoring_factors()

    def next_estimates(self) -> list[Estimate]:
        """Return each sample's estimate for the next step, which may take in its rows."""
        steps = self._steps
        is_due = steps <= _EAGER_STEPS or (steps - _EAGER_STEPS) % self._options.update_period == 0
        if not is_due:
            return [sample.estimate | {"steps": steps + 1} for sample in self._samples]
        stack = self._updated(self._stack, self._projections, self._energy)
        return [
            {"basis": basis, "d": d.clone(), "rho": rho[0].clone(), "steps": steps + 1}
            for basis, d, rho in zip(stack.bases, stack.d, stack.rho, strict=True)
        ]

    def _norm_restoring_factors(self) -> Tensor:
        """Return |X| / |X P|. P scales X by 1 - e along the basis, and leaves the rest alone."""
        energy = self._energy[:, 0]
        along_basis = torch.stack(
            [projection.square().sum(0) for projection in self._projections]
        ).double()
        outside_basis = (energy - along_basis.sum(1)).clamp_min(0)
        remaining = outside_basis + (along_basis * (1 - self._damping).square()).sum(1)
        return torch.where(energy == 0, 1.0, (energy / remaining).sqrt())

    def _stored_stack(self) -> _Stack:
        estimates = [sample.estimate for sample in self._samples]
        return _Stack(
            bases=[estimate["basis"] for estimate in estimates],
            d=torch.stack([estimate["d"] for estimate in estimates]),
            rho=torch.stack([estimate["rho"] for estimate in estimates])[:, None],
        )

    def _first_stack(self) -> _Stack:
        """Start from almost nothing, and update a few times on the first minibatch."""
        samples = self._samples
        rank = _usable_rank(self._options, self._dim)
        energy = torch.stack([frobenius_norm(sample.rows) for sample in samples]).square()[:, None]
        tiny = torch.full_like(energy, _SMALLEST_EIGENVALUE)
        basis = _starting_basis(rank, samples[0].kind)
        stack = _Stack(bases=[basis.clone() for _ in samples], d=tiny.repeat(1, rank), rho=tiny)
        if not energy.isfinite().all():  # The optimizer will skip this step.
            return stack
        rounds = _WARM_UP_ROUNDS if samples[0].num_rows > rank else 1
        for _ in range(rounds):
            projections = [
                project(sample.rows, basis)
                for sample, basis in zip(samples, stack.bases, strict=True)
            ]
            stack = self._updated(stack, projections, energy)
        return stack

    def _updated(self, stack: _Stack, projections: list[Tensor], energy: Tensor) -> _Stack:
        """Do one power iteration on T = (eta / N) X'X + (1 - eta) F, keeping its trace."""
        bases, d, rho = stack
        rank = d.shape[1]
        if not rank:
            return stack
        weights = [(sample.eta, sample.eta / sample.num_rows) for sample in self._samples]
        eta, eta_per_row = torch.tensor(weights, dtype=d.dtype).to(d.device).chunk(2, dim=1)
        old_share = 1 - eta

        # B T = (eta / N) (X B')' X + (1 - eta) diag(d + rho) B.
        scatters = [
            weighted_row_sums(sample.rows, projection)
            for sample, projection in zip(self._samples, projections, strict=True)
        ]
        # Doubles from here, since the next product squares the range of the numbers.
        images = torch.stack(scatters).double().mul_(eta_per_row[..., None])
        images.addcmul_((old_share * (d + rho))[..., None], torch.stack(list(bases)))
        new_bases, eigenvalues = _orthonormalized(images, least_eigenvalue=old_share * rho)

        # What the basis leaves of the trace is spread over all other directions.
        trace = eta_per_row * energy + old_share * (self._dim * rho + d.sum(1, keepdim=True))
        new_rho = (trace - eigenvalues.sum(1, keepdim=True)) / (self._dim - rank)
        floor = (_SMALLEST_EIGENVALUE_RATIO * eigenvalues[:, :1]).clamp_min(_SMALLEST_EIGENVALUE)
        return _Stack(
            bases=[torch.empty_like(bases[0]).copy_(basis) for basis in new_bases],
            d=(eigenvalues - new_rho).maximum(floor),
            rho=new_rho.maximum(floor),
        )


def _usable_rank(options: FisherOptions, dim: int) -> int:
    """Return the rank of the basis, which must leave a direction for rho to describe."""
    return min(options.rank, dim - 1)


def _starting_basis(rank: int, kind: SampleKind) -> Tensor:
    """Return Kaldi's: row r has every rank-th column from r, the first a little larger."""
    columns = torch.arange(kind.dim, device=kind.device)
    basis = (columns % max(rank, 1) == columns[:rank, None]).to(kind.dtype)
    basis[:, :rank] *= _FIRST_COLUMN_WEIGHT
    return basis / row_norms(basis)[:, None]


def _orthonormalized(images: Tensor, least_eigenvalue: Tensor) -> tuple[list[Tensor], Tensor]:
    """Return the new bases, and T's eigenvalues along them, (samples, rank), the largest first.

    `images` holds Y = B T, (samples, rank, dim). With Y Y' = U diag(c) U', the eigenvalues are
    sqrt(c), and the rows of diag(1 / sqrt(c)) U' Y are orthonormal. `least_eigenvalue`,
    (samples, 1), is what the eigenvalues could not go below without rounding errors.
    """
    squares, rotations = torch.linalg.eigh(images @ images.mT)
    squares = squares.flip(1)
    rotations = rotations.flip(2)
    least_square = least_eigenvalue.square()
    eigenvalues = squares.maximum(least_square).sqrt()
    bases = list((rotations / eigenvalues[:, None]).mT @ images)

    largest = squares[:, 0]
    smallest = squares[:, -1]
    is_degenerate = (smallest < least_square[:, 0]) | (largest > _LARGEST_CONDITION * smallest)
    for (index,) in is_degenerate.nonzero().tolist():
        bases[index] = torch.linalg.qr(bases[index].T).Q.T
    return bases, eigenvalues
