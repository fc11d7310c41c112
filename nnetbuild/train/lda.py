"""The LDA-like transform that Kaldi puts before a network's first layer.

It is described in Povey, Zhang and Khudanpur, 2015, appendix C.6.
"""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError

_WITHIN_CLASS_FACTOR = 0.001
_LARGEST_GAIN = 5.0
_SMOOTHING = 0.001


class LdaStatistics:
    def __init__(self, classes: int, dim: int) -> None:
        self.counts = np.zeros(classes)
        self._sums = np.zeros((classes, dim))
        self._products = np.zeros((dim, dim))

    def add(self, rows: Array, labels: Array) -> None:
        rows = rows.astype(np.float64)
        np.add.at(self.counts, labels, 1)
        np.add.at(self._sums, labels, rows)
        self._products += rows.T @ rows

    def transform(self, output_dim: int) -> Array:
        """The most discriminative direction first, and the bias as the last column."""
        total, seen = self.counts.sum(), self.counts > 0
        mean = self._sums.sum(0) / total
        if seen.sum() == 1:
            weight = _standardizing(self._products / total - np.outer(mean, mean), output_dim)
            return _with_bias(weight, mean)
        of_class_means = (self._sums[seen].T / self.counts[seen]) @ self._sums[seen] / total
        whiten = _whitening(self._products / total - of_class_means)
        between = whiten @ (of_class_means - np.outer(mean, mean)) @ whiten.T
        directions, spreads, _ = np.linalg.svd(between)
        # A direction that tells no classes apart is kept, but made small.
        gains = np.sqrt((spreads + _WITHIN_CLASS_FACTOR) / (spreads + 1))
        weight = ((directions * gains).T @ whiten)[:output_dim]
        left, singular, right = np.linalg.svd(weight, full_matrices=False)
        weight = (left * np.minimum(singular, _LARGEST_GAIN)) @ right
        return _with_bias(weight, mean)


def _with_bias(weight: Array, mean: Array) -> Array:
    return np.column_stack([weight, -weight @ mean]).astype(np.float32)


def _standardizing(covariance: Array, output_dim: int) -> Array:
    """With no classes to tell apart: the principal directions, none of them much amplified."""
    if not covariance.diagonal().max() > 0:
        raise InputError("its input does not vary, so there is no LDA matrix to estimate")
    directions, spreads, _ = np.linalg.svd(covariance)
    weight: Array = (directions / np.sqrt(spreads + spreads.mean())).T[:output_dim]
    return weight


def _whitening(covariance: Array) -> Array:
    for smoothing in (0, _SMOOTHING * covariance.diagonal().mean()):
        try:
            root = np.linalg.cholesky(covariance + smoothing * np.eye(len(covariance)))
        except np.linalg.LinAlgError:
            continue
        return np.linalg.inv(root)
    raise InputError("its input does not vary, so there is no LDA matrix to estimate")
