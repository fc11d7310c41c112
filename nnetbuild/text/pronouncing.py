"""Pronunciations for words that have none: learned from a lexicon, or else their letters."""

import unicodedata
from collections.abc import Iterable, Sequence

from nnetbuild.text.g2p.graphones import Phones
from nnetbuild.text.g2p.model import G2p
from nnetbuild.text.lexicon import Pronunciation
from nnetbuild.text.tags import is_tag

_LONGEST_WORD = 100  # Characters.


def learned_pronunciations(
    words: Iterable[str], lexicon: Sequence[Pronunciation]
) -> list[Pronunciation]:
    """Return, sorted, an entry in a lexicon's phones for each word that it lacks.

    A tag gets none, and nor does a word with a letter or a digit that no word of the lexicon has.
    """
    known = {entry.word for entry in lexicon}
    missing = [word for word in sorted(set(words) - known) if _can_be_said(word)]
    if not missing:
        return []
    examples = [entry for entry in lexicon if _is_example(entry.word)]
    is_spelled = examples and all(entry.phones == letters_of(entry.word) for entry in examples)
    if is_spelled:
        return spelled_pronunciations(missing, {p for entry in examples for p in entry.phones})
    model = G2p(examples)
    return [Pronunciation(word, phones) for word in missing if (phones := model(word))]


def spelled_pronunciations(
    words: Iterable[str], letters: set[str] | None = None
) -> list[Pronunciation]:
    """Return, sorted, an entry for each word that can be spelled, perhaps only with `letters`."""
    spellings = ((word, letters_of(word)) for word in sorted(set(words)) if _can_be_said(word))
    return [
        Pronunciation(word, phones)
        for word, phones in spellings
        if phones and (letters is None or letters.issuperset(phones))
    ]


def letters_of(word: str) -> Phones:
    """Return a word's letters in lower case, as units of sound, or none if it has a digit.

    An accented letter is one unit, and a Korean syllable is its two or three letters.
    """
    if any(map(str.isdecimal, word)):
        return ()
    lowered = unicodedata.normalize("NFC", word.lower())
    is_syllable = {char: "\uac00" <= char <= "\ud7a3" for char in lowered}
    parts = (unicodedata.normalize("NFD", char) if is_syllable[char] else char for char in lowered)
    return tuple(char for char in "".join(parts) if unicodedata.category(char)[0] in "LM")


def _can_be_said(word: str) -> bool:
    return len(word) <= _LONGEST_WORD and not is_tag(word)


def _is_example(word: str) -> bool:
    """Say whether a word shows how letters are said, unlike <unk>, !SIL or CMUdict's %PERCENT."""
    return word.lstrip("'")[:1].isalnum()
