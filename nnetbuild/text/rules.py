"""The steps by which text is made to match a model's words, and the file that stores them."""

import re
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self, get_args

from nnetbuild.errors import InputError, located, quoted
from nnetbuild.io.atomic import write_json
from nnetbuild.io.records import blaming, read_record

VERSION = 1
DEFAULT_LANGUAGE = "en"

LetterCase = Literal["lower", "upper", "mixed"]

_LANGUAGE = re.compile(r"[a-z]{2,3}(_[A-Za-z0-9]{2,8})*")
_SHARE_IN_ONE_CASE = 0.98
_DOTLESS_I_LANGUAGES = ("az", "tr")
_DOTTED, _DOTLESS = "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}", "\N{LATIN SMALL LETTER DOTLESS I}"


@dataclass(frozen=True, kw_only=True)
class TextRules:
    """How to write what a vocabulary does not have as it stands."""

    language: str = DEFAULT_LANGUAGE  # In which numbers are spelled out.
    letter_case: LetterCase = "lower"
    apostrophes: bool = True  # Whether words have them.
    further_words: tuple[str, ...] = ()  # Of the lexicon, which the graph lacks, such as x-ray.

    def __post_init__(self) -> None:
        if not isinstance(self.language, str) or not _LANGUAGE.fullmatch(self.language):
            given = quoted(str(self.language))
            raise InputError(f"the language must be a code, such as en, de or pt-BR, not {given}")
        if self.letter_case not in get_args(LetterCase) or not isinstance(self.apostrophes, bool):
            raise InputError("letter_case is lower, upper or mixed, and apostrophes true or false")

    @classmethod
    def of(cls, vocabulary: Collection[str], language: str | None = None) -> Self:
        """Return the rules that a vocabulary follows."""
        base, *rest = re.split("[-_]", language or DEFAULT_LANGUAGE)
        return cls(
            language="_".join([base.lower(), *rest]),
            letter_case=letter_case_of(vocabulary),
            apostrophes=not vocabulary or any(re.search("['\u2019]", w) for w in vocabulary),
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read what `write` wrote."""
        fields = read_record(path)
        with located(path), blaming(path):
            if fields.pop("version") != VERSION:
                raise InputError("a later nnetbuild wrote this; upgrade to read it")
            further_words = tuple(map(str, fields.pop("further_words", ())))
            return cls(**fields, further_words=further_words)

    def write(self, path: Path) -> None:
        """Store the rules, with the format's version."""
        write_json(path, {"version": VERSION, **asdict(self)})

    def in_case(self, word: str) -> str:
        """Return a word in the vocabulary's letter case."""
        if self.letter_case == "upper":
            return (word.replace("i", _DOTTED) if self._has_dotless_i else word).upper()
        return self.lowered(word) if self.letter_case == "lower" else word

    def lowered(self, word: str) -> str:
        """Return a word in lower case, as the language has it."""
        if self._has_dotless_i:
            word = word.replace("I", _DOTLESS)
        return word.replace(_DOTTED, "i").lower()

    @property
    def _has_dotless_i(self) -> bool:
        return self.language.partition("_")[0] in _DOTLESS_I_LANGUAGES


def letter_case_of(words: Collection[str]) -> LetterCase:
    """Return the case that nearly all of some words are in, apart from tags and such as !SIL."""
    cased = [word for word in words if word[0].isalpha() and word.lower() != word.upper()]
    if sum(map(str.islower, cased)) >= _SHARE_IN_ONE_CASE * len(cased):
        return "lower"
    return "upper" if sum(map(str.isupper, cased)) >= _SHARE_IN_ONE_CASE * len(cased) else "mixed"
