"""The GMM's view of the features: 13 cepstra with their deltas."""

import numpy as np

from nnetbuild.arrays import Array

_NUM_CEPSTRA = 13
_DELTA = np.arange(-2, 3) / 10
_DELTA_FILTERS = (np.ones(1), _DELTA, np.convolve(_DELTA, _DELTA))


def cepstral_transform(features: Array) -> Array:
    """The matrix that makes cepstra: a DCT for filterbanks, and a cut for MFCCs.

    A feats.scp does not say which it holds, but neighbouring filters are strongly correlated and
    neighbouring cepstra are not.
    """
    dim = features.shape[1]
    standard = (features - features.mean(0)) / np.maximum(features.std(0), 1e-6)
    if dim < 2 or (standard[:, 1:] * standard[:, :-1]).mean() < 0.6:
        return np.eye(dim, dtype=np.float32)[:_NUM_CEPSTRA]
    angles = np.outer(np.arange(min(dim, _NUM_CEPSTRA)), np.arange(dim) + 0.5) * np.pi / dim
    return np.array(np.cos(angles) * np.sqrt(2 / dim), np.float32)


def with_deltas(cepstra: Array) -> Array:
    """What Kaldi's `add-deltas` gives by default."""
    frames = np.arange(len(cepstra))
    orders = [
        sum(
            weight * cepstra.take(frames + tap - len(weights) // 2, axis=0, mode="clip")
            for tap, weight in enumerate(weights.tolist())
        )
        for weights in _DELTA_FILTERS
    ]
    return np.hstack(orders)
