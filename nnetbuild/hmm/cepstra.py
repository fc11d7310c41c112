"""The GMM's view of the features: 13 cepstra with their deltas."""

import numpy as np

from nnetbuild.arrays import Array

_NUM_CEPSTRA = 13
_DELTA = np.arange(-2, 3) / 10  # The slope of a line fitted to five frames.
_DOUBLE_DELTA = np.convolve(_DELTA, _DELTA)
_FILTERBANK_CORRELATION = 0.6
_DEVIATION_FLOOR = 1e-6


def cepstral_transform(features: Array) -> Array:
    """Return the matrix, (cepstra, dim), that makes cepstra of features like these, (frames, dim).

    It is a DCT for filterbanks, and takes the first dimensions of MFCCs.
    """
    dim = features.shape[1]
    if not _are_filterbanks(features):
        return np.eye(dim, dtype=np.float32)[:_NUM_CEPSTRA]
    angles = np.outer(np.arange(min(dim, _NUM_CEPSTRA)), np.arange(dim) + 0.5) * np.pi / dim
    return np.array(np.cos(angles) * np.sqrt(2 / dim), np.float32)


def _are_filterbanks(features: Array) -> bool:
    """Guess what a feats.scp does not say. Neighbouring filters correlate, and cepstra do not."""
    if features.shape[1] < 2:
        return False
    standardized = (features - features.mean(0)) / np.maximum(features.std(0), _DEVIATION_FLOOR)
    correlation = (standardized[:, 1:] * standardized[:, :-1]).mean()
    return not correlation < _FILTERBANK_CORRELATION


def with_deltas(cepstra: Array) -> Array:
    """Return cepstra with two orders of deltas, (frames, 3 * dim), as Kaldi's `add-deltas` does."""
    return np.hstack([_filtered(cepstra, taps) for taps in (np.ones(1), _DELTA, _DOUBLE_DELTA)])


def _filtered(cepstra: Array, taps: Array) -> Array:
    """Apply a centred filter along time. The first and last frames repeat beyond the ends."""
    frames = np.arange(len(cepstra))
    first_offset = -(len(taps) // 2)
    filtered = np.zeros((), cepstra.dtype)
    for offset, weight in enumerate(taps.tolist(), first_offset):
        filtered = filtered + weight * cepstra.take(frames + offset, axis=0, mode="clip")
    return filtered
