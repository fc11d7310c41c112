"""Pronunciation lexicons, as Kaldi, CMUdict, HTK and the Montreal Forced Aligner write them.

A line is `word [(2)] [[output]] [probability [three numbers about silence]] phone ...`. No format
marks which of these a field is, so the doubtful ones are settled by what the other lines hold.
"""

import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nnetbuild.errors import InputError, located, quoted
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.text import Place, read_lines

log = logging.getLogger(__name__)

_VARIANT_NUMBER = re.compile(r"(?<=\S)\s*\([0-9]+\)$")  # As in CMUdict's "READ(2)".
# What may stand between a word and its numbers: a variant's number, and HTK's output symbol.
_NOTES = re.compile(r"^(\s*\S+)(?:\s+\([0-9]+\)(?=\s))?(?:\s+\[[^\]\t]*\](?=\s+\S))?")
_COMMENT = re.compile(r"(?<=\S)\s+#(\s.*)?$")
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_RESERVED = re.compile(r"<eps>|#[0-9]+")  # Graphs have their own use for these.
_COMMENT_LINE_STARTS = (";;;", "##")
_SENTENCE_MARKS = ("<s>", "</s>")
_SILENCE_COLUMNS = 3


class Pronunciation(NamedTuple):
    """One way to say a word, and how likely the word is to be said so."""

    word: str
    phones: tuple[str, ...]
    probability: float = 1.0


class _Line(NamedTuple):
    """A line, divided at its first tab, or without one at its first ordinary space."""

    place: Place
    head: str  # The word, unless it holds white space, when it may be more than that.
    fields: list[str]
    has_tab: bool


class _Habits(NamedTuple):
    """What the lines of a file have in common."""

    phones: set[str]  # Fields that can be nothing else.
    has_tabs: bool  # Whether a tab usually ends the word.
    has_odd_spaces: bool  # Whether a no-break space or its like usually does.
    has_fractions: bool  # Whether any line has what can only be a probability.
    is_all_weighted: bool


def read_lexicon(path: Path) -> list[Pronunciation]:
    """Return the distinct pronunciations of a lexicon, sorted.

    The numbers about silence, and HTK's output symbols, are passed over.
    """
    lines = list(_read_lines(path))
    habits = _habits_of([line for line in lines if line.head.split()[0] != "#"])
    distinct: dict[tuple[str, tuple[str, ...]], Pronunciation] = {}
    phrases = []
    for line in lines:
        if line.head.split()[0] == "#" and _is_comment(line, habits):
            continue
        word, fields = _word_and_fields(line, habits)
        if " " in word:
            phrases.append(line)
        with located(line.place):
            entry = _pronunciation(re.sub(" +", "_", _VARIANT_NUMBER.sub("", word)), fields, habits)
        distinct.setdefault((entry.word, entry.phones), entry)
    if not distinct:
        raise InputError("the lexicon has no words", path)
    if phrases:
        log.warning(
            "%s: %s has a space, which no word can have, and is spelled with _ (%d such lines)",
            phrases[0].place,
            quoted(phrases[0].head),
            len(phrases),
        )
    return sorted(distinct.values())


def write_lexicon(path: Path, entries: Iterable[Pronunciation]) -> None:
    """Write sorted lines of `word probability phone ...`."""
    rows = sorted(entries)
    write_lines(path, (f"{word} {weight:g} {' '.join(phones)}" for word, phones, weight in rows))


def _read_lines(path: Path) -> Iterator[_Line]:
    for place, raw_line in read_lines(path):
        text = unicodedata.normalize("NFC", raw_line).strip()
        if not text or text.startswith(_COMMENT_LINE_STARTS) or text.split()[0] in _SENTENCE_MARKS:
            continue
        if "#" in text:
            text = _COMMENT.sub("", text)
        if "(" in text or "[" in text:
            text = _NOTES.sub(_without_notes, text)
        has_tab = "\t" in text
        head, _, rest = text.partition("\t" if has_tab else " ")
        yield _Line(place, head.strip(), rest.split(), has_tab)


