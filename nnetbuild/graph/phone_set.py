"""The phones of a lang directory, and which of them a tree treats alike."""

import string
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from nnetbuild.graph.lexicon import POSITIONS
from nnetbuild.graph.settings import LangSettings
from nnetbuild.text.lexicon import Pronunciation

_OUTSIDE_WORDS = "nonword"


class PhoneSet:
    """Each phone of a lexicon has a variant for each position in a word.

    Silence and noise have one outside words too, which has no mark. `silence` and `speech` list
    the variants, in the order of their ids.
    """

    def __init__(self, lexicon: Iterable[Pronunciation], settings: LangSettings) -> None:
        silent = dict.fromkeys(filter(None, (settings.silence_phone, settings.oov_phone)))
        self._silent = list(silent)
        self._spoken = sorted({phone for entry in lexicon for phone in entry.phones} - {*silent})
        self._shares_stress = settings.share_stress
        self._silence_sets = [[phone, *_variants([phone])] for phone in self._silent]
        self.silence = list(chain.from_iterable(self._silence_sets))
        self.speech = _variants(self._spoken)

    def roots(self) -> list[list[str]]:
        """Return the sets of variants that share the root of a tree."""
        return [*self._silence_sets, *self._speech_grouped_by(self._without_stress)]

    def questions(self) -> list[list[str]]:
        """Return the sets that a tree must ask about to tell a root's variants apart."""
        by_position = [[phone + suffix for phone in self._spoken] for suffix in POSITIONS]
        silence_by_position = [list(same) for same in zip(*self._silence_sets, strict=True)]
        by_stress = self._speech_grouped_by(self._stress) if self._shares_stress else []
        return [*filter(None, by_position), *silence_by_position, *by_stress]

    def positions(self) -> Iterator[tuple[str, str]]:
        """Yield each variant, with Kaldi's name for its position in a word."""
        for phone in (*self._silent, *self._spoken):
            if phone in self._silent:
                yield phone, _OUTSIDE_WORDS
            for suffix, position in POSITIONS.items():
                yield phone + suffix, position

    def _without_stress(self, phone: str) -> str:
        return (self._shares_stress and phone.rstrip(string.digits)) or phone

    def _stress(self, phone: str) -> str:
        return phone.removeprefix(self._without_stress(phone))

    def _speech_grouped_by(self, key: Callable[[str], str]) -> list[list[str]]:
        groups = defaultdict(list)
        for phone in self._spoken:
            groups[key(phone)].append(phone)
        return [_variants(group) for group in groups.values()]


def _variants(phones: Iterable[str]) -> list[str]:
    return [phone + suffix for phone in phones for suffix in POSITIONS]
