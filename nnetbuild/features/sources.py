"""Features from a corpus or from a table, taken through the pipeline."""

import logging
from collections.abc import Iterator

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.data.stored_features import StoredFeatures, cmvn_statistics, stored_statistics
from nnetbuild.errors import InputError, located, quoted
from nnetbuild.features.online_cmvn import OnlineNormalization
from nnetbuild.features.options import FeatureOptions
from nnetbuild.features.pipeline import FeaturePipeline, NetworkInputs
from nnetbuild.io.tables import read_table

log = logging.getLogger(__name__)


class PlainFeatures:
    """Gives features without CMVN: from audio if there are `options`, and otherwise as stored."""

    def __init__(self, options: FeatureOptions | None) -> None:
        self._pipeline = FeaturePipeline(options=options)
        self._stored = StoredFeatures()
        self._audio = AudioReader()

    def read(self, utterance: Utterance) -> Array:
        """Return the utterance's features, (frames, dim). There may be no frames."""
        if self._pipeline.options is None:
            return self._stored.read(utterance)
        with located(utterance.place, utterance.subject):
            if utterance.audio is None:
                raise InputError("there is no audio to compute features from; add wav.scp")
            samples, rate = self._audio.read(utterance.audio, self._pipeline.options.channel)
            return self._pipeline.for_samples(rate, utterance_id=utterance.id).run(samples)


class CorpusFeatures:
    """What a pipeline makes of a corpus that has features.

    The speakers' statistics come from the corpus, or else from one pass over its features.
    Online CMVN takes those of the speaker's earlier utterances, in the corpus's order.
    """

    def __init__(self, corpus: Corpus, pipeline: FeaturePipeline) -> None:
        self.pipeline = pipeline
        self._stored = StoredFeatures(pipeline.dim)
        self._statistics = {} if pipeline.can_stream else self._find_statistics(corpus)
        cmvn = pipeline.cmvn
        remembers = isinstance(cmvn, OnlineNormalization) and cmvn.remembers_speakers
        self._pasts = self._find_pasts(corpus) if remembers else {}

    def frames(self, utterance: Utterance) -> Array:
        """Return the utterance's finished frames, (frames, dim). There may be none."""
        features = self._stored.read(utterance)
        if not len(features):
            return features
        statistics = self._statistics_of(utterance, features.shape[1])
        return self.pipeline.for_features(statistics).run(features)

    def inputs(self, utterance: Utterance) -> NetworkInputs:
        """Return all that a network is given for the whole utterance."""
        frames = self.frames(utterance)
        with located(utterance.place, utterance.subject):
            return self.pipeline.inputs(frames, utterance.id, utterance.speaker)

    def _statistics_of(self, utterance: Utterance, dim: int) -> Array | None:
        """Return the checked statistics of the utterance's speaker, if CMVN needs them."""
        cmvn = self.pipeline.cmvn
        if self.pipeline.can_stream:
            return self._pasts.get(utterance.id)
        with located(utterance.place, f"speaker {quoted(utterance.speaker)}"):
            statistics = self._statistics.get(utterance.speaker)
            if statistics is None:
                raise InputError("there are no statistics in cmvn.scp; delete it to derive them")
            rows_needed = 2 if cmvn.norm_vars else 1
            if len(statistics) < rows_needed or statistics.shape[1] != dim + 1:
                raise InputError("cmvn.scp is not of these features; delete it to derive it anew")
            if not statistics[0, -1] > 0 or not np.isfinite(statistics).all():
                raise InputError("the statistics in cmvn.scp are empty or not finite")
        return statistics

    def _find_statistics(self, corpus: Corpus) -> dict[str, Array]:
        statistics = stored_statistics(corpus)
        if statistics is not None:
            return statistics
        statistics = {}
        for utterance in corpus.utterances:
            features = self._stored.read(utterance)
            if len(features):
                so_far = statistics.get(utterance.speaker, 0)
                statistics[utterance.speaker] = so_far + cmvn_statistics(features)
        return statistics

    def _find_pasts(self, corpus: Corpus) -> dict[str, Array]:
        """Return, by utterance, the statistics of all that its speaker has said before it."""
        pasts = {}
        so_far: dict[str, Array] = {}
        for utterance in corpus.utterances:
            if utterance.speaker in so_far:
                pasts[utterance.id] = so_far[utterance.speaker]
            features = self._stored.read(utterance)
            if len(features):
                so_far[utterance.speaker] = pasts.get(utterance.id, 0) + cmvn_statistics(features)
        return pasts


def table_inputs(
    specifier: str, pipeline: FeaturePipeline, *, allow_pipes: bool
) -> Iterator[tuple[str, NetworkInputs]]:
    """Yield the key and the inputs of each entry of a table of features, but for empty ones."""
    stored = StoredFeatures(pipeline.dim)
    for key, features in read_table(specifier, allow_pipes=allow_pipes):
        if not len(features):
            log.warning("%s: utterance %s is empty, and is left out", specifier, quoted(key))
            continue
        with located(specifier, f"utterance {quoted(key)}"):
            frames = pipeline.for_features().run(stored.checked(features))
            inputs = pipeline.inputs(frames, key)
        yield key, inputs
