"""Old alignments in a new tree's topology and at its frame rate, an utterance at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.errors import InputError
from nnetbuild.features.options import CmvnOptions
from nnetbuild.features.pipeline import FeaturePipeline
from nnetbuild.features.sources import CorpusFeatures
from nnetbuild.hmm.cepstra import cepstral_transform, with_deltas
from nnetbuild.hmm.clustering import TreeStatistics
from nnetbuild.hmm.context import Hmms
from nnetbuild.hmm.state_paths import CONTEXTS, StatePath
from nnetbuild.hmm.topology import Topology
from nnetbuild.train.alignments import Alignments
from nnetbuild.train.settings import CHAIN_SUBSAMPLING, TreeSettings

_SAMPLED_UTTERANCES = 100  # For the cepstral transform.


class GroupSums(NamedTuple):
    """The tree statistics of some utterances, and the input frames of those that are in them."""

    events: Array
    sums: Array
    frames: int
    original_frames: int  # Without perturbed copies.


class Conversion:
    """Gives the statistics to grow a tree from, and then the alignments for that tree."""

    def __init__(self, corpus: Corpus, old: Alignments, settings: TreeSettings) -> None:
        self.old = old
        self.is_chain = settings.topology == "chain"
        self.context = settings.context or ("biphone" if self.is_chain else "triphone")
        self.window = CONTEXTS[self.context]
        self.topology = old.transitions.topology
        self.subsampling = old.subsampling
        if self.is_chain:
            self.topology = Topology.chain(self.topology.phones)
            self.subsampling = settings.frame_subsampling_factor or CHAIN_SUBSAMPLING
        # Otherwise the old alignment's length is enough to give the new one's.
        self.needs_lengths = self.subsampling % old.subsampling != 0
        self._features = CorpusFeatures(corpus, FeaturePipeline(cmvn=CmvnOptions()))
        self.transform = self._estimate_transform()

    def _estimate_transform(self) -> Array:
        utterances = self.old.utterances
        sample = utterances[:: 1 + len(utterances) // _SAMPLED_UTTERANCES]
        matrices = [matrix for matrix in map(self._features.frames, sample) if len(matrix)]
        return cepstral_transform(np.concatenate(matrices))

    def sums_of(self, utterances: Sequence[Utterance]) -> GroupSums:
        """Return the statistics of the cepstra, by window of phones and pdf class."""
        statistics = TreeStatistics()
        frames = original_frames = 0
        for utterance in utterances:
            features = self._features.frames(utterance)
            if path := self._path(utterance, len(features)):
                cepstra = with_deltas(features @ self.transform.T)[:: self.subsampling]
                statistics.add(path.events(self.topology, self.window), cepstra)
                frames += len(features)
                original_frames += 0 if utterance.copy_of else len(features)
        events, sums = statistics.arrays() if frames else (np.zeros(0), np.zeros(0))
        return GroupSums(events, sums, frames, original_frames)

    def alignment_of(self, hmms: Hmms, utterance: Utterance) -> Array:
        """Return the transition-ids in the new model, or none if the utterance is too short."""
        if self.needs_lengths:
            frames = len(self._features.frames(utterance))
        else:
            frames = len(self.old.stored(utterance)) * self.old.subsampling
        path = self._path(utterance, frames)
        return path.alignment(hmms) if path else np.zeros(0, np.int32)

    def _path(self, utterance: Utterance, frames: int) -> StatePath | None:
        """Return an utterance's path, unless it has more phones than output frames."""
        alignment = self.old.of(utterance, frames)  # A length that does not fit is an error.
        try:
            if self.is_chain:
                segments = self.old.segments(utterance, frames).subsampled(self.subsampling)
                return StatePath.of_chain(segments, self.topology)
            return StatePath.of(alignment, self.old.transitions)
        except InputError:
            return None
