"""Pronunciation lexicons, and their transducer L."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from nnetbuild.errors import InputError, quoted
from nnetbuild.io.fst import Arc, Fst
from nnetbuild.io.text import read_lines, words_of

_VARIANT = re.compile(r"(?<=.)\([0-9]+\)$")
_PROBABILITY = re.compile(r"[01]?\.[0-9]+|1\.?|[0-9.]+e-[0-9]+")
_SENTENCE_MARKS = ("<s>", "</s>")


class Pronunciation(NamedTuple):
    word: str
    phones: tuple[str, ...]
    probability: float = 1.0


def read_lexicon(path: Path) -> list[Pronunciation]:
    """`word phone ...` lines, as Kaldi's lexicon.txt and lexiconp.txt or CMUdict have them."""
    entries = []
    for place, line in read_lines(path):
        fields = words_of(line)
        if "#" in fields:
            fields = fields[: fields.index("#")]
        if not fields or fields[0].startswith((";;;", "##")) or fields[0] in _SENTENCE_MARKS:
            continue
        word, *phones = fields
        if not phones:
            raise InputError(f"the word {quoted(word)} has no phones", place)
        for symbol in fields:
            if symbol == "<eps>" or re.fullmatch(r"#[0-9]+", symbol):
                raise InputError(f"{quoted(symbol)} is reserved; rename it", place)
        entries.append((place, _VARIANT.sub("", word), phones))
    if not entries:
        raise InputError("the lexicon has no words", path)

    weighted = all(len(phones) > 1 and _PROBABILITY.fullmatch(phones[0]) for *_, phones in entries)
    found: dict[tuple[str, tuple[str, ...]], float] = {}
    for place, word, phones in entries:
        probability = float(phones.pop(0)) if weighted else 1.0
        if not 0 < probability <= 1:
            raise InputError(f"a pronunciation cannot have probability {probability}", place)
        found.setdefault((word, tuple(phones)), probability)
    return [Pronunciation(*key, probability) for key, probability in sorted(found.items())]


def with_positions(phones: Sequence[str]) -> tuple[str, ...]:
    """Mark each phone as a word's beginning, inside, end or single phone."""
    if len(phones) == 1:
        return (f"{phones[0]}_S",)
    return f"{phones[0]}_B", *(f"{phone}_I" for phone in phones[1:-1]), f"{phones[-1]}_E"


def lexicon_fst(
    entries: Iterable[tuple[int, Sequence[int], float]],
    silence: int,
    silence_probability: float,
    backoff: tuple[int, int] | None = None,
) -> Fst:
    """Phones to words, from (word, phones, probability). Silence is optional around each word.

    `backoff` is the phone and the word that pass the grammar's backoff symbol through.
    """
    start, between, before_silence = range(3)
    endings = [(between, -math.log(1 - silence_probability))]
    if silence_probability:
        endings.append((before_silence, -math.log(silence_probability)))
    arcs: list[Arc] = [(start, target, 0, 0, cost) for target, cost in endings]
    arcs.append((before_silence, between, silence, 0, 0.0))
    if backoff:
        arcs.append((between, between, *backoff, 0.0))
    new_state = before_silence
    for word, phones, probability in entries:
        state, output, cost = between, word, -math.log(probability)
        for phone in phones[:-1]:
            new_state += 1
            arcs.append((state, new_state, phone, output, cost))
            state, output, cost = new_state, 0, 0.0
        arcs += [(state, target, phones[-1], output, cost + extra) for target, extra in endings]
    return Fst.from_arcs(arcs, {between: 0.0})
