"""Reading from alignments which pronunciation each word had, and where speakers paused."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from nnetbuild.data.corpus import Corpus
from nnetbuild.graph.lang import Lang
from nnetbuild.graph.pronunciation_counts import PronunciationCounts
from nnetbuild.hmm.context import Segments
from nnetbuild.io.reader import Reader
from nnetbuild.io.tables import read_archive
from nnetbuild.io.text import read_symbols
from nnetbuild.model_dir.alignments import AlignmentDirectory

_LAST_IN_WORD = ("E", "S")


def count_pronunciations(corpus: Corpus, lang: Lang, ali: Path) -> PronunciationCounts:
    """Count the words of a corpus that was aligned with `lang`, less its perturbed copies."""
    directory = AlignmentDirectory.at(ali)
    transitions = directory.read_transitions()
    phone_names = {number: name for name, number in read_symbols(lang.phones_file).items()}
    word_names = {number: word for word, number in lang.words.items()}
    originals = {
        utterance.id: utterance for utterance in corpus.utterances if not utterance.copy_of
    }
    utterances = originals or {utterance.id: utterance for utterance in corpus.utterances}

    counts = PronunciationCounts()
    for archive in directory.require_archives():
        for key, alignment in read_archive(archive, Reader.integers):
            if key not in utterances:
                continue
            phones = Segments.of(alignment, transitions).phones
            names = [None if phone in lang.silence else phone_names[phone] for phone in phones]
            words = lang.encode(utterances[key].transcript)
            for word, (spoken, has_pause) in zip(words, _words_in(names), strict=True):
                counts.add(word_names[word], spoken, has_pause_after=has_pause)
    return counts


def _words_in(phones: Sequence[str | None]) -> Iterator[tuple[list[str], bool]]:
    """Yield each word's phones without their marks, and whether a pause, which is None, follows."""
    word = []
    for index, marked in enumerate(phones):
        if marked is None:
            continue
        phone, _, position = marked.rpartition("_")
        word.append(phone)
        if position in _LAST_IN_WORD:
            yield word, None in phones[index + 1 : index + 2]
            word = []
