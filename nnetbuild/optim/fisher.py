"""An online low-rank estimate of the Fisher matrix of some rows.

The method is that of Povey, Zhang and Khudanpur (2015), appendix C. The estimate is

    F = B' diag(d) B + rho I,    with orthonormal rows in B (rank x dim).

Smoothed by alpha times its mean eigenvalue, its inverse is proportional to I - B' diag(e) B, with
e = d / (d + beta). A weight gradient is a product of two sets of rows, so multiplying it by that
matrix on either side is the same as preconditioning the rows themselves. The rows are then needed
only for their norm and for the update of F, and `.grad` can stay the true gradient.

A network repeats its layers, so estimates that are alike are handled as one stack: the small
operations would otherwise cost as much as the products.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnetbuild.native.product import product
from nnetbuild.nnet.components.updatable import FisherOptions

Blocks = Sequence[Sequence[Tensor]]  # A matrix, as rows of blocks.
# A dict, to suit an optimizer's state: `basis`, `d`, `rho` and `steps`. It is empty at first.
Estimate = dict[str, Any]

_SMALLEST_EIGENVALUE = 1e-10
_SMALLEST_EIGENVALUE_RATIO = 5e-4
_LARGEST_CONDITION = 1e6
_EAGER_STEPS = 10  # The first steps all update the estimate, whatever its period.
_WARM_UP_ROUNDS = 3


class Sample(NamedTuple):
    """An estimate, with one minibatch of the rows that it describes."""

    options: FisherOptions
    estimate: Estimate
    rows: Blocks

    @property
    def size(self) -> int:
        return sum(blocks[0].shape[0] for blocks in self.rows)

    @property
    def dim(self) -> int:
        return sum(block.shape[1] for block in self.rows[0])

    @property
    def kind(self) -> Hashable:
        """Samples of one kind can share a `Preconditioners`."""
        like, is_large = self.rows[0][0], self.size > min(self.options.rank, self.dim - 1)
        return self.options, self.dim, self.estimate.get("steps"), is_large, like.dtype, like.device


class _Stack(NamedTuple):
    bases: Sequence[Tensor]
    d: Tensor  # (samples, rank), in double precision.
    rho: Tensor  # (samples, 1)


class Preconditioners:
    """For samples of one kind. Their estimates are never modified."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples, self._options, self._dim = samples, samples[0].options, samples[0].dim
        self._steps = samples[0].estimate.get("steps", 0)
        self._stack = stack = self._given() if samples[0].estimate else self._first()
        energies, self._projections = [], []
        for sample, basis in zip(samples, stack.bases, strict=True):  # While the rows are cached.
            self._projections.append(_project(basis, sample.rows))
            energies.append(_norm_of(sample.rows))
        self._energy = torch.stack(energies).square()[:, None]
        alpha = self._options.alpha
        beta = stack.rho * (1 + alpha) + alpha / self._dim * stack.d.sum(1, keepdim=True)
        self._shrink = stack.d / (stack.d + beta)

    def apply(self, matrices: Sequence[Tensor]) -> Tensor:
        """Precondition each row of each sample's matrix, in place.

        Returns the factors that would give the samples' own rows their old norm.
        """
        shrinks = -self._shrink.to(self._stack.bases[0].dtype)
        for matrix, basis, shrink in zip(matrices, self._stack.bases, shrinks, strict=True):
            inside = product(matrix, basis.T).mul_(shrink)
            if matrix.stride(1) == 1:
                product(inside, basis, matrix, matrix)
            else:  # A transpose, whose own rows are the faster way through it.
                product(basis.T, inside.T, transposed := matrix.T, transposed)
        inside = torch.stack([own.square().sum(0) for own in self._projections]).double()
        outside = (self._energy[:, 0] - inside.sum(1)).clamp_min(0)
        remaining = outside + (inside * (1 - self._shrink).square()).sum(1)
        return torch.where(self._energy[:, 0] == 0, 1.0, (self._energy[:, 0] / remaining).sqrt())

    def next_estimates(self) -> list[Estimate]:
        steps = self._steps
        if steps > _EAGER_STEPS and (steps - _EAGER_STEPS) % self._options.update_period:
            return [sample.estimate | {"steps": steps + 1} for sample in self._samples]
        stack = self._updated(self._stack, self._projections, self._energy)
        return [
            {"basis": basis, "d": d.clone(), "rho": rho[0].clone(), "steps": steps + 1}
            for basis, d, rho in zip(*stack, strict=True)
        ]

    def _given(self) -> _Stack:
        bases, d, rho = ([s.estimate[key] for s in self._samples] for key in ("basis", "d", "rho"))
        return _Stack(bases, torch.stack(d), torch.stack(rho)[:, None])

    def _first(self) -> _Stack:
        samples = self._samples
        rank, like = min(self._options.rank, self._dim - 1), samples[0].rows[0][0]
        # Kaldi's starting point: row r has every rank-th column from r, the first a little larger.
        columns = torch.arange(self._dim, device=like.device)
        basis = (columns % max(rank, 1) == columns[:rank, None]).to(like.dtype)
        basis[:, :rank] *= 1.1
        energy = torch.stack([_norm_of(sample.rows) for sample in samples]).square()[:, None]
        tiny = torch.full_like(energy, _SMALLEST_EIGENVALUE)
        bases = [basis / _row_norms(basis)[:, None] for _ in samples]
        stack = _Stack(bases, tiny.repeat(1, rank), tiny)
        if energy.isfinite().all():
            for _ in range(_WARM_UP_ROUNDS if samples[0].size > rank else 1):
                projections = list(map(_project, stack.bases, (own.rows for own in samples)))
                stack = self._updated(stack, projections, energy)
        return stack

    def _updated(self, stack: _Stack, projections: list[Tensor], energy: Tensor) -> _Stack:
        """One power iteration on T = (eta / N) X'X + (1 - eta) F, keeping its trace."""
        bases, d, rho = stack
        if not (rank := d.shape[1]):
            return stack
        shares = [(eta := _eta(own), eta / own.size) for own in self._samples]
        fresh, by_row = torch.tensor(shares, dtype=d.dtype).to(d.device).split_with_sizes([1, 1], 1)
        scatter = torch.stack(list(map(_scatter, projections, (s.rows for s in self._samples))))
        # Doubles from here, since the next product squares the range of the numbers.
        image = scatter.double().mul_(by_row[..., None])
        image.addcmul_(((1 - fresh) * (d + rho))[..., None], torch.stack(list(bases)))
        squares, rotation = torch.linalg.eigh(image @ image.mT)
        squares, rotation = squares.flip(1), rotation.flip(2)
        floor = ((1 - fresh) * rho).square()
        eigenvalues = squares.maximum(floor).sqrt()
        new_bases = list((rotation / eigenvalues[:, None]).mT @ image)
        largest, least = squares[:, 0], squares[:, -1]
        is_degenerate = (least < floor[:, 0]) | (largest > _LARGEST_CONDITION * least)
        for (index,) in is_degenerate.nonzero().tolist():
            new_bases[index] = torch.linalg.qr(new_bases[index].T).Q.T

        trace = by_row * energy + (1 - fresh) * (self._dim * rho + d.sum(1, keepdim=True))
        new_rho = (trace - eigenvalues.sum(1, keepdim=True)) / (self._dim - rank)
        smallest = (_SMALLEST_EIGENVALUE_RATIO * eigenvalues[:, :1]).clamp_min(_SMALLEST_EIGENVALUE)
        return _Stack(
            [torch.empty_like(bases[0]).copy_(basis) for basis in new_bases],
            (eigenvalues - new_rho).maximum(smallest),
            new_rho.maximum(smallest),
        )


