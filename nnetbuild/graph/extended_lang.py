"""A lang directory that can also say the words of some transcripts which its lexicon lacks."""

import logging
from collections.abc import Iterator, Sequence, Set
from pathlib import Path

from nnetbuild.errors import some_of
from nnetbuild.graph.grammar import NOT_SPOKEN
from nnetbuild.graph.lang import Lang
from nnetbuild.graph.lexicon import POSITIONS, lexicon_fst, with_positions
from nnetbuild.graph.operations import Transducer
from nnetbuild.graph.settings import LangSettings
from nnetbuild.io.reads import is_present
from nnetbuild.io.text import read_symbols
from nnetbuild.text.lexicon import Pronunciation
from nnetbuild.text.pronouncing import learned_pronunciations

log = logging.getLogger(__name__)


class ExtendedLang(Lang):
    """`learned` has the new words' pronunciations, which are learned from the directory's own.

    A transcript without any of them gets the same graph as from a plain `Lang`.
    """

    def __init__(self, directory: Path, spoken: Set[str]) -> None:
        super().__init__(directory)
        self.learned: list[Pronunciation] = []
        self._first_new_id = max(self.words.values()) + 1
        self._by_word: dict[int, list[list[int]]] = {}
        if not (missing := spoken - self.words.keys() - NOT_SPOKEN):
            return
        if not (is_present(self.files.pronunciations) and is_present(self.files.phones)):
            absent = self.files.pronunciations
            log.warning("there is no %s to learn how to say %s", absent, some_of(sorted(missing)))
            return
        self._by_word = super().pronunciations()
        phone_ids = read_symbols(self.files.phones)
        has_positions = any(name.endswith(tuple(POSITIONS)) for name in phone_ids)
        examples = list(self._examples(phone_ids, has_positions))
        for entry in learned_pronunciations(missing, examples):
            phones = (with_positions(entry) if has_positions else entry).phones
            if all(phone in phone_ids for phone in phones):
                self.words[entry.word] = word_id = self._first_new_id + len(self.learned)
                self._by_word[word_id] = [[phone_ids[phone] for phone in phones]]
                self.learned.append(entry)

    def _examples(self, phone_ids: dict[str, int], has_positions: bool) -> Iterator[Pronunciation]:
        """Yield the directory's pronunciations by name, without the marks of position."""
        names = {
            number: name[:-2] if has_positions and name[-2:] in POSITIONS else name
            for name, number in phone_ids.items()
        }
        for word, word_id in self.words.items():
            for phones in self._by_word.get(word_id, ()):
                if all(phone in names for phone in phones):
                    yield Pronunciation(word, tuple(names[phone] for phone in phones))

    def pronunciations(self) -> dict[int, list[list[int]]]:
        return self._by_word or super().pronunciations()

    def pronounce(self, words: Sequence[str]) -> Transducer:
        ids = self.encode(words)
        if max(ids, default=0) < self._first_new_id or not self._by_word.keys() >= {*ids}:
            return super().pronounce(words)
        # A lexicon of these words alone, in which each symbol is named by its number.
        entries = [
            Pronunciation(str(word), tuple(map(str, phones)))
            for word in sorted(set(ids))
            for phones in self._by_word[word]
        ]
        numbers = {str(number): number for number in (*self.topology.phones, *ids)}
        lexicon = lexicon_fst(
            entries,
            numbers,
            numbers,
            silence_phone=str(self.silence[0]),
            silence_probability=LangSettings().silence_probability,
            passes_backoff=False,
        )
        return Transducer.of(lexicon).sorted_by_output().compose(Transducer.linear(ids))
