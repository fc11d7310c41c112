"""The phones of a lang directory, and which of them a tree treats alike."""

import string
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnetbuild.errors import InputError, quoted
from nnetbuild.graph.lexicon import POSITIONS, with_positions
from nnetbuild.graph.settings import LangSettings
from nnetbuild.io.text import read_symbols
from nnetbuild.text.lexicon import Pronunciation

_OUTSIDE_WORDS = "nonword"


@dataclass(frozen=True, kw_only=True)
class PhoneSet:
    """Each phone of a lexicon has a variant for each position in a word, and those have the `ids`.

    Silence and noise have one outside words too, which has no mark. In a set without positions,
    that is each phone's only variant.
    """

    silent: Sequence[str]
    spoken: Sequence[str]
    ids: Mapping[str, int]
    shares_stress: bool

    @classmethod
    def of(cls, lexicon: Sequence[Pronunciation], settings: LangSettings) -> "PhoneSet":
        """Return the phones of the lexicon, or those of the table that the settings name."""
        silent = [*dict.fromkeys(filter(None, (settings.silence_phone, settings.oov_phone)))]
        if settings.phone_symbol_table:
            phones = cls._read(settings.phone_symbol_table, silent, settings.share_stress)
            phones._check_covers(lexicon, settings.phone_symbol_table)
            return phones
        spoken = sorted({phone for entry in lexicon for phone in entry.phones} - {*silent})
        names = [phone + suffix for phone in silent for suffix in ("", *POSITIONS)]
        names += [phone + suffix for phone in spoken for suffix in POSITIONS]
        ids = {name: number for number, name in enumerate(names, 1)}
        return cls(silent=silent, spoken=spoken, ids=ids, shares_stress=settings.share_stress)

    @classmethod
    def _read(cls, table: Path, silent: list[str], shares_stress: bool) -> "PhoneSet":
        by_number = sorted(read_symbols(table).items(), key=lambda symbol: symbol[1])
        ids = {name: number for name, number in by_number if number and not name.startswith("#")}
        for phone in silent:
            if phone not in ids:
                example = f", such as {quoted(next(iter(ids)))}" if ids else ""
                problem = f"there is no phone {quoted(phone)} for silence; name one{example}"
                raise InputError(f"{problem}, with --silence-phone or --oov-phone", table)
        plain = [name for name in ids if not name.endswith(tuple(POSITIONS))]
        marked = dict.fromkeys(name.rpartition("_")[0] for name in ids if name not in plain)
        silent = plain if marked else silent
        spoken = [phone for phone in marked or plain if phone not in silent]
        return cls(silent=silent, spoken=spoken, ids=ids, shares_stress=shares_stress)

    def _check_covers(self, lexicon: Iterable[Pronunciation], table: Path) -> None:
        for entry in self.marked(lexicon):
            for phone in entry.phones:
                if phone not in self.ids:
                    problem = f"the word {quoted(entry.word)} needs the phone {quoted(phone)}"
                    raise InputError(f"{problem}, which is not in this table", table)

    @property
    def has_positions(self) -> bool:
        """Whether phones are marked with their positions in words."""
        return any(name.endswith(tuple(POSITIONS)) for name in self.ids)

    @property
    def silence(self) -> list[str]:
        """The variants of silence and noise, in the order of their ids."""
        return self._variants(self.silent)

    @property
    def speech(self) -> list[str]:
        """All other variants, in the order of their ids."""
        return self._variants(self.spoken)

    def marked(self, lexicon: Iterable[Pronunciation]) -> list[Pronunciation]:
        """Return a lexicon with each phone replaced by its variant."""
        return list(map(with_positions, lexicon) if self.has_positions else lexicon)

    def roots(self) -> list[list[str]]:
        """Return the sets of variants that share the root of a tree."""
        silence_sets = [self._variants([phone]) for phone in self.silent]
        return [*silence_sets, *self._speech_grouped_by(self._without_stress)]

    def questions(self) -> list[list[str]]:
        """Return the sets that a tree must ask about to tell a root's variants apart."""
        by_position = [self._variants(self.spoken, [suffix]) for suffix in POSITIONS]
        by_position += [self._variants(self.silent, [suffix]) for suffix in ("", *POSITIONS)]
        by_stress = self._speech_grouped_by(self._stress) if self.shares_stress else []
        return [*filter(None, by_position), *by_stress]

    def positions(self) -> Iterator[tuple[str, str]]:
        """Yield each variant, with Kaldi's name for its position in a word."""
        for name in self.ids:
            yield name, POSITIONS.get(name[-2:], _OUTSIDE_WORDS)

    def _without_stress(self, phone: str) -> str:
        return (self.shares_stress and phone.rstrip(string.digits)) or phone

    def _stress(self, phone: str) -> str:
        return phone.removeprefix(self._without_stress(phone))

    def _speech_grouped_by(self, key: Callable[[str], str]) -> list[list[str]]:
        groups = defaultdict(list)
        for phone in self.spoken:
            groups[key(phone)].append(phone)
        return [self._variants(group) for group in groups.values()]

    def _variants(
        self, phones: Iterable[str], suffixes: Sequence[str] = ("", *POSITIONS)
    ) -> list[str]:
        names = {phone + suffix for phone in phones for suffix in suffixes}
        return [name for name in self.ids if name in names]
