"""Pronunciation lexicons."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nnetbuild.errors import InputError, quoted
from nnetbuild.io.text import Place, read_lines, words_of

_VARIANT_NUMBER = re.compile(r"(?<=.)\([0-9]+\)$")  # As in CMUdict's "READ(2)".
_PROBABILITY = re.compile(r"[01]?\.[0-9]+|1\.?|[0-9.]+e-[0-9]+")
_RESERVED = re.compile(r"<eps>|#[0-9]+")  # Graphs have their own use for these.
_COMMENT_LINE_STARTS = (";;;", "##")
_SENTENCE_MARKS = ("<s>", "</s>")


class Pronunciation(NamedTuple):
    """One way to say a word, and how likely the word is to be said so."""

    word: str
    phones: tuple[str, ...]
    probability: float = 1.0


class _Entry(NamedTuple):
    place: Place
    word: str
    fields: list[str]  # The phones, perhaps after a probability.


def read_lexicon(path: Path) -> list[Pronunciation]:
    """Return the distinct pronunciations of a lexicon, sorted.

    Its lines are `word phone ...`, as in Kaldi's lexicon.txt or CMUdict, or they are all
    `word probability phone ...`, as in lexiconp.txt.
    """
    entries = list(_read_entries(path))
    if not entries:
        raise InputError("the lexicon has no words", path)
    is_weighted = all(_starts_with_probability(entry.fields) for entry in entries)
    distinct: dict[tuple[str, tuple[str, ...]], Pronunciation] = {}
    for place, word, fields in entries:
        probability = float(fields[0]) if is_weighted else 1.0
        if not 0 < probability <= 1:
            raise InputError(f"a pronunciation cannot have probability {probability}", place)
        phones = tuple(fields[1:] if is_weighted else fields)
        distinct.setdefault((word, phones), Pronunciation(word, phones, probability))
    return sorted(distinct.values())


def _read_entries(path: Path) -> Iterator[_Entry]:
    for place, line in read_lines(path):
        symbols = words_of(line)
        if "#" in symbols:  # The rest of the line is a comment.
            symbols = symbols[: symbols.index("#")]
        if not symbols:
            continue
        word, *fields = symbols
        if word.startswith(_COMMENT_LINE_STARTS) or word in _SENTENCE_MARKS:
            continue
        if not fields:
            raise InputError(f"the word {quoted(word)} has no phones", place)
        for symbol in symbols:
            if _RESERVED.fullmatch(symbol):
                raise InputError(f"{quoted(symbol)} is reserved; rename it", place)
        yield _Entry(place, _VARIANT_NUMBER.sub("", word), fields)


def _starts_with_probability(fields: list[str]) -> bool:
    return len(fields) > 1 and bool(_PROBABILITY.fullmatch(fields[0]))
