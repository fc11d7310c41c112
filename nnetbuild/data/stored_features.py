"""The features and the speakers' statistics that a corpus stores."""

import io
from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.shards.index import STATISTICS_FILE, member_stem
from nnetbuild.data.utterances import Corpus, Utterance
from nnetbuild.errors import InputError, located, quoted
from nnetbuild.io.keys import respelled
from nnetbuild.io.reader import Reader
from nnetbuild.io.script_checks import refuse_cut_offset
from nnetbuild.io.tables import (
    EntryResolver,
    read_archive,
    read_entry,
    require_finite,
)
from nnetbuild.io.text import read_keyed

_MOST_SPEAKERS_HELD = 10_000


class StoredFeatures:
    """Reads utterances' features as they are stored, and checks them.

    They must have the dimension `dim` that a network takes, or else that of the first one read.
    """

    def __init__(self, dim: int | None = None) -> None:
        self._dim = dim
        self._expectation = "the network takes" if dim else "earlier utterances have"

    def read(self, utterance: Utterance) -> Array:
        """Return the utterance's features, (frames, dim). There may be no frames."""
        with located(utterance.place, utterance.subject):
            try:
                features = _read_matrix(utterance)
            except InputError as error:
                raise InputError(str(error)) from None  # The utterance's place goes before it.
            return self.checked(features)

    def checked(self, features: Array) -> Array:
        """Return the features in float32, if they are finite and of the right dimension."""
        require_finite(features)
        if len(features):
            self._dim = self._dim or features.shape[1]
            if features.shape[1] != self._dim:
                raise InputError(
                    f"the features have dimension {features.shape[1]}, "
                    f"but {self._expectation} {self._dim}"
                )
        return features.astype(np.float32, copy=False)


def _read_matrix(utterance: Utterance) -> Array:
    member = utterance.member
    if member is None:
        return read_entry(utterance.features or "")
    reader = Reader(io.BytesIO(member.read()), str(member), member.offset)
    reader.start_object()
    return reader.matrix()


def cmvn_statistics(features: Array) -> Array:
    """Return the statistics, (2, dim + 1), of features (frames, dim), as Kaldi stores them.

    Row 0 holds the sums and then the number of frames, and row 1 the sums of squares.
    """
    values = features.astype(np.float64)
    sums = np.append(values.sum(0), len(values))
    sums_of_squares = np.append(np.square(values).sum(0), 0)
    return np.stack([sums, sums_of_squares])


def stored_statistics(corpus: Corpus) -> Mapping[str, Array] | None:
    """Return each speaker's statistics from a shard set or cmvn.scp, or None if there are none."""
    if corpus.shards:
        table = dict(read_archive(corpus.shards.local(STATISTICS_FILE)))
        speakers = {utterance.speaker for utterance in corpus.utterances}
        keys = {speaker: member_stem(speaker) for speaker in speakers}
        return {speaker: table[key] for speaker, key in keys.items() if key in table}
    return _ScriptOfStatistics(corpus) if (corpus.path / "cmvn.scp").is_file() else None


class _ScriptOfStatistics(Mapping[str, Array]):
    """cmvn.scp. Only so many matrices are held, as each utterance may be its own speaker."""

    def __init__(self, corpus: Corpus) -> None:
        script = corpus.path / "cmvn.scp"
        refuse_cut_offset(script)
        resolve = EntryResolver(corpus.path, allow_pipes=corpus.allow_pipes)
        lines = {}
        for place, speaker, entry in read_keyed(script):
            with located(place, f"speaker {quoted(speaker)}"):
                lines[speaker] = place, resolve(entry)
        self._lines = respelled(lines, (utterance.speaker for utterance in corpus.utterances))
        self._held = {name: self._read(name) for name in islice(self._lines, _MOST_SPEAKERS_HELD)}

    def __len__(self) -> int:
        return len(self._lines)

    def __iter__(self) -> Iterator[str]:
        return iter(self._lines)

    def __getitem__(self, speaker: str) -> Array:
        return self._held[speaker] if speaker in self._held else self._read(speaker)

    def _read(self, speaker: str) -> Array:
        place, entry = self._lines[speaker]
        try:
            return read_entry(entry)
        except InputError as error:
            raise InputError(f"speaker {quoted(speaker)}: {error}", place) from None
