"""A Kaldi alignment directory, by utterance."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.errors import InputError, quoted, some_of
from nnetbuild.hmm.context import Segments
from nnetbuild.io.keys import Spellings
from nnetbuild.io.reader import Reader
from nnetbuild.io.tables import read_archive
from nnetbuild.model_dir.alignments import AlignmentDirectory
from nnetbuild.train.scratch import Scratch, Stored

log = logging.getLogger(__name__)


class Alignments:
    """The alignments of a corpus's utterances, and the model that they refer to.

    They are copied to a scratch file, since gzipped archives cannot be read out of order.
    """

    def __init__(self, folder: Path, corpus: Corpus, scratch: Scratch) -> None:
        self.folder = folder
        self._scratch = scratch
        self.directory = AlignmentDirectory.at(folder)
        self.transitions = self.directory.read_transitions()
        self.subsampling = self.directory.read_subsampling()
        self.transition_counts = np.zeros(self.transitions.num_ids + 1)
        self._stored: dict[str, Stored] = {}
        self._read({utterance.id for utterance in corpus.utterances})
        self.utterances = [utterance for utterance in corpus.utterances if utterance in self]
        if not self.utterances:
            first = quoted(corpus.utterances[0].id)
            raise InputError(
                f"no utterance of {corpus.path}, such as {first}, is aligned here", folder
            )

    def __contains__(self, utterance: Utterance) -> bool:
        return utterance.id in self._stored

    @property
    def pdf_counts(self) -> Array:
        """The number of aligned frames of each pdf, (pdfs,)."""
        transitions = self.transitions
        return np.bincount(transitions.pdf_of, self.transition_counts, transitions.num_pdfs)

    def of(self, utterance: Utterance, frames: int) -> Array:
        """Return an utterance's transition-ids, having checked that they fit its input frames."""
        alignment = self._scratch[self._stored[utterance.id]]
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
        for stored in self._stored.values():
            yield Segments.of(self._scratch[stored], self.transitions).phones

    def _read(self, wanted: set[str]) -> None:
        spelling = Spellings(wanted)
        for archive in self.directory.require_archives():
            for stored_key, labels in read_archive(archive, Reader.integers):
                key = spelling(stored_key)
                if key in wanted and len(labels):
                    self._check(key, labels, archive)
                    self._stored[key] = self._scratch.add(labels)
                    np.add.at(self.transition_counts, labels, 1)
        missing = sorted(wanted - self._stored.keys())
        if self._stored and missing:
            log.warning(
                "%d of %d utterances have no alignment, and are left out: %s",
                len(missing),
                len(wanted),
                some_of(missing),
            )

    def _check(self, key: str, labels: Array, archive: Path) -> None:
        if key in self._stored:
            raise InputError(f"utterance {quoted(key)} is in an earlier archive too", archive)
        num_ids = self.transitions.num_ids
        outside = labels[(labels < 1) | (labels > num_ids)]
        if len(outside):
            raise InputError(
                f"utterance {quoted(key)} has the label {outside[0]}, but the transition-ids of "
                f"{self.directory.model_file.name} run from 1 to {num_ids}",
                archive,
            )