def _without_notes(match: re.Match[str]) -> str:
    """Return the word of a match of `_NOTES`, and keep a tab that came before the notes."""
    return match[1] + ("\t" if "\t" in match[0] else "")


def _habits_of(lines: Sequence[_Line]) -> _Habits:
    phones = set()
    first_fields = []
    for line in lines:
        fields = line.head.split()[1:] + line.fields
        first_fields.append(fields[0] if len(fields) > 1 else "")
        numbers = _count_numbers(line.fields)
        phones.update(line.fields[min(numbers, len(line.fields) - 1) :])
    plain = [line for line in lines if len(line.head.split()) == 1]
    odd = [line for line in lines if not line.has_tab and len(line.head.split()) > 1]
    return _Habits(
        phones=phones,
        has_tabs=2 * sum(line.has_tab for line in plain) > len(plain),
        has_odd_spaces=len(odd) > max(len(plain), 1),
        has_fractions=any(map(_is_fraction, first_fields)),
        is_all_weighted=all(field == "1" or _is_fraction(field) for field in first_fields),
    )


def _is_comment(line: _Line, habits: _Habits) -> bool:
    """Say whether a line that begins with # is a comment, and not that word with its phones."""
    fields = line.head.split()[1:] + line.fields
    symbols = fields[_count_numbers(fields) :]
    known = sum(symbol in habits.phones for symbol in symbols)
    if 2 * known <= len(symbols):
        return True
    if line.head == "#" and line.has_tab:
        return False
    is_comment = known < len(symbols)
    reading = "a comment" if is_comment else "the word #"
    log.warning("%s: this is read as %s (## always begins a comment)", line.place, reading)
    return is_comment


def _word_and_fields(line: _Line, habits: _Habits) -> tuple[str, list[str]]:
    """Return a line's word, which may hold spaces, and all that follows it."""
    first, *others = line.head.split()
    if not others:
        return first, line.fields
    if not line.fields or _is_fraction(others[0]) or (others[0] == "1" and habits.is_all_weighted):
        is_one_word = False
    elif line.has_tab and habits.has_tabs:
        is_one_word = True
    else:
        is_one_word = not habits.has_odd_spaces and not habits.phones.issuperset(others)
    return (line.head, line.fields) if is_one_word else (first, others + line.fields)


def _pronunciation(word: str, fields: list[str], habits: _Habits) -> Pronunciation:
    columns = _count_columns(fields, habits)
    phones = tuple(fields[columns:])
    if not phones:
        raise InputError(f"the word {quoted(word)} has no phones")
    for symbol in (word, *phones):
        if _RESERVED.fullmatch(symbol):
            raise InputError(f"{quoted(symbol)} is reserved; rename it")
    if number := next(filter(_is_fraction, phones), None):
        raise InputError(f"{quoted(number)} is no phone; a probability goes right after the word")
    probability = float(fields[0].replace(",", ".")) if columns else 1.0
    if not 0 < probability <= 1:
        raise InputError(f"a pronunciation cannot have probability {probability}")
    return Pronunciation(word, phones, probability)


def _count_columns(fields: list[str], habits: _Habits) -> int:
    """Return how many fields come before the phones. A whole number may be either."""
    numbers = _count_numbers(fields)
    if not numbers:
        return 0
    most = 1 + _SILENCE_COLUMNS
    fractions = [index for index in range(min(numbers, most)) if _is_fraction(fields[index])]
    begins_well = fields[0] == "1" or 0 in fractions
    if begins_well and most <= numbers < len(fields):
        return most
    if fractions:
        return fractions[-1] + 1
    if len(fields) == 1:
        return 0
    if fields[0] in habits.phones:
        return int(habits.is_all_weighted)
    return int(fields[0] == "1" or (fields[0] == "0" and habits.has_fractions))


def _count_numbers(fields: list[str]) -> int:
    """Return how many numbers the fields begin with."""
    others = (index for index, field in enumerate(fields) if not _NUMBER.fullmatch(field))
    return next(others, len(fields))


def _is_fraction(field: str) -> bool:
    """Say whether a field is a number that no phone set would use as a name."""
    return not field.isalnum() and bool(_NUMBER.fullmatch(field))
