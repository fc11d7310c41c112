"""The words of a user's recogniser, and a pronunciation for each."""

import logging
import string
from collections.abc import Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nnetbuild.graph.settings import LangSettings
from nnetbuild.lm.arpa import arpa_words
from nnetbuild.text.lexicon import Pronunciation, read_lexicon
from nnetbuild.text.pronouncing import learned_pronunciations, spelled_pronunciations
from nnetbuild.text.rules import TextRules, letter_case_of
from nnetbuild.text.tags import UNKNOWN_WORD, is_tag, name_of

log = logging.getLogger(__name__)

_SMALL_LEXICON = 5000  # All of its words can be recognised, even those that are never said.
_FEWEST_TO_LEARN_FROM = 1000  # Entries.
_SPOKEN_NOISE_PHONE = "SPN"


@dataclass(frozen=True)
class Vocabulary:
    """The lexicon and the language model's words that the user gave. Either may be empty."""

    entries: list[Pronunciation]
    lm_words: set[str]

    @classmethod
    def read(cls, lexicon: Path | None, lm: Path | None, *, matches_case: bool) -> "Vocabulary":
        """With `matches_case`, a lexicon in one letter case takes that of a model in the other."""
        entries = read_lexicon(lexicon) if lexicon else []
        lm_words = arpa_words(lm) if lm else set()
        cases = letter_case_of([entry.word for entry in entries]), letter_case_of(lm_words)
        if matches_case and entries and lm_words and set(cases) == {"lower", "upper"}:
            log.info("the lexicon is put in %s case, as the language model is", cases[1])
            in_case = TextRules(letter_case=cases[1]).in_case
            entries = [entry._replace(word=in_case(entry.word)) for entry in entries]
        return cls(entries, lm_words)

    @property
    def words(self) -> set[str]:
        """The words whose spelling the transcripts must follow."""
        return {entry.word for entry in self.entries} or self.lm_words

    def text_rules(self, transcribed: Set[str], language: str | None) -> TextRules:
        """Return the rules that the words show. With none, only text in capitals keeps them."""
        rules = TextRules.of(self.words, language)
        if not self.words and letter_case_of(transcribed) == "upper":
            return replace(rules, letter_case="upper")
        return rules

    def lexicon_for(self, spoken: Set[str], in_text: Set[str]) -> "Lexicon":
        """Return entries for the words of the transcripts, and of the language model's text."""
        if not self.entries:
            heard = spelled_pronunciations(spoken)
            letters = {letter for entry in heard for letter in entry.phones}
            log.info("there is no --lexicon, so the units are %d letters", len(letters))
            return Lexicon([], spelled_pronunciations({*spoken, *in_text, *self.lm_words}, letters))
        # The rest of a large dictionary would only make the graphs slow to build.
        known = self.words
        wanted = {*spoken, *in_text, *self.lm_words}
        if len(known) <= _SMALL_LEXICON and not self.lm_words:
            wanted |= known
        learned = learned_pronunciations({*spoken, *in_text}, self.entries)
        if spoken - known - {entry.word for entry in learned}:
            wanted.update(filter(_is_unknown_tag, known))
        if learned and len(self.entries) < _FEWEST_TO_LEARN_FROM:
            log.warning("the lexicon is small, so the pronunciations learned from it will be rough")
        return Lexicon([entry for entry in self.entries if entry.word in wanted], learned)


@dataclass(frozen=True)
class Lexicon:
    """The entries that a recipe takes from the user's lexicon, and those that were made for it."""

    given: list[Pronunciation]
    made: list[Pronunciation]

    @property
    def entries(self) -> list[Pronunciation]:
        """All of the entries."""
        return self.given + self.made

    @property
    def words(self) -> set[str]:
        """The words that have an entry."""
        return {entry.word for entry in self.entries}

    def lang_settings(self, spoken: Set[str]) -> dict[str, Any]:
        """Return the recipe's section `lang`, with an unknown word if a spoken one needs it."""
        settings: dict[str, object] = {}
        if spoken - self.words:
            settings |= self._unknown_word()
        if _has_stress_marks({phone for entry in self.entries for phone in entry.phones}):
            settings["share_stress"] = True
        return settings

    def _unknown_word(self) -> dict[str, str]:
        own = [entry for entry in self.given if _is_unknown_tag(entry.word)]
        if not own:
            return {"oov": UNKNOWN_WORD, "oov_phone": _SPOKEN_NOISE_PHONE}
        word, (phone, *more), _ = own[0]
        in_words = {phone for e in self.entries if e.word[0].isalnum() for phone in e.phones}
        if more or phone in {*in_words, LangSettings().silence_phone}:
            return {"oov": word}
        return {"oov": word, "oov_phone": phone}


def _is_unknown_tag(word: str) -> bool:
    return is_tag(word) and name_of(word) == name_of(UNKNOWN_WORD)


def _has_stress_marks(phones: Set[str]) -> bool:
    """Say whether some phones differ only in their last digit, as AH0 and AH1 do."""
    marked = [phone.rstrip(string.digits) for phone in phones if phone[-1] in string.digits]
    stems = [stem for stem in marked if stem]
    return len(set(stems)) < len(stems)
