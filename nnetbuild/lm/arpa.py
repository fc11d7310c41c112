"""Reading and checking a language model in the ARPA format."""

import re
from collections.abc import Iterator
from pathlib import Path

from nnetbuild.errors import InputError, located, quoted
from nnetbuild.io.text import read_lines, words_of
from nnetbuild.settings import parse_scalar

SENTENCE_START = "<s>"
SENTENCE_END = "</s>"
SENTENCE_MARKS = (SENTENCE_START, SENTENCE_END)
LOG_ZERO = -99.0  # The format's log probability for what cannot happen.

# A model's graph has its own use for these symbols, so they cannot be words.
EPSILON = "<eps>"
BACKOFF = "#0"

_COUNT_LINE = re.compile(r"ngram\s*[0-9]{1,2}\s*=\s*(?P<count>[0-9]{1,12})")
_LARGEST_NUMBER = 1e30  # It must fit in single precision.


class ArpaReader:
    """Goes through an ARPA file once, checking it. `unigrams` holds the words met so far."""

    def __init__(self, path: Path) -> None:
        self.unigrams: set[str] = set()
        self._path = path
        self._lines = ((place, line.strip()) for place, line in read_lines(path) if line.strip())

    def strict_lines(self) -> Iterator[str]:
        """Yield the model without comments, and with the tabs that stricter readers need."""
        counts = self._read_header()
        yield "\\data\\"
        for order, count in enumerate(counts, 1):
            yield f"ngram {order}={count}"
        for order, count in enumerate(counts, 1):
            yield from self._section(order, count, is_highest=order == len(counts))
        self._expect("\\end\\")
        yield "\n\\end\\"

    def _read_header(self) -> list[int]:
        """Return the number of n-grams of each order, and stop at the line after them."""
        if not any(line == "\\data\\" for _, line in self._lines):
            raise InputError("this is not an ARPA model: it has no \\data\\ line", self._path)
        counts = []
        self._advance()
        while match := _COUNT_LINE.fullmatch(self._line):
            counts.append(int(match["count"]))
            self._advance()
        if not counts:
            raise InputError(f"expected 'ngram 1=COUNT', found {quoted(self._line)}", self._place)
        return counts

    def _section(self, order: int, expected_count: int, is_highest: bool) -> Iterator[str]:
        """Yield the heading and the n-grams of one order, and stop at the line after them."""
        self._expect(f"\\{order}-grams:")
        yield f"\n{self._line}"
        heading_place = self._place
        count = 0
        self._advance()
        while not self._line.startswith("\\"):
            fields = words_of(self._line)
            with located(self._place):
                ngram = _strict_ngram(fields, order, is_highest)
            yield ngram
            if order == 1:
                self.unigrams.add(fields[1])
            count += 1
            self._advance()
        if count != expected_count:
            raise InputError(
                f"there are {count} {order}-grams, but the header says {expected_count}",
                heading_place,
            )

    def _advance(self) -> None:
        """Move to the next line that is not blank."""
        following = next(self._lines, None)
        if following is None:
            raise InputError("the model is truncated: it has no \\end\\ line", self._path)
        self._place, self._line = following

    def _expect(self, heading: str) -> None:
        if self._line != heading:
            raise InputError(f"expected {heading}, found {quoted(self._line)}", self._place)


def _strict_ngram(fields: list[str], order: int, is_highest: bool) -> str:
    """Check an n-gram's fields, and return its line. One of the highest order cannot back off."""
    if len(fields) not in (order + 1, order + 2):
        raise InputError(f"expected a log probability, {order} words and perhaps a backoff weight")
    if reserved := {EPSILON, BACKOFF}.intersection(fields):
        raise InputError(f"{quoted(min(reserved))} is reserved, and cannot be a word")
    words = " ".join(fields[1 : order + 1])
    has_backoff = len(fields) == order + 2
    probability = _parse_log(fields[0])
    backoff = _parse_log(fields[-1]) if has_backoff else 0.0
    if max(abs(probability), abs(backoff)) > _LARGEST_NUMBER:
        raise InputError("a log probability is out of range")
    if has_backoff and not is_highest:
        return f"{probability}\t{words}\t{backoff}"
    return f"{probability}\t{words}"


def _parse_log(text: str) -> float:
    if text.lower() == "-inf":
        return LOG_ZERO
    number: float = parse_scalar(text, float, "a log probability")
    return number
