"""The ARPA format of language models: its header, its sections and the line of an n-gram."""

import logging
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from nnetbuild.errors import InputError, quoted
from nnetbuild.io.text import Place, read_lines, words_of
from nnetbuild.settings import parse_scalar

log = logging.getLogger(__name__)

SENTENCE_START = "<s>"
SENTENCE_END = "</s>"
SENTENCE_MARKS = (SENTENCE_START, SENTENCE_END)
LOG_ZERO = -99.0  # The format's log probability for what cannot happen.
LARGEST_NUMBER = 1e30  # It must fit in single precision.

# A model's graph has its own use for these symbols, so they cannot be words.
EPSILON = "<eps>"
BACKOFF = "#0"
RESERVED = frozenset([EPSILON, BACKOFF])

_FIELD = re.compile(r"[^ \t]+")
_COUNT_LINE = re.compile(r"ngram\s*[0-9]{1,2}\s*=\s*(?P<count>[0-9]{1,12})")


class Section(NamedTuple):
    """The part of a file that holds the n-grams of one order."""

    order: int
    is_highest: bool
    heading: Place


class Ngram(NamedTuple):
    """A line of a section. Its logarithms are to base 10."""

    words: list[str]
    log_probability: float
    backoff: float | None


class ArpaReader:
    """Goes through an ARPA file once, checking it. `counts` has the header's count for each order.

    For each of `sections()`, call `next_ngram()` until it returns None. A faster parser may
    supply the `lines` and take n-grams out of them itself, if it tells `count_ngrams` how many.
    """

    def __init__(self, path: Path, lines: Iterator[tuple[Place, str]] | None = None) -> None:
        self._path = path
        self._lines = read_lines(path) if lines is None else lines
        self._order = 0
        self._num_read = 0
        self.counts = self._read_header()

    def sections(self) -> Iterator[Section]:
        """Yield each section, and check its length once the caller has read its n-grams."""
        for order, count in enumerate(self.counts, 1):
            self._expect(f"\\{order}-grams:")
            section = Section(order, is_highest=order == len(self.counts), heading=self.place)
            self._order = order
            self._num_read = 0
            yield section
            problem = f"there are {self._num_read} {order}-grams, but the header says {count}"
            if self._num_read > count:
                raise InputError(problem, section.heading)
            if self._num_read < count:  # As after filtering. A file that is cut has no \end\.
                log.warning("%s: %s", section.heading, problem)
        self._expect("\\end\\")

    def next_ngram(self) -> Ngram | None:
        """Return the section's next n-gram, or None at its end."""
        self._advance()
        if self._line.startswith("\\"):
            return None
        self._num_read += 1
        try:  # On every line, `located` would be slow.
            return _parse_line(self._whole_line, self._order)
        except InputError as error:
            raise InputError(error.problem, self.place) from None

    def count_ngrams(self, count: int) -> None:
        """Note that this many n-grams of the section were read by other means."""
        self._num_read += count

    def _read_header(self) -> list[int]:
        """Return the number of n-grams of each order, and stop at the line after them."""
        if not any(line.strip() == "\\data\\" for _, line in self._lines):
            raise InputError("this is not an ARPA model: it has no \\data\\ line", self._path)
        counts = []
        self._advance()
        while match := _COUNT_LINE.fullmatch(self._line):
            counts.append(int(match["count"]))
            self._advance()
        if not counts:
            raise InputError(f"expected 'ngram 1=COUNT', found {quoted(self._line)}", self.place)
        return counts

    def _advance(self) -> None:
        """Move to the next line that is not blank."""
        for place, line in self._lines:
            self.place = place
            self._whole_line = line
            self._line = line.strip()
            if self._line:
                return
        raise InputError("the model is truncated: it has no \\end\\ line", self._path)

    def _expect(self, heading: str) -> None:
        if self._line != heading:
            raise InputError(f"expected {heading}, found {quoted(self._line)}", self.place)


def arpa_words(path: Path) -> set[str]:
    """Return the words of an ARPA model, having checked the whole file."""
    reader = ArpaReader(path)
    words = set()
    for section in reader.sections():
        while ngram := reader.next_ngram():
            if section.order == 1:
                words.update(ngram.words)
    return words - set(SENTENCE_MARKS)


def _parse_line(line: str, order: int) -> Ngram:
    """Return a line's n-gram. As in Kaldi, a no-break space or its like is part of a word.

    Such spaces divide the fields only of a line that otherwise makes no sense.
    """
    if not line.isascii():
        with suppress(InputError):
            return _parse_ngram(_FIELD.findall(unicodedata.normalize("NFC", line)), order)
    return _parse_ngram(words_of(line), order)


def _parse_ngram(fields: list[str], order: int) -> Ngram:
    has_backoff = len(fields) == order + 2
    if not has_backoff and len(fields) != order + 1:
        raise InputError(f"expected a log probability, {order} words and perhaps a backoff weight")
    if not RESERVED.isdisjoint(fields):
        symbol = min(RESERVED.intersection(fields))
        raise InputError(f"{quoted(symbol)} is reserved, and cannot be a word")
    log_probability = _parse_log(fields[0])
    backoff = _parse_log(fields[-1]) if has_backoff else None
    if abs(log_probability) > LARGEST_NUMBER or abs(backoff or 0.0) > LARGEST_NUMBER:
        raise InputError("a log probability is out of range")
    return Ngram(fields[1 : order + 1], log_probability, backoff)


@lru_cache(maxsize=1 << 14)  # A model with three decimals has only a few thousand numbers.
def _parse_log(text: str) -> float:
    if text.lower() == "-inf":
        return LOG_ZERO
    number: float = parse_scalar(text, float, "a log probability")
    return number
