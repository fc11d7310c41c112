"""Training the universal background model (UBM): one mixture of diagonal Gaussians."""

import logging

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.hmm.gmm import Mixture, with_moments
from nnetbuild.progress import tracked

log = logging.getLogger(__name__)

# The frames for each Gaussian in each round of EM. Early rounds only move the Gaussians roughly.
_SCHEDULE = (200,) * 12 + (500,) * 4 + (1000,) * 3
_FRAMES_AT_ONCE = 512
_SMALLEST_COUNT = 10
_SMALLEST_VARIANCE = 1e-3  # The frames have been whitened.
_LOWEST_SCORE = (
    -30
)  # Relative to the best. It keeps exp away from denormal numbers, which are slow.


def train_ubm(frames: Array, num_gaussians: int, random: np.random.Generator) -> Mixture:
    """Return a mixture for whitened frames, (frames, dim), which starts from random ones."""
    means = random.choice(frames, num_gaussians, replace=False).astype(np.float64)
    ubm = Mixture(np.full(num_gaussians, 1 / num_gaussians), means, np.ones_like(means))
    for frames_for_each in tracked(_SCHEDULE, "UBM", len(_SCHEDULE)):
        while (grown := ubm.grown(num_gaussians, len(frames), random)) is not ubm:
            ubm = grown  # Halves of the heaviest take the place of those that starved.
        size = min(frames_for_each * num_gaussians, len(frames))
        ubm, log_likelihood = _reestimated(ubm, random.choice(frames, size, replace=False))
    log.info("UBM: %d Gaussians, log likelihood %.3f a frame", len(ubm.weights), log_likelihood)
    return ubm


def _reestimated(ubm: Mixture, frames: Array) -> tuple[Mixture, float]:
    """Return the mixture after a round of EM, and the average log likelihood before it."""
    sums = np.zeros(ubm.coefficients.shape)
    log_likelihood = 0.0
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        moments = with_moments(frames[start : start + _FRAMES_AT_ONCE])
        scores = moments @ ubm.coefficients.T
        best = scores.max(1, keepdims=True)
        scores -= best
        likelihoods = np.exp(np.maximum(scores, _LOWEST_SCORE, out=scores), out=scores)
        totals = likelihoods.sum(1, keepdims=True)
        sums += likelihoods.T @ (moments / totals)
        log_likelihood += float((best + np.log(totals)).sum())

    sums = sums[sums[:, -1] >= _SMALLEST_COUNT]
    counts = sums[:, -1]
    means, squares = np.split(sums[:, :-1] / counts[:, None], 2, axis=1)
    variances = np.maximum(squares - np.square(means), _SMALLEST_VARIANCE)
    return Mixture(counts / counts.sum(), means, variances), log_likelihood / len(frames)
