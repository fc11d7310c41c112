"""Reading a corpus's features, checked, with per-speaker mean and variance normalization."""

import io

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.data.shards.index import STATISTICS_FILE, member_stem
from nnetbuild.errors import InputError, located, quoted
from nnetbuild.features.options import CmvnOptions
from nnetbuild.io.reader import Reader
from nnetbuild.io.tables import read_archive, read_entry, require_finite, resolve_entry
from nnetbuild.io.text import read_keyed

_SMALLEST_VARIANCE = 1e-10


def cmvn_statistics(features: Array) -> Array:
    """Kaldi's layout: sums and the count in row 0, sums of squares in row 1."""
    values = features.astype(np.float64)
    return np.array([[*values.sum(0), len(values)], [*np.square(values).sum(0), 0]])


def normalize(features: Array, statistics: Array, options: CmvnOptions) -> None:
    """In place."""
    moments = statistics[:, :-1] / statistics[0, -1]
    features -= moments[0].astype(np.float32)
    if options.norm_vars:
        variance = np.maximum(moments[1] - moments[0] ** 2, _SMALLEST_VARIANCE)
        features /= np.sqrt(variance).astype(np.float32)


def stored_statistics(corpus: Corpus) -> dict[str, Array] | None:
    """By speaker, from a shard set or from cmvn.scp."""
    if corpus.shards:
        table = dict(read_archive(str(corpus.shards.local(STATISTICS_FILE))))
        keys = {speaker: member_stem(speaker) for speaker in {u.speaker for u in corpus.utterances}}
        return {speaker: table[key] for speaker, key in keys.items() if key in table}
    if not (corpus.path / "cmvn.scp").is_file():
        return None
    statistics = {}
    for place, speaker, entry in read_keyed(corpus.path / "cmvn.scp"):
        try:
            statistics[speaker] = read_entry(resolve_entry(entry, corpus.path, allow_pipes=True))
        except InputError as error:
            raise InputError(f"speaker {quoted(speaker)}: {error}", place) from None
    return statistics


def _read_features(utterance: Utterance) -> Array:
    if not (member := utterance.member):
        return read_entry(utterance.features or "")
    reader = Reader(io.BytesIO(member.read()), str(member), member.offset)
    reader.start_object()
    return reader.matrix()


class FeatureReader:
    """Statistics come from cmvn.scp, or else from one pass over the features."""

    def __init__(self, corpus: Corpus, options: CmvnOptions, dim: int | None = None) -> None:
        self.dim = dim
        self._expected = "the network takes" if dim else "earlier utterances have"
        self._options = options
        self._statistics = self._find_statistics(corpus) if options.norm_means else {}

    def raw(self, utterance: Utterance) -> Array:
        with located(utterance.place, utterance.subject):
            try:
                features = _read_features(utterance)
            except InputError as error:
                raise InputError(str(error)) from None
            require_finite(features)
            if len(features):
                self.dim = self.dim or features.shape[1]
                if features.shape[1] != self.dim:
                    raise InputError(
                        f"the features have dimension {features.shape[1]}, "
                        f"but {self._expected} {self.dim}"
                    )
        return features.astype(np.float32, copy=False)

    def __call__(self, utterance: Utterance) -> Array:
        features = self.raw(utterance)
        if not self._options.norm_means or not len(features):
            return features
        with located(utterance.place, f"speaker {quoted(utterance.speaker)}"):
            statistics = self._statistics.get(utterance.speaker)
            if statistics is None:
                raise InputError("there are no statistics in cmvn.scp; delete it to derive them")
            rows = 2 if self._options.norm_vars else 1
            if len(statistics) < rows or statistics.shape[1] != features.shape[1] + 1:
                raise InputError("cmvn.scp is not of these features; delete it to derive it anew")
            if not statistics[0, -1] > 0 or not np.isfinite(statistics).all():
                raise InputError("the statistics in cmvn.scp are empty or not finite")
        normalize(features, statistics, self._options)
        return features

    def _find_statistics(self, corpus: Corpus) -> dict[str, Array]:
        if (stored := stored_statistics(corpus)) is not None:
            return stored
        statistics: dict[str, Array] = {}
        for utterance in corpus.utterances:
            if len(features := self.raw(utterance)):
                speaker = utterance.speaker
                statistics[speaker] = statistics.get(speaker, 0) + cmvn_statistics(features)
        return statistics
