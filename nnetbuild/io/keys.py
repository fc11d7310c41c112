"""Keys, such as utterance ids, whose accents one file composes and another does not.

macOS decomposes the accents in file names, so ids made from those differ from typed ones.
"""

import unicodedata
from collections.abc import Iterable
from typing import TypeVar

Value = TypeVar("Value")


class Spellings:
    """Known keys, which keep their spelling, since other programs compare them byte by byte."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._accented = {key for key in keys if not key.isascii()}
        self._by_composed = {composed(key): key for key in sorted(self._accented)}

    def __call__(self, key: str) -> str:
        """Return the known key that differs from this one only in composition, or else this one."""
        if key in self._accented:
            return key
        return self._by_composed.get(composed(key), key)


def respelled(table: dict[str, Value], keys: Iterable[str]) -> dict[str, Value]:
    """Return a table with its keys spelled as they are in `keys`."""
    if all(map(str.isascii, table)):
        return table
    spelling = Spellings(keys)
    return {spelling(key): value for key, value in table.items()}


def composed(key: str) -> str:
    """Return the one form that all of a key's spellings have in common."""
    return unicodedata.normalize("NFC", key)
