"""Making text as people write it match a vocabulary.

A word that the vocabulary has is left alone. Any other is tried in another letter case and without
its punctuation, then has its numbers spelled out, and last is divided at its hyphens. What is still
unknown then is a new word, written as the vocabulary would have it.
"""

import html
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

import regex

from nnetbuild.text.numbers import Numbers
from nnetbuild.text.rules import TextRules
from nnetbuild.text.tags import TAG_PATTERN, UNKNOWN_WORD, is_tag, meaning_of, name_of

Words = tuple[str, ...]

_PLAIN_MARKS = str.maketrans(
    dict.fromkeys("\u2018\u2019\u00b4`", "'")
    | dict.fromkeys("\u2010\u2011", "-")
    # A soft hyphen, marks of direction, a word joiner, and the stroke that stretches Arabic.
    | dict.fromkeys("\u00ad\u200e\u200f\u2060\ufeff\u0640", "")
)
_COMPATIBILITY_FORMS = regex.compile("[\ufb00-\ufdff\ufe70-\uffef]+")  # Ligatures, wide letters.
_HTML_ENTITY = regex.compile("&[a-z]+;")
_LETTERS = r"[\p{L}\p{Nd}][\p{L}\p{Nd}\p{M}\u200c\u200d]*"
_SPOKEN_SIGNS = r"(?P<sign>[&+=@%°\p{Sc}\p{No}]|^[#*](?=[.,]?$))"
_WORD_OR_SIGN = regex.compile(rf"'?{_LETTERS}(?:[-'.\u00b7]{_LETTERS})*['.]?|{_SPOKEN_SIGNS}")
_ENGLISH_SIGNS = {"&": "and", "+": "plus", "=": "equals", "@": "at", "%": "percent"}
# Commas, quotes and the like at a word's ends. An apostrophe or a last stop may be its own.
_OUTER_MARKS = regex.compile(r"^(?:(?![-'%&@])\p{P})+|(?:(?![.'%&@])\p{P})+$")
_PLAIN_WORD = regex.compile(r"[\p{L}\p{M}]+(?:'[\p{L}\p{M}]+)*")
_IN_SINGLE_QUOTES = regex.compile(r"'(.+)'\.?")
_ENDS_IN_PUNCTUATION = regex.compile(r"[.,;:?!]$")
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}\u30fc]"
_HAS_UNSPACED = regex.compile(_UNSPACED)
_UNSPACED_UNITS = regex.compile(rf"{_UNSPACED}\p{{M}}*|(?:(?!{_UNSPACED}).)+")
_LONGEST_UNSPACED_WORD = 16  # Characters.
_SHARE_WITH_APOSTROPHES = 0.02


class Phrase(NamedTuple):
    """A word as it is written, or a number or a tag of several, and the words that it becomes."""

    written: str
    words: Words

    @property
    def is_changed(self) -> bool:
        """Whether the words differ from what is written."""
        return " ".join(self.words) != self.written


