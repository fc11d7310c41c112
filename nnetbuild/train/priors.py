"""The pdf priors that decoding divides the network's posteriors by."""

import numpy as np

from nnetbuild.arrays import Array

_FLOOR = 5e-6
_FEWEST_FRAMES = 100
_SCALE_POWER = -0.25
_SCALE_SMOOTHING = 0.01


def estimate_priors(counts: Array, mean_posteriors: Array | None = None) -> Array:
    """Return each pdf's share of the aligned frames, (pdfs,), from their counts.

    A network overrates a pdf that it has hardly seen. Divided by a tiny prior, such a pdf would
    fit every frame, and an unused state of silence would swallow whole sentences. So a rare pdf's
    prior is at least its mean posterior.
    """
    priors = np.maximum(counts / counts.sum(), _FLOOR)
    if mean_posteriors is not None:
        priors = np.where(counts < _FEWEST_FRAMES, np.fmax(priors, mean_posteriors), priors)
    normalized: Array = (priors / priors.sum()).astype(np.float32)
    return normalized


def presoftmax_scale(counts: Array) -> Array:
    """Return factors, (pdfs,), with mean 1, that make the pdfs with low counts learn faster."""
    factors = (counts + _SCALE_SMOOTHING * counts.mean()) ** _SCALE_POWER
    normalized: Array = (factors / factors.mean()).astype(np.float32)
    return normalized
