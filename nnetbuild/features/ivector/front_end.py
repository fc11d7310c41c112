"""From a network's features to the frames that an i-vector extractor works on.

    features -> online CMVN -> splicing -> LDA or PCA -> frames that choose the UBM's Gaussians
    features ---------------> splicing -> LDA or PCA -> frames that are added to the statistics

The second kind keeps the speaker's mean, so that the i-vector can tell it to the network.
"""

from dataclasses import dataclass

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.features.online_cmvn import OnlineCmvn, OnlineCmvnOptions
from nnetbuild.features.pieces import NOTHING, Piece, Series
from nnetbuild.features.splicing import Splice, SpliceOptions, Transform


@dataclass(frozen=True, kw_only=True, eq=False)
class FrontEnd:
    """All that is needed to make both kinds of frame."""

    cmvn: OnlineCmvnOptions
    global_statistics: Array  # (2, feature dim + 1)
    splice: SpliceOptions
    transform: Array  # (dim, spliced dim), perhaps with a further column of offsets.
    normalizes_both: bool = False  # Kaldi's online-cmvn-iextractor.
    num_skipped: int = 0  # The last columns of the features, which hold pitch.

    @property
    def feature_dim(self) -> int:
        """The dimension of the features that it takes."""
        return int(self.global_statistics.shape[1]) - 1 + self.num_skipped


class FramePairs(Piece):
    """Turns features into (frames, 2, dim): for the UBM, and then for the statistics.

    They are in double precision, so that rounding, which varies with the size of a block, cannot
    change which Gaussians are pruned. `speaker_statistics` are as in `OnlineCmvn`.
    """

    def __init__(self, front_end: FrontEnd, speaker_statistics: Array | None = None) -> None:
        self.cmvn = OnlineCmvn(front_end.cmvn, front_end.global_statistics, speaker_statistics)
        transform = Transform(front_end.transform.astype(np.float64))
        self._normalized = Series([self.cmvn, Splice(front_end.splice), transform])
        self._num_used = front_end.feature_dim - front_end.num_skipped
        self._plain = None
        if not front_end.normalizes_both:
            self._plain = Series([Splice(front_end.splice), transform])

    def accept(self, block: Array) -> Array:
        if len(block):
            block = block[:, : self._num_used]
        normalized = self._normalized.accept(block)
        return _paired(normalized, self._plain.accept(block) if self._plain else normalized)

    def finish(self) -> Array:
        normalized = self._normalized.finish()
        return _paired(normalized, self._plain.finish() if self._plain else normalized)


def _paired(for_ubm: Array, for_statistics: Array) -> Array:
    return np.stack([for_ubm, for_statistics], axis=1) if len(for_ubm) else NOTHING
