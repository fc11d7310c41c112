"""Reading the lines of a large ARPA file as arrays of word ids and numbers, in compiled code."""

import math
import unicodedata
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import BinaryIO, NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.errors import InputError, quoted
from nnetbuild.io.text import Place
from nnetbuild.lm.arpa import LOG_ZERO

NO_ID = -1  # Of a word that is not in the vocabulary.

_BLOCK_BYTES = 1 << 20
_SLOTS_PER_WORD = 4
_LARGEST_NUMBER = 1e30
_LN_10 = math.log(10)

# Compiled code compares bytes as numbers.
_NEWLINE = ord("\n")
_BACKSLASH = ord("\\")
_BLANKS = tuple(b" \t\r")
_PLUS, _MINUS, _POINT, _ZERO, _NINE = b"+-.09"
_LOWER_CASE = 0x20  # The bit that makes a letter so.
_LETTER_E, _LETTER_I, _LETTER_N, _LETTER_F = b"einf"


class Ngrams(NamedTuple):
    """Some n-grams of one order. Their logarithms are natural ones."""

    words: Array  # (n-grams, order)
    log_probabilities: Array
    backoffs: Array
    lines: Array  # Where each is in the file.


class _Vocabulary(NamedTuple):
    """A hash table with open addressing, from the 64-bit digest of a spelling to its id."""

    digests: Array
    ids: Array


class _Stop(IntEnum):
    """Why a scan has stopped."""

    END_OF_BLOCK = 0
    HEADING = 1
    WRONG_FIELDS = 2
    BAD_NUMBER = 3


class ArpaScanner:
    """A cursor over the lines of an ARPA file in UTF-8, which holds one block of it at a time."""

    def __init__(self, file: BinaryIO, name: str, word_ids: Mapping[str, int]) -> None:
        self._file = file
        self._name = name
        self._vocabulary = _vocabulary_of(word_ids)
        self._block = b""
        self._position = 0
        self._lines_read = 0

    @property
    def place(self) -> Place:
        """The last line that was read."""
        return Place(self._name, self._lines_read)

    def line(self) -> str | None:
        """Return the next line that is not blank, or None at the end of the file."""
        while self._has_more():
            end = self._block.index(b"\n", self._position) + 1
            line = self._block[self._position : end].decode(errors="replace")
            self._position = end
            self._lines_read += 1
            line = line.strip().strip("\ufeff\x1a")  # A byte order mark, and DOS's end of file.
            if line:
                return line
        return None

    def ngrams(self, order: int) -> Iterator[Ngrams]:
        """Yield the n-grams up to the next line that begins with a backslash."""
        while self._has_more():
            room = self._block.count(b"\n", self._position)
            ngrams = Ngrams(
                words=np.empty((room, order), np.int32),
                log_probabilities=np.empty(room, np.float32),
                backoffs=np.zeros(room, np.float32),
                lines=np.empty(room, np.int64),
            )
            text = np.frombuffer(self._block, np.uint8)
            stop, count, self._position, self._lines_read = _scan(
                text, self._position, self._lines_read, self._vocabulary, ngrams
            )
            yield Ngrams._make(array[:count] for array in ngrams)
            if stop == _Stop.HEADING:
                return
            if stop != _Stop.END_OF_BLOCK:
                raise self._bad_line(stop, order)

    def _bad_line(self, stop: _Stop, order: int) -> InputError:
        line = quoted(" ".join((self.line() or "").split()))
        if stop == _Stop.BAD_NUMBER:
            problem = f"a log probability or backoff weight is not a number in range: {line}"
        else:
            expected = f"a log probability, {order} words and perhaps a backoff weight"
            problem = f"expected {expected}, found {line}"
        place = self.place
        if self.line() is None:
            problem = "the model is truncated: it has no \\end\\ line"
        return InputError(problem, place)

    def _has_more(self) -> bool:
        """Read the next block if this one is used up. A block ends with a newline."""
        if self._position == len(self._block):
            self._block = self._file.read(_BLOCK_BYTES) + self._file.readline()
            self._position = 0
            if self._block and not self._block.endswith(b"\n"):
                self._block += b"\n"
        return bool(self._block)


def _vocabulary_of(word_ids: Mapping[str, int]) -> _Vocabulary:
    """Return the table of the words, each with its accents composed and decomposed."""
    spellings = {unicodedata.normalize("NFD", word): number for word, number in word_ids.items()}
    spellings.update(word_ids)
    num_slots = 1 << (_SLOTS_PER_WORD * len(spellings)).bit_length()
    vocabulary = _Vocabulary(np.zeros(num_slots, np.uint64), np.full(num_slots, NO_ID, np.int32))
    text = np.frombuffer("".join(f"{word}\n" for word in spellings).encode(), np.uint8)
    _enter_words(text, np.array(list(spellings.values()), np.int32), vocabulary)
    return vocabulary