class Normalizer:
    """Rewrites sentences in the spelling of a vocabulary, which may be empty."""

    def __init__(self, rules: TextRules, vocabulary: Collection[str]) -> None:
        self.rules = rules
        self._vocabulary = frozenset(vocabulary)

    @classmethod
    def of(
        cls,
        vocabulary: Collection[str],
        stored: TextRules | None = None,
        language: str | None = None,
    ) -> Self:
        """Follow a model's stored rules, or else those that the vocabulary shows.

        A `language` takes the place of the stored one.
        """
        if stored and not language:
            return cls(stored, vocabulary)
        shown = TextRules.of(vocabulary, language)
        return cls(replace(stored or shown, language=shown.language), vocabulary)

    def __call__(self, sentence: Sequence[str]) -> Words:
        """Return the words of a sentence, given as it is written and split at white space."""
        return tuple(word for phrase in self.phrases(sentence) for word in phrase.words)

    @property
    def tags(self) -> list[str]:
        """The tags among the vocabulary, which a recogniser may put out."""
        return sorted(filter(is_tag, self._vocabulary))

    def spoken(self, sentence: Sequence[str]) -> Words:
        """Return the words of a sentence without its tags, as they are scored."""
        return tuple(word for word in self(sentence) if not is_tag(word))

    def phrases(self, sentence: Sequence[str]) -> Iterator[Phrase]:
        """Yield each part of a sentence, with what it becomes."""
        if self._vocabulary.issuperset(sentence):
            yield from (Phrase(word, (word,)) for word in sentence)
            return
        is_prose = any(map(self._shows_prose, sentence))
        for match in self._phrase.finditer(" ".join(sentence)):
            yield Phrase(match[0], tuple(self._words_of_phrase(match, is_prose)))

    @cached_property
    def numbers(self) -> Numbers | None:
        """The language's numbers, unless the library does not know them."""
        return Numbers.of(self.rules.language)

    @cached_property
    def _phrase(self) -> regex.Pattern[str]:
        """What matches up to the next space that is not within a tag or a number."""
        number = f"|(?P<number>{self.numbers.pattern})" if self.numbers else ""
        return regex.compile(rf"(?:(?P<tag>{TAG_PATTERN}){number}|\S)+")

    @cached_property
    def _by_key(self) -> dict[str, str]:
        """The vocabulary by what a word's spellings share. Of several, lower case is preferred."""
        return {self._key(word): word for word in sorted(self._vocabulary)}

    @cached_property
    def _tags_by_name(self) -> dict[str, str]:
        return {name_of(word): word for word in sorted(self._vocabulary) if is_tag(word)}

    def _key(self, word: str) -> str:
        return unicodedata.normalize("NFC", self.rules.lowered(_plain(word)).casefold())

    def _find(self, word: str) -> str | None:
        """Return the vocabulary's spelling of a word, if it has one."""
        return word if word in self._vocabulary else self._by_key.get(self._key(word))

    def _shows_prose(self, word: str) -> bool:
        """Say whether a word has a capital or a stop that only a written sentence would have."""
        if word in self._vocabulary:
            return False
        is_capitalized = word[0].isupper() and any(map(str.islower, word))
        return is_capitalized or (not self._find(word) and bool(_ENDS_IN_PUNCTUATION.search(word)))

    def _words_of_phrase(self, match: regex.Match[str], is_prose: bool) -> Iterator[str]:
        parts = match[0].split(" ")
        if self._vocabulary.issuperset(parts) and not (is_prose and match[0].endswith(".")):
            yield from parts
        elif not match["tag"] and (known := self._known_form(match[0], is_prose)):
            yield known
        else:
            position = match.start()
            spans = {span: name for name in ("tag", "number") for span in _spans(match, name)}
            for (start, end), name in sorted(spans.items()):
                yield from self._words_of_text(match.string[position:start], is_prose=True)
                if name == "tag":
                    yield from self._tag(match.string[start:end])
                elif self.numbers:
                    yield from self._words_of_text(self.numbers.words_at(match.string, start), True)
                position = end
            yield from self._words_of_text(match.string[position : match.end()], is_prose)

    def _known_form(self, written: str, is_prose: bool) -> str | None:
        """Return the vocabulary's word for this one, with or without the marks at its ends.

        In prose, the stop of "in." ends a sentence, even if the vocabulary has that abbreviation.
        """
        trimmed = _OUTER_MARKS.sub("", _plain(written))
        if quotation := _IN_SINGLE_QUOTES.fullmatch(trimmed):
            trimmed = quotation[1]
        stopless = trimmed.rstrip(".")
        forms = [written, trimmed, stopless, stopless.strip("'")]
        if is_prose and stopless != trimmed and "." not in stopless:
            forms.insert(0, stopless)
        return next(filter(None, map(self._find, filter(None, forms))), None)

    def _tag(self, tag: str) -> Iterator[str]:
        if tag in self._vocabulary:
            yield tag
        elif meaning := meaning_of(tag):
            own = self._tags_by_name
            yield own.get(name_of(tag)) or own.get(name_of(meaning), meaning)

    def _words_of_text(self, text: str, is_prose: bool) -> Iterator[str]:
        """Yield the words of text that has neither tags nor numbers."""
        for item in _WORD_OR_SIGN.finditer(_plain(text)):
            if known := self._known_form(item[0], is_prose):
                yield known
            elif not item["sign"]:
                yield from self._unknown_word(item[0].strip("'."))
            elif item[0] in _ENGLISH_SIGNS and self.rules.language.partition("_")[0] == "en":
                yield from self._word(_ENGLISH_SIGNS[item[0]])
            else:
                yield from self._tag(UNKNOWN_WORD)

    def _word(self, word: str) -> list[str]:
        known = self._find(word)
        return [known] if known else self._unknown_word(word)

    def _unknown_word(self, word: str) -> list[str]:
        """Return the known words that make up this one, or else new words."""
        if len(parts := regex.split("[-.]", word)) > 1:
            joined = None if all(map(self._find, parts)) else self._find("".join(parts))
            return [joined] if joined else [found for part in parts for found in self._word(part)]
        if _HAS_UNSPACED.search(word) and len(units := _UNSPACED_UNITS.findall(word)) > 1:
            return list(self._longest_matches(units))
        if "'" in word:
            if not self.rules.apostrophes:
                return self._word(word.replace("'", ""))
            before, _, after = word.partition("'")
            for pair in ((f"{before}'", after), (before, f"'{after}")):  # l' homme, or John 's.
                if all(map(self._find, pair)) and self._divides_at_apostrophes:
                    return [found for part in pair for found in self._word(part)]
        return [unicodedata.normalize("NFC", self.rules.in_case(word))]

    @cached_property
    def _divides_at_apostrophes(self) -> bool:
        """Whether the vocabulary has few whole words like "John's", and so must divide them."""
        whole = sum("'" in key[1:-1] for key in self._by_key)
        return whole <= _SHARE_WITH_APOSTROPHES * len(self._by_key)

    def _longest_matches(self, units: list[str]) -> Iterator[str]:
        """Divide a script that has no spaces into the longest known words, or single characters."""
        start = 0
        while start < len(units):
            ends = range(min(start + _LONGEST_UNSPACED_WORD, len(units)), start + 1, -1)
            end = next((end for end in ends if self._find("".join(units[start:end]))), start + 1)
            yield from self._word("".join(units[start:end]))
            start = end


def has_marks(word: str) -> bool:
    """Say whether a word has a hyphen, a digit or the like, which it keeps only if it is known."""
    return not _PLAIN_WORD.fullmatch(word)


def _plain(text: str) -> str:
    """Return text without what only typography makes different."""
    if "&" in text:
        text = _HTML_ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    if text.isascii() and "`" not in text:
        return text
    text = _COMPATIBILITY_FORMS.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text)
    return text.translate(_PLAIN_MARKS)


def _spans(match: regex.Match[str], group: str) -> list[tuple[int, int]]:
    return match.spans(group) if group in match.re.groupindex else []