def _eta(sample: Sample) -> float:
    """The minibatch's share of the next estimate."""
    options = sample.options
    if options.minibatches_history:
        return 1 / options.minibatches_history
    return min(0.9, 1 - math.exp(-sample.size / options.samples_history))


def _project(basis: Tensor, rows: Blocks) -> Tensor:
    """Each row's coordinates in the basis."""
    sizes = [blocks[0].shape[0] for blocks in rows]
    projection = basis.new_empty(sum(sizes), len(basis))
    for blocks, out in zip(rows, projection.split_with_sizes(sizes), strict=True):
        so_far = None
        for block, part in zip(blocks, _columns_like(blocks, basis), strict=True):
            so_far = product(block, part.T, so_far, out)
    return projection


def _scatter(projection: Tensor, rows: Blocks) -> Tensor:
    """projection' times the rows."""
    sizes = [blocks[0].shape[0] for blocks in rows]
    total = projection.new_zeros(projection.shape[1], sum(block.shape[1] for block in rows[0]))
    for blocks, own in zip(rows, projection.split_with_sizes(sizes), strict=True):
        for block, out in zip(blocks, _columns_like(blocks, total), strict=True):
            product(own.T, block, out, out)
    return total


def _columns_like(blocks: Sequence[Tensor], matrix: Tensor) -> Sequence[Tensor]:
    return matrix.split_with_sizes([block.shape[1] for block in blocks], dim=1)


def _row_norms(matrix: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(matrix, dim=-1)
    return norms


def _norm_of(rows: Blocks) -> Tensor:
    return joint_norm([block for blocks in rows for block in blocks])


def joint_norm(tensors: Sequence[Tensor]) -> Tensor:
    """In double precision, and by rows first: one long sum in single precision loses digits."""
    by_row = torch.cat([_row_norms(tensor).flatten() for tensor in tensors])
    norm: Tensor = torch.linalg.vector_norm(by_row, dtype=torch.float64)
    return norm
