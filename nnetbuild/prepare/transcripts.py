"""Normalizing a user's text, with a record of every change."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from nnetbuild.data.corpus import Corpus
from nnetbuild.io.atomic import write_lines
from nnetbuild.text.normalization import Normalizer, Phrase, Words

log = logging.getLogger(__name__)


class ChangeList:
    """Applies normalizers, and counts what they change. With no normalizer, text stays as it is."""

    def __init__(self) -> None:
        self._counts: Counter[Phrase] = Counter()
        self._first_places: dict[Phrase, object] = {}

    def in_corpus(self, corpus: Corpus, normalizer: Normalizer | None) -> Corpus:
        """Return a corpus with its transcripts normalized."""
        utterances = (
            replace(item, words=self._applied(item.words, normalizer, item.id))
            if item.words
            else item
            for item in corpus.utterances
        )
        return replace(corpus, utterances=tuple(utterances))

    def in_text(
        self, sentences: Iterable[Sequence[str]], normalizer: Normalizer | None, source: object
    ) -> list[Words]:
        """Return the sentences of a file, normalized."""
        return [self._applied(sentence, normalizer, source) for sentence in sentences]

    def _applied(
        self, sentence: Sequence[str], normalizer: Normalizer | None, place: object
    ) -> Words:
        if not normalizer:
            return tuple(sentence)
        phrases = list(normalizer.phrases(sentence))
        for phrase in phrases:
            if phrase.is_changed:
                self._counts[phrase] += 1
                self._first_places.setdefault(phrase, place)
        return tuple(word for phrase in phrases for word in phrase.words)

    def write(self, path: Path, language: str) -> None:
        """List each different change, the commonest first, with where it was first made."""
        lines = (
            f"{phrase.written}\t{' '.join(phrase.words)}\t{times}\t{self._first_places[phrase]}"
            for phrase, times in self._counts.most_common()
        )
        write_lines(path, ["written\tbecomes\ttimes\tfirst in", *lines])
        if self._counts:
            log.info("%d changes to the text are listed in %s", self._counts.total(), path)
        if number := next(filter(_is_spelled_number, self._counts), None):
            example = f"'{number.written}' is '{' '.join(number.words)}'"
            log.info("numbers are spelled out for --language %s: %s", language, example)


def _is_spelled_number(phrase: Phrase) -> bool:
    def has_digits(text: str) -> bool:
        return any(map(str.isdecimal, text))

    is_tag = not phrase.words or not phrase.words[0][0].isalpha()
    return has_digits(phrase.written) and not has_digits("".join(phrase.words)) and not is_tag
