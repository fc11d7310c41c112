"""Features from a corpus or from a table, taken through the pipeline."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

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

    The speakers' statistics come from the corpus, or else from the features, when first needed.
    Online CMVN takes those of the speaker's earlier utterances, in the corpus's order.
    """

    def __init__(self, corpus: Corpus, pipeline: FeaturePipeline) -> None:
        self.pipeline = pipeline
        self._stored = StoredFeatures(pipeline.dim)
        self._corpus = corpus
        self._statistics = {} if pipeline.can_stream else stored_statistics(corpus)
        self._totals: dict[str, Array | None] = {}  # By speaker.
        self._pasts: dict[str, Array | None] = {}  # By utterance.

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
            remembers = isinstance(cmvn, OnlineNormalization) and cmvn.remembers_speakers
            return self._past_of(utterance) if remembers else None
        statistics = self._total_of(utterance.speaker)
        with located(utterance.place, f"speaker {quoted(utterance.speaker)}"):
            if statistics is None:
                raise InputError("there are no statistics in cmvn.scp; delete it to derive them")
            rows_needed = 2 if cmvn.norm_vars else 1
            if len(statistics) < rows_needed or statistics.shape[1] != dim + 1:
                raise InputError("cmvn.scp is not of these features; delete it to derive it anew")
            if not statistics[0, -1] > 0 or not np.isfinite(statistics).all():
                raise InputError("the statistics in cmvn.scp are empty or not finite")
        return statistics

    def _total_of(self, speaker: str) -> Array | None:
        if self._statistics is not None:
            return self._statistics.get(speaker)
        if speaker not in self._totals:
            *_, self._totals[speaker] = self._running_totals(speaker)
        return self._totals[speaker]

    def _past_of(self, utterance: Utterance) -> Array | None:
        """Return the statistics of all that the speaker has said before an utterance."""
        if utterance.id not in self._pasts:
            ids = (spoken.id for spoken in self._by_speaker[utterance.speaker])
            self._pasts.update(zip(ids, self._running_totals(utterance.speaker), strict=False))
        return self._pasts[utterance.id]

    def _running_totals(self, speaker: str) -> Iterator[Array | None]:
        """Yield a speaker's statistics before each utterance, and then after the last."""
        total = None
        yield total
        for utterance in self._by_speaker[speaker]:
            features = self._stored.read(utterance)
            if len(features):
                total = cmvn_statistics(features) + (0 if total is None else total)
            yield total

    @cached_property
    def _by_speaker(self) -> dict[str, list[Utterance]]:
        by_speaker = defaultdict(list)
        for utterance in self._corpus.utterances:
            by_speaker[utterance.speaker].append(utterance)
        return by_speaker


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
