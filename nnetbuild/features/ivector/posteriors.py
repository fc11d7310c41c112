"""How frames are shared among the Gaussians of a universal background model (UBM)."""

from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.features.ivector.options import OnlineIvectorOptions
from nnetbuild.hmm.gmm import Mixture, with_moments

_HIGHEST_THRESHOLD = 0.99  # In effect, only the best Gaussian passes it.
_LEAST_WEIGHT = 1e-30


class Posteriors(NamedTuple):
    """The few Gaussians that each frame counts for. Both arrays are (frames, num-gselect)."""

    gaussians: Array
    counts: Array  # 0 for a Gaussian that was pruned.

    def of_frames(self, start: int, end: int) -> "Posteriors":
        """Return those of the frames from `start` up to `end`."""
        return Posteriors(self.gaussians[start:end], self.counts[start:end])


def pruned_posteriors(
    ubm: Mixture, frames: Array, options: OnlineIvectorOptions, weights: Array | None = None
) -> Posteriors:
    """Return the posteriors of frames, (frames, dim), in the frames' precision.

    A frame's counts add up to `posterior_scale` times its weight. `weights`, (frames,), are 1 if
    not given, and a negative one takes back what the same positive one gave.
    """
    if weights is None:
        weights = np.ones(len(frames), frames.dtype)
    return posteriors_among(*best_gaussians(ubm, frames, options), options, weights)


def best_gaussians(
    ubm: Mixture, frames: Array, options: OnlineIvectorOptions
) -> tuple[Array, Array]:
    """Return each frame's likeliest Gaussians and their scores, both (frames, num-gselect)."""
    scores = with_moments(frames) @ ubm.coefficients.T
    return _take_best(scores, min(options.num_gselect, len(ubm.weights)))


def posteriors_among(
    gaussians: Array, best_scores: Array, options: OnlineIvectorOptions, weights: Array
) -> Posteriors:
    """Return what `pruned_posteriors` does, from what `best_gaussians` found."""
    weights = weights[:, None]
    # min-post bounds the weighted posterior, so a light frame goes to fewer Gaussians.
    thresholds = options.min_post / np.maximum(np.abs(weights), _LEAST_WEIGHT)
    thresholds = np.minimum(thresholds, _HIGHEST_THRESHOLD)

    # A Gaussian is held first against the best one, and then against the sum of those left.
    shares = np.exp(best_scores - best_scores[:, :1])
    runners_up = shares[:, 1:]
    runners_up[runners_up <= thresholds] = 0
    runners_up[runners_up < thresholds * shares.sum(1, keepdims=True)] = 0
    shares *= options.posterior_scale * weights / shares.sum(1, keepdims=True)
    return Posteriors(gaussians, shares)


def _take_best(scores: Array, count: int) -> tuple[Array, Array]:
    """Return the columns and values of each row's highest scores, best first, and erase them.

    For a few of hundreds, this is several times faster than partitioning.
    """
    rows = np.arange(len(scores))
    columns = np.empty((len(scores), count), np.int32)
    values = np.empty((len(scores), count), scores.dtype)
    for rank in range(count):
        best = scores.argmax(1)
        columns[:, rank] = best
        values[:, rank] = scores[rows, best]
        scores[rows, best] = -np.inf
    return columns, values
