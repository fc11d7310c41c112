"""The LDA-like transform that Kaldi puts before a network's first layer.

It is described in Povey, Zhang and Khudanpur, 2015, appendix C.6.
"""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError

_WITHIN_CLASS_FACTOR = 0.001
_LARGEST_GAIN = 5.0
_SMOOTHING = 0.001
_CONSTANT_INPUT = "its input does not vary, so there is no LDA matrix to estimate"


class LdaStatistics:
    """The count and the sum of the vectors of each class, and the scatter of them all."""

    def __init__(self, classes: int, dim: int) -> None:
        self.counts = np.zeros(classes)
        self._sums = np.zeros((classes, dim))
        self._products = np.zeros((dim, dim))

    def add(self, rows: Array, labels: Array) -> None:
        """Add vectors, (frames, dim), with their classes, (frames,)."""
        rows = rows.astype(np.float64)
        np.add.at(self.counts, labels, 1)
        np.add.at(self._sums, labels, rows)
        self._products += rows.T @ rows

    def transform(self, output_dim: int) -> Array:
        """Return the transform, (output_dim, dim + 1), whose last column is the bias.

        Its first row is the direction that tells the classes apart best.
        """
        total = self.counts.sum()
        seen = self.counts > 0
        mean = self._sums.sum(0) / total
        second_moment = self._products / total
        if seen.sum() == 1:
            weight = _standardizing(second_moment - np.outer(mean, mean), output_dim)
            return _with_bias(weight, mean)

        # Whiten the covariance within classes, and then diagonalize that between them.
        moment_of_means = (self._sums[seen].T / self.counts[seen]) @ self._sums[seen] / total
        whiten = _whitening(second_moment - moment_of_means)
        between = whiten @ (moment_of_means - np.outer(mean, mean)) @ whiten.T
        directions, spreads, _ = np.linalg.svd(between)
        # A direction that tells no classes apart is kept, but made small.
        gains = np.sqrt((spreads + _WITHIN_CLASS_FACTOR) / (spreads + 1))
        weight = ((directions * gains).T @ whiten)[:output_dim]
        return _with_bias(_with_limited_gain(weight), mean)


def _with_limited_gain(weight: Array) -> Array:
    left, singular_values, right = np.linalg.svd(weight, full_matrices=False)
    limited: Array = (left * np.minimum(singular_values, _LARGEST_GAIN)) @ right
    return limited


def _with_bias(weight: Array, mean: Array) -> Array:
    """Append the column that takes `mean` to zero."""
    return np.column_stack([weight, -weight @ mean]).astype(np.float32)


def _standardizing(covariance: Array, output_dim: int) -> Array:
    """Return the principal directions, none of them much amplified, for data of one class."""
    if not covariance.diagonal().max() > 0:
        raise InputError(_CONSTANT_INPUT)
    directions, spreads, _ = np.linalg.svd(covariance)
    weight: Array = (directions / np.sqrt(spreads + spreads.mean())).T[:output_dim]
    return weight


def _whitening(covariance: Array) -> Array:
    """Return W such that W C W^T = I. A singular covariance C is smoothed first."""
    for smoothing in (0, _SMOOTHING * covariance.diagonal().mean()):
        try:
            root = np.linalg.cholesky(covariance + smoothing * np.eye(len(covariance)))
        except np.linalg.LinAlgError:
            continue
        return np.linalg.inv(root)
    raise InputError(_CONSTANT_INPUT)
