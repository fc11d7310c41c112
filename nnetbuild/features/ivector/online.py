"""The piece that follows a speaker through an utterance, as Kaldi's ivector-extract-online2."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.features.ivector.estimation import Estimator, Evidence
from nnetbuild.features.ivector.extractor import Extractor
from nnetbuild.features.ivector.front_end import FramePairs
from nnetbuild.features.ivector.options import OnlineIvectorOptions
from nnetbuild.features.ivector.posteriors import pruned_posteriors
from nnetbuild.features.pieces import NOTHING, Piece, joined

_FRAMES_AT_ONCE = 500


class SpeakerState(NamedTuple):
    """What one utterance passes on to the speaker's next. The default is a new speaker."""

    cmvn_statistics: Array | None = None
    evidence: Evidence | None = None


NEW_SPEAKER = SpeakerState()


class OnlineIvectors(Piece):
    """Turns features without CMVN, (frames, feature dim), into (rows, i-vector dim).

    Row i rests on the frames up to i * ivector_period, and on the speaker's state. It is given as
    soon as the splicing's right context has come too. The state that is passed in is not changed.
    """

    def __init__(
        self,
        extractor: Extractor,
        options: OnlineIvectorOptions,
        speaker: SpeakerState = NEW_SPEAKER,
    ) -> None:
        self._ubm = extractor.ubm
        self._options = options
        self._pairs = FramePairs(extractor.front_end, speaker.cmvn_statistics)
        self._estimator = Estimator(extractor.subspace, options.max_count, speaker.evidence)
        self._waiting_pairs = NOTHING  # Those since the last row.
        self._waiting_weights = NOTHING  # Of those, and of the frames that await their context.
        self._frames_for_next_row = 1

    def accept(self, block: Array, weights: Array | None = None) -> Array:
        """Take frames, each with a weight that is 1 unless given, and return the new rows."""
        if weights is None:
            weights = np.ones(len(block))
        if len(weights) != len(block):
            raise ValueError(f"there are {len(weights)} weights for {len(block)} frames")
        rows = []
        for start in range(0, len(block), _FRAMES_AT_ONCE):
            some = slice(start, start + _FRAMES_AT_ONCE)
            self._waiting_weights = np.append(self._waiting_weights, weights[some].astype(float))
            rows.append(self._rows_after(self._pairs.accept(block[some])))
        return joined(rows)

    def finish(self) -> Array:
        return self._rows_after(self._pairs.finish())

    def speaker_state(self) -> SpeakerState:
        """Return what the speaker's next utterance starts from.

        As in Kaldi, frames after the last row count for CMVN only.
        """
        most_frames = self._options.max_remembered_frames
        statistics = self._pairs.cmvn.speaker_statistics
        if statistics[0, -1] > most_frames:
            statistics = statistics * (most_frames / statistics[0, -1])
        most_evidence = most_frames * self._options.posterior_scale
        return SpeakerState(statistics, self._estimator.evidence().limited_to(most_evidence))

    def _rows_after(self, new_pairs: Array) -> Array:
        """Return the rows that these frames complete, and keep the frames that are left over."""
        pairs = joined([self._waiting_pairs, new_pairs])
        ends = range(self._frames_for_next_row, len(pairs) + 1, self._options.ivector_period)
        if not ends:
            self._waiting_pairs = pairs
            return NOTHING
        num_used = ends[-1]
        weights = self._waiting_weights[:num_used]
        posteriors = pruned_posteriors(self._ubm, pairs[:num_used, 0], self._options, weights)
        rows = []
        for start, end in zip([0, *ends], ends, strict=False):
            self._estimator.add(pairs[start:end, 1], posteriors.of_frames(start, end))
            rows.append(self._estimator.ivector())
        self._waiting_pairs = pairs[num_used:]
        self._waiting_weights = self._waiting_weights[num_used:]
        self._frames_for_next_row = self._options.ivector_period
        return np.array(rows, np.float32)


@dataclass(frozen=True)
class OnlineExtractor:
    """An extractor with the options that it is applied with. It holds no state."""

    extractor: Extractor
    options: OnlineIvectorOptions = field(default_factory=OnlineIvectorOptions)

    def start(self, speaker: SpeakerState = NEW_SPEAKER) -> OnlineIvectors:
        """Start an utterance of this speaker, and return its piece."""
        return OnlineIvectors(self.extractor, self.options, speaker)
