"""What a recipe needs to know of a corpus throughout, in far less time and memory than it takes."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nnetbuild.data.corpus import TABLE_FILES, Corpus, read_corpus
from nnetbuild.data.formats.kaldi_directory import has_tables
from nnetbuild.io.reads import Reads, note_read, note_reads_of_another, noting_reads
from nnetbuild.piecework.files import is_current, read_values, write_values
from nnetbuild.piecework.kept import VERSION, digest_of
from nnetbuild.recipe.stage_inputs import files_of_corpus

_SLOW_TO_READ = 10_000  # Utterances.


class CorpusOutline(NamedTuple):
    """The kind of a corpus, its files, and the words of its transcripts."""

    has_features: bool
    files: list[str]
    words: set[str]

    @classmethod
    def of(cls, corpus: Corpus) -> "CorpusOutline":
        """Return the outline of a corpus."""
        words = {word for utterance in corpus.utterances for word in utterance.words or ()}
        return cls(corpus.has_features, list(map(str, files_of_corpus(corpus))), words)


class OutlineCache:
    """Has the `outline` of the corpus at `path`, from a file in `folder` if that is up to date."""

    def __init__(self, path: Path, folder: Path, *, allow_pipes: bool) -> None:
        key = digest_of([VERSION, os.getcwd(), path, allow_pipes])
        self._file = folder / f"outline-{key}.zip"
        self._unsaved_reads: Reads = {}
        if is_current(self._file):
            self.outline: CorpusOutline = next(read_values(self._file, CorpusOutline))
            return
        with noting_reads() as reads:
            corpus = read_corpus(path, allow_pipes=allow_pipes)
            for name in TABLE_FILES:
                note_read(corpus.path / name)  # One that is absent may be added.
        self.outline = CorpusOutline.of(corpus)
        # In a folder of audio, a new file changes none that was read.
        is_listed = not corpus.shards and (has_tables(corpus.path) or corpus.path.is_file())
        if is_listed and len(corpus.utterances) >= _SLOW_TO_READ:
            self._unsaved_reads = reads

    def save(self) -> None:
        """Store the outline, if that will save time. The caller must own the folder."""

        def outline_with_reads() -> Iterator[CorpusOutline]:
            note_reads_of_another(self._unsaved_reads)
            yield self.outline

        if self._unsaved_reads:
            with suppress(UnicodeError):  # A file's name is not UTF-8.
                write_values(self._file, outline_with_reads())
