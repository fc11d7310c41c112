"""CMVN that needs no later frame, as in Kaldi's apply-cmvn-online."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.stored_features import cmvn_statistics
from nnetbuild.errors import located
from nnetbuild.features.options import CmvnOptions
from nnetbuild.features.pieces import NOTHING, Piece
from nnetbuild.io.flags import read_flags
from nnetbuild.settings import setting

_SMALLEST_VARIANCE = 1e-20
_MOST_FRAMES = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class OnlineCmvnOptions(CmvnOptions):
    """The options of online_cmvn.conf."""

    cmn_window: int = setting(
        600, "Frames that the statistics cover", at_least=1, at_most=_MOST_FRAMES
    )
    speaker_frames: int = setting(
        600, "How many may stand for the speaker's past", at_least=0, at_most=_MOST_FRAMES
    )
    global_frames: int = setting(
        200, "How many may stand for all speakers", at_least=0, at_most=_MOST_FRAMES
    )

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return the options in one of Kaldi's files, which often has only a comment."""
        values = read_flags(path, cls)
        with located(path):
            return cls(**values)


@dataclass(frozen=True, eq=False)
class OnlineNormalization:
    """A network's own online CMVN: its options, and global statistics of shape (2, dim + 1).

    With `remembers_speakers`, an utterance of a corpus starts from its speaker's earlier ones.
    """

    options: OnlineCmvnOptions
    global_statistics: Array
    remembers_speakers: bool = True

    @property
    def norm_means(self) -> bool:
        """Whether the mean is subtracted."""
        return self.options.norm_means

    @property
    def norm_vars(self) -> bool:
        """Whether frames are divided by the standard deviation."""
        return self.options.norm_vars


class OnlineCmvn(Piece):
    """Normalizes each frame by the statistics of a window that ends with it.

    Until the window is full, it is padded with the statistics of the speaker's earlier utterances,
    and then with the global ones. Statistics are (2, dim + 1), as in cmvn.scp. Once the utterance
    has ended, `speaker_statistics` is what the speaker's next one starts with.
    """

    def __init__(
        self,
        options: OnlineCmvnOptions,
        global_statistics: Array,
        speaker_statistics: Array | None = None,
    ) -> None:
        if speaker_statistics is None:
            speaker_statistics = np.zeros(global_statistics.shape)
        self.speaker_statistics = speaker_statistics
        dim = global_statistics.shape[1] - 1
        self._options = options
        self._skipped = options.skipped(dim)
        self._num_moments = 2 if options.norm_vars else 1
        self._paddings = [
            self._padding(
                speaker_statistics, min(options.speaker_frames, speaker_statistics[0, -1])
            ),
            self._padding(global_statistics, options.global_frames),
        ]
        self._window = np.zeros((0, dim), np.float32)  # The latest frames.
        self._window_sums = np.zeros((self._num_moments, dim))

    def accept(self, block: Array) -> Array:
        if not len(block):
            return NOTHING
        self.speaker_statistics = self.speaker_statistics + cmvn_statistics(block)
        if not self._options.norm_means:
            return block
        moments = self._padded_averages(*self._slide_window(block))
        normalized = block - moments[:, 0]
        if self._options.norm_vars:
            variance = moments[:, 1] - np.square(moments[:, 0])
            normalized /= np.sqrt(np.maximum(variance, _SMALLEST_VARIANCE))
        normalized[:, self._skipped] = block[:, self._skipped]
        result: Array = normalized.astype(np.float32)
        return result

    def _padding(self, statistics: Array, most_frames: float) -> tuple[Array, float]:
        """Return the average moments of some statistics, and how many frames they may fill."""
        count = float(statistics[0, -1]) or 1.0
        return statistics[: self._num_moments, :-1].astype(np.float64) / count, most_frames

    def _moments_of(self, frames: Array) -> Array:
        """Return x, and x^2 if it is needed, as (frames, moments, dim)."""
        values = frames.astype(np.float64)[:, None]
        return np.hstack([values, np.square(values)]) if self._options.norm_vars else values

    def _slide_window(self, block: Array) -> tuple[Array, Array]:
        """Return the sums, (frames, moments, dim), and the size of the window at each frame."""
        width = self._options.cmn_window
        sizes = np.minimum(len(self._window) + np.arange(1.0, len(block) + 1), width)
        frames = np.concatenate([self._window, block])
        leaving = frames[:-width]
        self._window = frames[-width:].copy()

        changes = self._moments_of(block)
        changes[len(block) - len(leaving) :] -= self._moments_of(leaving)
        changes[0] += self._window_sums  # One running sum, which rounds alike for any cutting.
        sums = np.cumsum(changes, axis=0)
        self._window_sums = sums[-1].copy()
        return sums, sizes

    def _padded_averages(self, sums: Array, sizes: Array) -> Array:
        width = self._options.cmn_window
        num_short = np.count_nonzero(sizes < width)
        for averages, most_frames in self._paddings:
            added = np.minimum(width - sizes[:num_short], most_frames)
            sums[:num_short] += added[:, None, None] * averages
            sizes[:num_short] += added
        sums /= sizes[:, None, None]
        return sums
