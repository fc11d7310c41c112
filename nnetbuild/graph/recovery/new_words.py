"""Turning the lines of a user's lexicon into the phones of a finished model."""

import logging
import string
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import islice

from nnetbuild.errors import InputError, quoted, some_of
from nnetbuild.graph.lexicon import POSITIONS
from nnetbuild.graph.recovery.pronunciations import Phones
from nnetbuild.text.lexicon import Pronunciation

log = logging.getLogger(__name__)

_MARKS = tuple(POSITIONS)  # Kaldi numbers the variants of a phone in this order.
_MARK_LENGTH = 2
_SAMPLED_WORDS = 2000
_PHONES_SHOWN = 100


class PhoneSpeller:
    """Finds the phones for a line that has the model's phones, or words that sound like its word.

    `names` has those of the `phones` that have names, with or without marks such as _B.
    """

    def __init__(
        self,
        phones: Collection[int],
        names: Mapping[int, str],
        known: Mapping[str, Sequence[Phones]],
    ) -> None:
        self._known = known
        self._phones = phones
        self._names = names

    def __call__(self, entry: Pronunciation) -> Phones:
        """Return the ids of an entry's phones, each for its position in the word."""
        bases = self._bases_of(entry)
        variants = [self._variants[base] for base in bases]
        return tuple(
            by_mark.get(mark) or min(by_mark.values())
            for by_mark, mark in zip(variants, _marks(len(bases)), strict=True)
        )

    def unmarked(self, phones: Phones) -> tuple[str, ...]:
        """Return the phones as a lexicon would have them."""
        return tuple(self._parts[phone][0] for phone in phones)

    def _bases_of(self, entry: Pronunciation) -> list[str]:
        word, fields = quoted(entry.word), entry.phones
        bases = [self._base(field) or self._nearest(field) for field in fields]
        if all(bases):
            for field, base in zip(fields, bases, strict=True):
                if not self._base(field):
                    log.warning("the model has no phone %s, so %s is used", quoted(field), base)
            return bases
        if all(field in self._known for field in fields):
            log.warning("%s is taken to sound like the words %s", word, quoted(" ".join(fields)))
            return [base for field in fields for base in self.unmarked(self._known[field][0])]
        if self._has_names:
            raise InputError(
                f"{word} has the phone {quoted(fields[bases.index('')])}, which the model lacks; "
                "give words of the model that sound like it, or these phones: "
                + some_of(list(self._variants), _PHONES_SHOWN)
            )
        lacking = next(field for field in fields if field not in self._known)
        raise InputError(
            f"{word} cannot be given by phones, since the model has no phones.txt to name them; "
            f"give words of the model that sound like it, which {quoted(lacking)} is not"
        )

    @cached_property
    def _parts(self) -> dict[int, tuple[str, str]]:
        """Each phone's name without its mark, and the mark."""
        marks = {phone: name[-_MARK_LENGTH:] for phone, name in self._names.items()}
        marks = {phone: mark for phone, mark in marks.items() if mark in _MARKS}
        if not self._names:
            marks = self._marks_by_use()
        parts = {}
        for phone in self._phones:
            mark = marks.get(phone, "")
            base = self._names.get(phone, str(phone)).removesuffix(mark)
            if mark and base == str(phone):  # It has no name, so it goes by its first variant.
                base = str(phone - _MARKS.index(mark))
            parts[phone] = base, mark
        return parts

    def _marks_by_use(self) -> dict[int, str]:
        """Return the marks of a model that says nothing of its phones, if its words show any."""
        marks: dict[int, str] = {}
        for word in islice(self._known, 0, None, len(self._known) // _SAMPLED_WORDS + 1):
            for phones in self._known[word]:
                for phone, mark in zip(phones, _marks(len(phones)), strict=True):
                    first = phone - _MARKS.index(mark)
                    for variant, its_mark in enumerate(_MARKS, first):
                        if marks.setdefault(variant, its_mark) != its_mark:
                            return {}
        return marks

    @cached_property
    def _variants(self) -> dict[str, dict[str, int]]:
        variants: dict[str, dict[str, int]] = defaultdict(dict)
        for phone, (base, mark) in self._parts.items():
            variants[base][mark] = phone
        return dict(variants)

    @cached_property
    def _has_names(self) -> bool:
        return any(not base.isdigit() for base in self._variants)

    def _base(self, name: str) -> str:
        """Return the base that a name stands for, or the empty string. It may have a mark."""
        if not self._has_names:
            return self._parts.get(int(name) if name.isdecimal() else 0, ("", ""))[0]
        unmarked = name[:-_MARK_LENGTH] if name.endswith(_MARKS) else name
        return next((form for form in (name, unmarked) if form in self._variants), "")

    def _nearest(self, name: str) -> str:
        """Return a base that differs only in letter case, or in having a stress mark or none."""
        by_lower_case = {base.lower(): base for base in self._variants if self._has_names}
        lower = name.lower()
        forms = lower, lower.rstrip(string.digits), f"{lower}1"
        return next(filter(None, map(by_lower_case.get, forms)), "")


def _marks(length: int) -> list[str]:
    begin, end, internal, singleton = _MARKS
    return [singleton] if length == 1 else [begin, *[internal] * (length - 2), end]
