"""The lexicon L: a graph from phones to words."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import dropwhile, pairwise

from nnetbuild.io.fst import Arc, Fst
from nnetbuild.lm.arpa import BACKOFF
from nnetbuild.text.lexicon import Pronunciation

# The suffix that marks a phone's position in its word, and Kaldi's name for that position.
POSITIONS = {"_B": "begin", "_E": "end", "_I": "internal", "_S": "singleton"}

_MARK = re.compile("#[0-9]+")
_START, _BETWEEN_WORDS, _BEFORE_SILENCE = range(3)


def with_positions(pronunciation: Pronunciation) -> Pronunciation:
    """Return a pronunciation with each phone marked by its position in the word."""
    phones = pronunciation.phones
    suffixes = ["_S"] if len(phones) == 1 else ["_B"] + ["_I"] * (len(phones) - 2) + ["_E"]
    marked = tuple(phone + suffix for phone, suffix in zip(phones, suffixes, strict=True))
    return pronunciation._replace(phones=marked)


def disambiguation_symbols(marked: Iterable[Pronunciation]) -> list[str]:
    """Return #0, for the grammar's backoff, and the others that a `disambiguated` lexicon uses."""
    marks = filter(_MARK.fullmatch, {entry.phones[-1] for entry in marked})
    highest = max((int(mark[1:]) for mark in marks), default=1)
    return [f"#{number}" for number in range(highest + 1)]


def disambiguated(lexicon: Sequence[Pronunciation], silence_phone: str) -> list[Pronunciation]:
    """Return a lexicon in which some words end with #1, #2, ..., so that LG can be determinized.

    Those are homophones and, if positions are not marked, words that begin another or are a pause.
    """
    sounds = [tuple(dropwhile(silence_phone.__eq__, entry.phones)) for entry in lexicon]
    totals = Counter(sounds)
    in_order = pairwise(sorted(totals))
    starts = {first for first, second in in_order if second[: len(first)] == first}
    seen: Counter[tuple[str, ...]] = Counter()
    distinct = []
    for entry, sound in zip(lexicon, sounds, strict=True):
        seen[sound] += 1
        if totals[sound] > 1 or sound in starts:
            entry = entry._replace(phones=(*entry.phones, f"#{seen[sound]}"))
        distinct.append(entry)
    return distinct


def lexicon_fst(
    lexicon: Sequence[Pronunciation],
    phone_ids: Mapping[str, int],
    word_ids: Mapping[str, int],
    *,
    silence_phone: str,
    silence_probability: float,
    pauses: Sequence[float] | None = None,
    passes_backoff: bool,
) -> Fst:
    """Return L, in which silence is optional at the start and after each word.

    `pauses` has the probability of silence after each entry, if that is not `silence_probability`.
    With `passes_backoff`, the grammar's backoff symbol can go through between words.
    """
    beginnings = _ways_on(silence_probability)
    arcs: list[Arc] = [(_START, target, 0, 0, cost) for target, cost in beginnings.items()]
    arcs.append((_BEFORE_SILENCE, _BETWEEN_WORDS, phone_ids[silence_phone], 0, 0.0))
    if passes_backoff:
        arcs.append((_BETWEEN_WORDS, _BETWEEN_WORDS, phone_ids[BACKOFF], word_ids[BACKOFF], 0.0))

    last_state = _BEFORE_SILENCE
    for entry, pause in zip(lexicon, pauses or [silence_probability] * len(lexicon), strict=True):
        *leading_phones, last_phone = (phone_ids[phone] for phone in entry.phones)
        state = _BETWEEN_WORDS
        # The word and its cost go on its first arc.
        output = word_ids[entry.word]
        cost = -math.log(entry.probability)
        for phone in leading_phones:
            last_state += 1
            arcs.append((state, last_state, phone, output, cost))
            state = last_state
            output = 0
            cost = 0.0
        for target, ending_cost in _ways_on(pause).items():
            arcs.append((state, target, last_phone, output, cost + ending_cost))
    return Fst.from_arcs(arcs, {_BETWEEN_WORDS: 0.0})


def _ways_on(silence_probability: float) -> dict[int, float]:
    """Return the states that can follow a word, with the cost of each."""
    costs = {_BETWEEN_WORDS: -math.log(1 - silence_probability)}
    if silence_probability:
        costs[_BEFORE_SILENCE] = -math.log(silence_probability)
    return costs
