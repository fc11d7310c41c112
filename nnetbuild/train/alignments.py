"""A Kaldi alignment directory, by utterance."""

import logging
from collections.abc import Iterator
from itertools import compress, count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.errors import InputError, quoted, some_of
from nnetbuild.hmm.context import Segments
from nnetbuild.io.keys import Spellings
from nnetbuild.io.reader import Reader
from nnetbuild.io.tables import read_archive
from nnetbuild.model_dir.alignments import AlignmentDirectory
from nnetbuild.piecework.kept import KeptWork
from nnetbuild.train.vector_file import VectorFile, writing_vectors

log = logging.getLogger(__name__)

_NONE = -1


class _Unpacked(NamedTuple):
    numbers: Array  # By position in the corpus: that of the alignment in the file, or _NONE.
    transition_counts: Array


class Alignments:
    """The alignments of a corpus's utterances, and the model that they refer to.

    They are copied to the kept work, since gzipped archives cannot be read out of order.
    """

    def __init__(self, folder: Path, corpus: Corpus, kept: KeptWork) -> None:
        self.folder = folder
        self.directory = AlignmentDirectory.at(folder)
        self.transitions = self.directory.read_transitions()
        self.subsampling = self.directory.read_subsampling()
        self._corpus = corpus
        copy = kept.root / "alignments"
        archives = self.directory.require_archives()
        self._numbers, self.transition_counts = kept.folder(copy, archives, _Unpacked, self._unpack)
        self._vectors = VectorFile(copy)
        self.utterances = list(compress(corpus.utterances, self._numbers != _NONE))
        self._report_missing()

    @property
    def unaligned(self) -> list[Utterance]:
        """The utterances of the corpus that have no alignment."""
        return list(compress(self._corpus.utterances, self._numbers == _NONE))

    @property
    def pdf_counts(self) -> Array:
        """The number of aligned frames of each pdf, (pdfs,)."""
        transitions = self.transitions
        return np.bincount(transitions.pdf_of, self.transition_counts, transitions.num_pdfs)

    def stored(self, utterance: Utterance) -> Array:
        """Return the transition-ids of one of `utterances`."""
        position = self._corpus.position_of(utterance.id)
        assert position is not None
        return self._vectors[self._numbers[position]]

    def of(self, utterance: Utterance, frames: int) -> Array:
        """Return an utterance's transition-ids, having checked that they fit its input frames."""
        alignment = self.stored(utterance)
        factor = self.subsampling
        if -(-frames // factor) != len(alignment):
            rate = f" at a frame_subsampling_factor of {factor}" if factor > 1 else ""
            raise InputError(
                f"{utterance.subject} has {frames} frames, but its alignment in {self.folder} "
                f"has {len(alignment)}{rate}; align these features, at this frame rate",
                utterance.place,
            )
        return alignment

    def segments(self, utterance: Utterance, frames: int) -> Segments:
        """Return an utterance's phones, with their bounds in input frames."""
        phones, bounds = Segments.of(self.of(utterance, frames), self.transitions)
        inner = bounds[1:-1] * self.subsampling - (self.subsampling - 1) // 2
        return Segments(phones, np.array([0, *inner, frames]))

    def phone_sequences(self) -> Iterator[list[int]]:
        """Yield the phones of each utterance."""
        for number in range(len(self._vectors)):
            yield Segments.of(self._vectors[number], self.transitions).phones

    def _unpack(self, folder: Path) -> _Unpacked:
        corpus = self._corpus
        spelling = Spellings(utterance.id for utterance in corpus.utterances)
        numbers = np.full(len(corpus.utterances), _NONE)
        counts = np.zeros(self.transitions.num_ids + 1)
        next_number = count()
        with writing_vectors(folder) as add:
            for archive in self.directory.require_archives():
                for stored_key, labels in read_archive(archive, Reader.integers):
                    key = spelling(stored_key)
                    position = corpus.position_of(key)
                    if position is None or not len(labels):
                        continue
                    if numbers[position] != _NONE:
                        problem = f"utterance {quoted(key)} is in an earlier archive too"
                        raise InputError(problem, archive)
                    self._check(key, labels, archive)
                    numbers[position] = next(next_number)
                    add(labels)
                    np.add.at(counts, labels, 1)
        return _Unpacked(numbers, counts)

    def _report_missing(self) -> None:
        corpus = self._corpus
        if not self.utterances:
            first = quoted(corpus.utterances[0].id)
            raise InputError(
                f"no utterance of {corpus.path}, such as {first}, is aligned here", self.folder
            )
        if missing := [utterance.id for utterance in self.unaligned]:
            log.warning(
                "%d of %d utterances have no alignment, and are left out: %s",
                len(missing),
                len(corpus.utterances),
                some_of(missing),
            )

    def _check(self, key: str, labels: Array, archive: Path) -> None:
        num_ids = self.transitions.num_ids
        outside = labels[(labels < 1) | (labels > num_ids)]
        if len(outside):
            raise InputError(
                f"utterance {quoted(key)} has the label {outside[0]}, but the transition-ids of "
                f"{self.directory.model_file.name} run from 1 to {num_ids}",
                archive,
            )
