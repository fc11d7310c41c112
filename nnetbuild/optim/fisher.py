"""An online low-rank estimate of the Fisher matrix of some rows.

The method is that of Povey, Zhang and Khudanpur (2015), appendix C. The estimate is

    F = B' diag(d) B + rho I,    with orthonormal rows in B (rank x dim).

Smoothed by alpha times its mean eigenvalue, its inverse is proportional to I - B' diag(e) B, with
e = d / (d + beta). A weight gradient is a product of two sets of rows, so multiplying it by that
matrix on either side is the same as preconditioning the rows themselves. The rows are then needed
only for their norm and for the update of F, and `.grad` can stay the true gradient.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nnetbuild.nnet.components.updatable import FisherOptions

Blocks = Sequence[Sequence[Tensor]]  # A matrix, as rows of blocks.

_SMALLEST_EIGENVALUE = 1e-10
_SMALLEST_EIGENVALUE_RATIO = 5e-4
_LARGEST_CONDITION = 1e6
_EAGER_STEPS = 10  # The first steps all update the estimate, whatever its period.
_WARM_UP_ROUNDS = 3


class Preconditioner:
    """An estimate met with one minibatch. The estimate itself is never modified.

    It is a dict, to suit an optimizer's state: `basis`, `d`, `rho` and `steps`. An empty one
    means that this is the first minibatch.
    """

    def __init__(self, options: FisherOptions, estimate: dict[str, Any], rows: Blocks) -> None:
        self._options, self._rows = options, rows
        self._count = sum(len(blocks[0]) for blocks in rows)
        self._dim = sum(block.shape[1] for block in rows[0])
        self._energy = _sum([squared_norm(block) for blocks in rows for block in blocks])
        self._estimate = estimate or self._first_estimate()
        self._projections = self._project(self._estimate["basis"])
        d, rho = self._estimate["d"], self._estimate["rho"]
        beta = rho * (1 + options.alpha) + options.alpha * d.sum() / self._dim
        self._shrink = d / (d + beta)

    def apply(self, matrix: Tensor) -> Tensor:
        """Precondition each row of `matrix`, in place."""
        basis = self._estimate["basis"]
        return matrix.addmm_((matrix @ basis.T) * self._shrink.to(basis.dtype), basis, alpha=-1)

    def scale(self) -> Tensor:
        """The factor that gives the preconditioned rows their old norm."""
        inside = _sum([_row_norms(part)[:, 0].double().square() for part in self._projections])
        outside = (self._energy - inside.sum()).clamp_min(0)
        remaining = outside + (inside * (1 - self._shrink).square()).sum()
        return torch.where(self._energy == 0, 1.0, (self._energy / remaining).sqrt())

    def next_estimate(self) -> dict[str, Any]:
        estimate, steps = self._estimate, self._estimate["steps"]
        if steps <= _EAGER_STEPS or (steps - _EAGER_STEPS) % self._options.update_period == 0:
            estimate = self._updated(estimate, self._projections)
        return estimate | {"steps": steps + 1}

    def _project(self, basis: Tensor) -> list[Tensor]:
        """A column for each row: BLAS is faster with the small matrix on the left."""
        return [
            _sum([part @ block.T for block, part in zip(blocks, _like(basis, blocks), strict=True)])
            for blocks in self._rows
        ]

    def _first_estimate(self) -> dict[str, Any]:
        rank, like = min(self._options.rank, self._dim - 1), self._rows[0][0]
        # Kaldi's starting point: row r has every rank-th column from r, the first a little larger.
        columns = torch.arange(self._dim, device=like.device)
        basis = (columns % max(rank, 1) == columns[:rank, None]).to(like.dtype)
        basis[:, :rank] *= 1.1
        tiny = self._energy.new_full((), _SMALLEST_EIGENVALUE)
        estimate: dict[str, Any] = {
            "basis": basis / _row_norms(basis),
            "d": tiny.repeat(rank),
            "rho": tiny,
            "steps": 0,
        }
        if self._energy.isfinite():
            for _ in range(_WARM_UP_ROUNDS if self._count > rank else 1):
                estimate = self._updated(estimate, self._project(estimate["basis"]))
        return estimate

    def _updated(self, estimate: dict[str, Any], projections: list[Tensor]) -> dict[str, Any]:
        """One power iteration on T = (eta / N) X'X + (1 - eta) F, keeping its trace."""
        basis, d, rho = estimate["basis"], estimate["d"], estimate["rho"]
        rank, options = len(basis), self._options
        if not rank:
            return estimate
        if options.minibatches_history:
            eta = 1 / options.minibatches_history
        else:
            eta = min(0.9, 1 - math.exp(-self._count / options.samples_history))
        scatter = _sum(
            [
                torch.cat([projection @ block for block in blocks], dim=1)
                for projection, blocks in zip(projections, self._rows, strict=True)
            ]
        )
        # Doubles from here, since the next product squares the range of the numbers.
        image = eta / self._count * scatter.double() + (1 - eta) * (d + rho)[:, None] * basis
        squares, rotation = torch.linalg.eigh(image @ image.T)
        squares, rotation = squares.flip(0), rotation.flip(1)
        floor = ((1 - eta) * rho).square()
        degenerate = (squares[-1] < floor) | (squares[0] > _LARGEST_CONDITION * squares[-1])
        eigenvalues = squares.maximum(floor).sqrt()
        new_basis = rotation.T @ image / eigenvalues[:, None]
        if degenerate:
            new_basis = torch.linalg.qr(new_basis.T).Q.T

        trace = eta / self._count * self._energy + (1 - eta) * (self._dim * rho + d.sum())
        new_rho = (trace - eigenvalues.sum()) / (self._dim - rank)
        smallest = (_SMALLEST_EIGENVALUE_RATIO * eigenvalues[0]).clamp_min(_SMALLEST_EIGENVALUE)
        return estimate | {
            "basis": new_basis.to(basis.dtype).contiguous(),
            "d": (eigenvalues - new_rho).maximum(smallest),
            "rho": new_rho.maximum(smallest),
        }


def _like(matrix: Tensor, blocks: Sequence[Tensor]) -> Sequence[Tensor]:
    return matrix.split_with_sizes([block.shape[1] for block in blocks], dim=1)


def _sum(tensors: Sequence[Tensor]) -> Tensor:
    return sum(tensors[1:], tensors[0])


def _row_norms(matrix: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(matrix, dim=-1, keepdim=True)
    return norms


def squared_norm(matrix: Tensor) -> Tensor:
    # By rows first: one long sum in single precision loses digits.
    return _row_norms(matrix).double().square().sum()
