"""The lexicon of a recipe: the user's, that with learned pronunciations, or the words' letters."""

import logging
from functools import cached_property
from pathlib import Path

from nnetbuild.errors import InputError, some_of
from nnetbuild.lm.arpa import RESERVED, SENTENCE_MARKS, arpa_words
from nnetbuild.recipe.corpus_outline import CorpusOutline
from nnetbuild.recipe.settings import Recipe
from nnetbuild.text.lexicon import Pronunciation, read_lexicon, write_lexicon
from nnetbuild.text.pronouncing import learned_pronunciations, spelled_pronunciations

log = logging.getLogger(__name__)


class LexiconChoice:
    """`path` is the user's lexicon, or else one that `make` writes in the lang directory."""

    def __init__(self, recipe: Recipe, training: CorpusOutline, lang: Path) -> None:
        self._recipe = recipe
        self._training = training
        given = recipe.data.lexicon
        self.path = given if given and not recipe.learn_pronunciations else lang / "lexicon.txt"
        self._is_made = self.path is not given and not recipe.data.graph

    def with_dependencies(self, settings: object) -> object:
        """Return a stage's settings, with the words that the lexicon is made for, if it is made."""
        return [settings, sorted(self._spoken_words)] if self._is_made else settings

    def make(self) -> None:
        """Write the lexicon, unless it is the user's."""
        if not self._is_made:
            return
        given = self._recipe.data.lexicon
        entries = self._with_learned(read_lexicon(given)) if given else self._spelled()
        if unsaid := sorted(self._spoken_words - {entry.word for entry in entries}):
            log.warning("%d training words cannot be pronounced: %s", len(unsaid), some_of(unsaid))
        write_lexicon(self.path, entries)

    @cached_property
    def _spoken_words(self) -> set[str]:
        return self._training.words - {self._recipe.lang.oov, *RESERVED, *SENTENCE_MARKS}

    def _with_learned(self, entries: list[Pronunciation]) -> list[Pronunciation]:
        learned = learned_pronunciations(self._spoken_words, entries)
        log.info("%d training words get learned pronunciations", len(learned))
        return entries + learned

    def _spelled(self) -> list[Pronunciation]:
        recipe = self._recipe
        assert recipe.data.lm, "a recipe without one has a graph"
        words = self._spoken_words | arpa_words(recipe.data.lm)
        if recipe.train.objective == "ctc":  # It spells for itself, and needs only the words.
            return [Pronunciation(word, (recipe.lang.silence_phone,)) for word in words]
        heard = spelled_pronunciations(self._spoken_words)
        if not heard:
            raise InputError("there is no lexicon, and no word to spell", recipe.data.train)
        letters = {letter for entry in heard for letter in entry.phones}
        log.info("there is no data.lexicon, so the units are %d letters", len(letters))
        return spelled_pronunciations(words, letters)