@compiled
def _enter_words(text: Array, ids: Array, vocabulary: _Vocabulary) -> None:
    position = 0
    for number in ids:
        digest, end = _digest_of_field(text, position)
        slot = _slot_of(vocabulary.digests, digest)
        vocabulary.digests[slot] = digest
        vocabulary.ids[slot] = number
        position = end + 1


@compiled
def _scan(
    text: Array, position: int, lines_read: int, vocabulary: _Vocabulary, ngrams: Ngrams
) -> tuple[_Stop, int, int, int]:
    """Fill in `ngrams` from the lines at `position`, and stop before one that is not an n-gram.

    Return the reason, the number of n-grams, the new position and the new number of lines read.
    """
    digests, ids = vocabulary
    words, log_probabilities, backoffs, lines = ngrams
    count = 0
    while position < len(text):
        cursor = _skip_blanks(text, position)
        if text[cursor] == _BACKSLASH:
            return _Stop.HEADING, count, position, lines_read
        if text[cursor] != _NEWLINE:
            log_probability, cursor = _number(text, cursor)
            for index in range(words.shape[1]):
                cursor = _skip_blanks(text, cursor)
                if text[cursor] == _NEWLINE:
                    return _Stop.WRONG_FIELDS, count, position, lines_read
                digest, cursor = _digest_of_field(text, cursor)
                words[count, index] = ids[_slot_of(digests, digest)]
            backoff = 0.0
            cursor = _skip_blanks(text, cursor)
            if text[cursor] != _NEWLINE:
                backoff, cursor = _number(text, cursor)
                cursor = _skip_blanks(text, cursor)
            if text[cursor] != _NEWLINE:
                return _Stop.WRONG_FIELDS, count, position, lines_read
            if not (abs(log_probability) <= _LARGEST_NUMBER and abs(backoff) <= _LARGEST_NUMBER):
                return _Stop.BAD_NUMBER, count, position, lines_read
            log_probabilities[count] = log_probability * _LN_10
            backoffs[count] = backoff * _LN_10
            lines[count] = lines_read + 1
            count += 1
        position = cursor + 1
        lines_read += 1
    return _Stop.END_OF_BLOCK, count, position, lines_read


@compiled
def _is_blank(byte: int) -> bool:
    return byte in _BLANKS


@compiled
def _skip_blanks(text: Array, position: int) -> int:
    while _is_blank(text[position]):
        position += 1
    return position


@compiled
def _digest_of_field(text: Array, position: int) -> tuple[np.uint64, int]:
    """Return the FNV-1a digest of the field that begins here, and where it ends."""
    digest = np.uint64(0xCBF29CE484222325)
    while text[position] != _NEWLINE and not _is_blank(text[position]):
        digest = (digest ^ np.uint64(text[position])) * np.uint64(0x100000001B3)
        position += 1
    return digest, position


@compiled
def _slot_of(digests: Array, digest: np.uint64) -> int:
    """Return the slot that holds a digest, or the empty one where it belongs."""
    mask = len(digests) - 1
    slot = int(np.int64(digest ^ (digest >> np.uint64(32)))) & mask
    while digests[slot] and digests[slot] != digest:
        slot = (slot + 1) & mask
    return slot


@compiled
def _digits(text: Array, position: int, value: float) -> tuple[float, int]:
    """Return `value` with the digits that begin here appended, and where they end."""
    while _ZERO <= text[position] <= _NINE:
        value = 10 * value + (text[position] - _ZERO)
        position += 1
    return value, position


@compiled
def _sign(text: Array, position: int) -> tuple[float, int]:
    if text[position] == _MINUS:
        return -1.0, position + 1
    return 1.0, position + 1 if text[position] == _PLUS else position


@compiled
def _number(text: Array, position: int) -> tuple[float, int]:
    """Return the value of the field that begins here, or NaN if it has none, and where it ends."""
    _, end = _digest_of_field(text, position)
    sign, first = _sign(text, position)
    if (
        sign < 0
        and end - first == len("inf")
        and text[first] | _LOWER_CASE == _LETTER_I
        and text[first + 1] | _LOWER_CASE == _LETTER_N
        and text[first + 2] | _LOWER_CASE == _LETTER_F
    ):
        return LOG_ZERO, end

    value, position = _digits(text, first, 0.0)
    has_digits = position > first
    if text[position] == _POINT:
        first = position + 1
        value, position = _digits(text, first, value)
        value /= 10.0 ** (position - first)
        has_digits |= position > first
    if text[position] | _LOWER_CASE == _LETTER_E:
        exponent_sign, first = _sign(text, position + 1)
        exponent, position = _digits(text, first, 0.0)
        value *= 10.0 ** (exponent_sign * exponent)
        has_digits &= position > first
    return sign * value if has_digits and position == end else math.nan, end
