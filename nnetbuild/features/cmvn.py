"""The pieces that normalize the mean and variance of frames, which Kaldi calls CMVN."""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.stored_features import cmvn_statistics
from nnetbuild.features.options import CmvnOptions
from nnetbuild.features.pieces import NOTHING, Piece, joined

_SMALLEST_VARIANCE = 1e-10


class SpeakerCmvn(Piece):
    """Normalizes by statistics that are known beforehand, (2, dim + 1) as in cmvn.scp."""

    def __init__(self, options: CmvnOptions, statistics: Array) -> None:
        moments = statistics[:, :-1] / statistics[0, -1]
        skipped = options.skipped(moments.shape[1])
        self._mean = moments[0].astype(np.float32)
        self._mean[skipped] = 0
        self._deviation = None
        if options.norm_vars:
            variance = np.maximum(moments[1] - moments[0] ** 2, _SMALLEST_VARIANCE)
            self._deviation = np.sqrt(variance).astype(np.float32)
            self._deviation[skipped] = 1

    def accept(self, block: Array) -> Array:
        normalized: Array = block - self._mean
        if self._deviation is not None:
            normalized /= self._deviation
        return normalized


class UtteranceCmvn(Piece):
    """Normalizes by the utterance's own statistics, and so gives no frame before its end."""

    def __init__(self, options: CmvnOptions) -> None:
        self._options = options
        self._blocks: list[Array] = []

    def accept(self, block: Array) -> Array:
        self._blocks.append(block.copy())  # The caller may fill its buffer again.
        return NOTHING

    def finish(self) -> Array:
        frames = joined(self._blocks)
        self._blocks.clear()
        if not len(frames):
            return NOTHING
        return SpeakerCmvn(self._options, cmvn_statistics(frames)).run(frames)
