"""Estimating an i-vector again and again as frames arrive. subspace.py has the mathematics.

The inner loops are compiled. A few frames touch few Gaussians, and each estimate starts from
the one before, so the work cannot be done by large matrix products.
"""

from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.features.ivector.posteriors import Posteriors
from nnetbuild.features.ivector.subspace import Subspace

# Kaldi stops after this many, short of the solution, and its networks have learnt what results.
_GRADIENT_STEPS = 15
_NEGLIGIBLE = 1e-200


class Evidence(NamedTuple):
    """What some frames say about the i-vector: their part of A and b, without the prior's."""

    count_of_frames: float  # After scaling and weighting.
    quadratic: Array  # Packed.
    linear: Array

    def limited_to(self, count: float) -> "Evidence":
        """Return a copy that is scaled down to `count`, if it has more."""
        scale = count / self.count_of_frames if self.count_of_frames > count else 1.0
        return Evidence(scale * self.count_of_frames, scale * self.quadratic, scale * self.linear)


class Estimator:
    """Adds up the evidence of one utterance, on top of the speaker's `earlier` evidence.

    Beyond `max_count`, unless that is 0, the prior's weight grows with the evidence.
    """

    def __init__(
        self, subspace: Subspace, max_count: float = 0.0, earlier: Evidence | None = None
    ) -> None:
        self._subspace = subspace
        self._max_count = max_count
        self._prior_mean = subspace.prior_mean
        self._mean = subspace.prior_mean
        self._count = 0.0
        self._quadratic = np.zeros(subspace.quadratic_terms.shape[1])
        self._linear = np.zeros(subspace.ivector_dim)
        self._precision = np.zeros((subspace.ivector_dim, subspace.ivector_dim))
        if earlier:
            self._count += earlier.count_of_frames
            self._quadratic += earlier.quadratic
            self._linear += earlier.linear

    def evidence(self) -> Evidence:
        """Return a copy of the evidence so far."""
        return Evidence(self._count, self._quadratic.copy(), self._linear.copy())

    def add(self, frames: Array, posteriors: Posteriors) -> None:
        """Count frames, (frames, dim), in double precision. Negative counts take frames back."""
        self._count += _add_frames(
            np.ascontiguousarray(frames),
            posteriors.gaussians,
            posteriors.counts,
            self._subspace.quadratic_terms,
            self._subspace.linear_terms,
            self._quadratic,
            self._linear,
        )

    def ivector(self) -> Array:
        """Bring the estimate up to date, and return it, (i-vector dim,)."""
        if self._count <= 0:
            self._mean = self._prior_mean.copy()
            return np.zeros_like(self._mean)
        prior_weight = max(self._count / self._max_count, 1.0) if self._max_count else 1.0
        _fill_precision(self._precision, self._quadratic, prior_weight)
        target = self._linear + prior_weight * self._prior_mean
        if not _descend(self._precision, target, self._mean):
            self._mean = np.linalg.solve(self._precision, target)
        ivector: Array = self._mean - self._prior_mean
        return ivector


@compiled
def _add_frames(
    frames: Array,
    gaussians: Array,
    counts: Array,
    quadratic_terms: Array,
    linear_terms: Array,
    quadratic: Array,
    linear: Array,
) -> float:
    """Add the frames' part to `quadratic` and `linear`, and return their total count."""
    num_gaussians, dim, _ = linear_terms.shape
    # Frames are summed by Gaussian first, so that each Gaussian's large terms are read once.
    slots = np.full(num_gaussians, -1)
    totals = np.zeros(min(num_gaussians, counts.size))
    sums = np.zeros((len(totals), dim))
    owners = np.zeros(len(totals), np.int64)
    num_slots = 0
    for frame in range(len(frames)):
        for rank in range(counts.shape[1]):
            count = counts[frame, rank]
            if count == 0:
                continue
            gaussian = gaussians[frame, rank]
            if slots[gaussian] < 0:
                slots[gaussian] = num_slots
                owners[num_slots] = gaussian
                num_slots += 1
            totals[slots[gaussian]] += count
            _add_scaled(sums[slots[gaussian]], count, frames[frame])

    _add_rows(quadratic, totals, quadratic_terms, owners[:num_slots])
    every_row = np.arange(dim)
    for slot in range(num_slots):
        _add_rows(linear, sums[slot], linear_terms[owners[slot]], every_row)
    return float(totals.sum())


@compiled
def _fill_precision(precision: Array, quadratic: Array, prior_weight: float) -> None:
    """Set a square matrix to the packed `quadratic`, plus `prior_weight` times I."""
    place = 0
    for row in range(len(precision)):
        for column in range(row + 1):
            precision[row, column] = precision[column, row] = quadratic[place]
            place += 1
        precision[row, row] += prior_weight


@compiled
def _descend(matrix: Array, target: Array, solution: Array) -> bool:
    """Move `solution` towards that of matrix @ x = target, by conjugate gradients.

    Return whether the residual is no larger than it was. The matrix is symmetric.
    """
    every_row = np.arange(len(target))
    product = np.zeros(len(target))
    _add_rows(product, solution, matrix, every_row)
    residual = target.copy()
    _add_scaled(residual, -1.0, product)
    direction = residual.copy()
    error = first_error = _dot(residual, residual)
    for _ in range(_GRADIENT_STEPS):
        product.fill(0.0)
        _add_rows(product, direction, matrix, every_row)
        curvature = _dot(direction, product)
        if error < _NEGLIGIBLE or curvature < _NEGLIGIBLE:
            break
        _add_scaled(solution, error / curvature, direction)
        _add_scaled(residual, -error / curvature, product)
        previous_error = error
        error = _dot(residual, residual)
        for index in range(len(direction)):
            direction[index] = residual[index] + error / previous_error * direction[index]
    return error <= first_error


@compiled
def _add_rows(total: Array, scales: Array, matrix: Array, rows: Array) -> None:
    """Add scales @ matrix[rows] to `total`. Four rows at once save loading and storing it."""
    num_grouped = len(rows) - len(rows) % 4
    for index in range(0, num_grouped, 4):
        scale0, row0 = scales[index], matrix[rows[index]]
        scale1, row1 = scales[index + 1], matrix[rows[index + 1]]
        scale2, row2 = scales[index + 2], matrix[rows[index + 2]]
        scale3, row3 = scales[index + 3], matrix[rows[index + 3]]
        for column in range(len(total)):
            first_pair = scale0 * row0[column] + scale1 * row1[column]
            second_pair = scale2 * row2[column] + scale3 * row3[column]
            total[column] += first_pair + second_pair
    for index in range(num_grouped, len(rows)):
        _add_scaled(total, scales[index], matrix[rows[index]])


@compiled
def _add_scaled(total: Array, scale: float, values: Array) -> None:
    for index in range(len(total)):
        total[index] += scale * values[index]


@compiled
def _dot(left: Array, right: Array) -> float:
    total = 0.0
    for index in range(len(left)):
        total += left[index] * right[index]
    return total
