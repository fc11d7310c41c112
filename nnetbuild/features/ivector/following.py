"""Following a stream's speaker with frames whose weights change as the search learns more."""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.features.ivector.estimation import Estimator
from nnetbuild.features.ivector.front_end import FramePairs
from nnetbuild.features.ivector.online import OnlineExtractor
from nnetbuild.features.ivector.posteriors import best_gaussians, posteriors_among
from nnetbuild.features.pieces import NOTHING, joined


class FollowedSpeaker:
    """One stream's i-vector. A frame is counted with a weight, which can be revised for a while.

    Frames are numbered from the last restart. Features may be given long before they count.
    """

    def __init__(self, online: OnlineExtractor) -> None:
        self._extractor = extractor = online.extractor
        self._options = online.options
        self._pairs: FramePairs = FramePairs(extractor.front_end)
        self._estimator = Estimator(extractor.subspace, self._options.max_count)
        self.restart()

    def restart(self) -> None:
        """Number the frames afresh, for audio that does not follow on from the last."""
        front_end = self._extractor.front_end
        self._pairs = FramePairs(front_end, self._pairs.cmvn.speaker_statistics)
        self.delay = front_end.splice.right_context  # Frames, before one can be counted.
        self._features: list[Array] = []  # Those that have not been through the front end.
        self._first_held = 0
        self._frames = self._gaussians = self._scores = NOTHING
        self._weights = NOTHING  # What each frame counts for at present.

    def accept(self, features: Array) -> None:
        """Take the next features without CMVN, (frames, dim). Further columns are left out."""
        self._features.append(features[:, : self._extractor.front_end.feature_dim])

    def finish(self) -> None:
        """Make the last frames ready to be counted, as no more will come."""
        self._catch_up()
        self._hold(self._pairs.finish())
        self.delay = 0

    def ivector(self, first: int, weights: Array) -> Array:
        """Give the frames from `first` on these weights, and return the estimate, (dim,).

        The frames before `first` keep their weights for good.
        """
        self._catch_up()
        settled = first - self._first_held
        self._first_held = first
        self._frames, self._gaussians, self._scores, self._weights = (
            held[settled:] for held in (self._frames, self._gaussians, self._scores, self._weights)
        )
        changes = weights - self._weights[: len(weights)]
        self._weights[: len(weights)] = weights
        changed = np.flatnonzero(changes)
        if len(changed):
            posteriors = posteriors_among(
                self._gaussians[changed], self._scores[changed], self._options, changes[changed]
            )
            self._estimator.add(self._frames[changed], posteriors)
        return self._estimator.ivector()

    def fade(self) -> None:
        """Let all so far count for no more than a speaker's earlier utterances do in Kaldi."""
        options = self._options
        most_evidence = options.max_remembered_frames * options.posterior_scale
        evidence = self._estimator.evidence().limited_to(most_evidence)
        self._estimator = Estimator(self._extractor.subspace, options.max_count, evidence)

    def _catch_up(self) -> None:
        if self._features:
            self._hold(self._pairs.accept(joined(self._features)))
            self._features.clear()

    def _hold(self, pairs: Array) -> None:
        if not len(pairs):
            return
        gaussians, scores = best_gaussians(self._extractor.ubm, pairs[:, 0], self._options)
        self._frames = joined([self._frames, pairs[:, 1]])
        self._gaussians = joined([self._gaussians, gaussians])
        self._scores = joined([self._scores, scores])
        self._weights = joined([self._weights, np.zeros(len(pairs))])
