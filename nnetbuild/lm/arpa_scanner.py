"""Reading the n-grams of a large ARPA file as arrays of word ids and numbers.

Compiled code takes the plain lines, which are nearly all. It stops at any other, and leaves that
to `ArpaReader`, which alone decides what is a heading and what is a mistake.
"""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.io.text import Place, without_marks
from nnetbuild.lm.arpa import LARGEST_NUMBER, LOG_ZERO, RESERVED, ArpaReader, Ngram, Section

NO_ID = -1  # Of a word that is not in the vocabulary.
_RESERVED_ID = -2

_SLOTS_PER_WORD = 4
_LN_10 = math.log(10)
_MOST_DECIMALS = 22  # A double holds the powers of ten exactly up to this one.
_POWERS_OF_TEN = np.array([*(10.0**power for power in range(_MOST_DECIMALS + 1)), math.nan])
_PLAIN_WORD = re.compile(r"[^\0- ]+")

# Compiled code compares bytes as numbers.
_NEWLINE = ord("\n")
_TAB = ord("\t")
_SPACE = ord(" ")  # The bytes below it are control characters.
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


class ArpaScanner:
    """Reads the file `path`, given as `blocks` of whole lines, and holds one of them at a time."""

    def __init__(self, path: Path, blocks: Iterator[str], word_ids: Mapping[str, int]) -> None:
        self._name = str(path)
        self._blocks = blocks
        self._word_ids = word_ids
        self._vocabulary = _vocabulary_of(word_ids)
        self._block = b""
        self._position = 0
        self._lines_read = 0
        self._reader = ArpaReader(path, self._lines())

    def sections(self) -> Iterator[tuple[Section, Iterator[Ngrams]]]:
        """Yield each section with its n-grams, all of which must be taken before the next."""
        for section in self._reader.sections():
            yield section, self._ngrams(section.order)
        for _ in self._blocks:  # The checksum of a gzip file is tested only at its end.
            pass

    def _ngrams(self, order: int) -> Iterator[Ngrams]:
        yield from self._plain_ngrams(order)
        while ngram := self._reader.next_ngram():
            yield self._as_arrays(ngram)
            yield from self._plain_ngrams(order)

    def _plain_ngrams(self, order: int) -> Iterator[Ngrams]:
        """Yield the n-grams up to the next line that the compiled code does not take."""
        while self._has_more():
            shortest_line = 2 * (order + 1)  # A byte for each field, and one after it.
            room = (len(self._block) - self._position) // shortest_line + 1
            ngrams = Ngrams(
                words=np.empty((room, order), np.int32),
                log_probabilities=np.empty(room, np.float32),
                backoffs=np.empty(room, np.float32),
                lines=np.empty(room, np.int64),
            )
            text = np.frombuffer(self._block, np.uint8)
            count, self._position, self._lines_read = _scan(
                text, self._position, self._lines_read, self._vocabulary, ngrams
            )
            self._reader.count_ngrams(count)
            yield Ngrams._make(array[:count] for array in ngrams)
            if self._position < len(self._block):
                return

    def _as_arrays(self, ngram: Ngram) -> Ngrams:
        ids = [self._word_ids.get(word, NO_ID) for word in ngram.words]
        return Ngrams(
            words=np.array([ids], np.int32),
            log_probabilities=np.array([ngram.log_probability * _LN_10], np.float32),
            backoffs=np.array([(ngram.backoff or 0.0) * _LN_10], np.float32),
            lines=np.array([self._lines_read]),
        )

    def _lines(self) -> Iterator[tuple[Place, str]]:
        """Yield the lines that the compiled code has not taken, as `read_lines` would."""
        while self._has_more():
            end = self._block.index(b"\n", self._position)
            line = self._block[self._position : end].decode()
            self._position = end + 1
            self._lines_read += 1
            place = Place(self._name, self._lines_read)
            yield place, without_marks(line)

    def _has_more(self) -> bool:
        """Read the next block if this one is used up, and say whether the file goes on."""
        if self._position == len(self._block):
            text = next(self._blocks, "")
            self._block = unicodedata.normalize("NFC", text).encode()
            self._position = 0
        return bool(self._block)


def _vocabulary_of(word_ids: Mapping[str, int]) -> _Vocabulary:
    ids = {**word_ids, **dict.fromkeys(RESERVED, _RESERVED_ID)}
    num_slots = 1 << (_SLOTS_PER_WORD * len(ids)).bit_length()
    vocabulary = _Vocabulary(np.zeros(num_slots, np.uint64), np.full(num_slots, NO_ID, np.int32))
    # A word with a control character is only on lines that the compiled code does not take.
    words = [word for word in ids if _PLAIN_WORD.fullmatch(word)]
    text = np.frombuffer("".join(f"{word}\n" for word in words).encode(), np.uint8)
    _enter_words(text, np.array([ids[word] for word in words], np.int32), vocabulary)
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
) -> tuple[int, int, int]:
    """Fill in `ngrams` from the lines at `position`, and stop before one that is not plain.

    Return the number of n-grams, the new position and the new number of lines read.
    """
    digests, ids = vocabulary
    words, log_probabilities, backoffs, lines = ngrams
    count = 0
    while position < len(text):
        cursor = _skip_blanks(text, position)
        if text[cursor] != _NEWLINE:
            log_probability, cursor = _number(text, cursor)
            for index in range(words.shape[1]):
                first = _skip_blanks(text, cursor)
                digest, cursor = _digest_of_field(text, first)
                words[count, index] = ids[_slot_of(digests, digest)]
                if cursor == first or words[count, index] == _RESERVED_ID:
                    return count, position, lines_read
            backoff = 0.0
            cursor = _skip_blanks(text, cursor)
            if text[cursor] != _NEWLINE:
                backoff, cursor = _number(text, cursor)
                cursor = _skip_blanks(text, cursor)
            is_in_range = abs(log_probability) < LARGEST_NUMBER and abs(backoff) < LARGEST_NUMBER
            if text[cursor] != _NEWLINE or not is_in_range:
                return count, position, lines_read
            log_probabilities[count] = log_probability * _LN_10
            backoffs[count] = backoff * _LN_10
            lines[count] = lines_read + 1
            count += 1
        position = cursor + 1
        lines_read += 1
    return count, position, lines_read


@compiled
def _skip_blanks(text: Array, position: int) -> int:
    while text[position] == _SPACE or text[position] == _TAB:
        position += 1
    return position


@compiled
def _digest_of_field(text: Array, position: int) -> tuple[np.uint64, int]:
    """Return the FNV-1a digest of the field that begins here, and where it ends."""
    digest = np.uint64(0xCBF29CE484222325)
    while text[position] > _SPACE:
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
    """Return the value of the field that begins here and where it ends, or NaN if it has none."""
    sign, first = _sign(text, position)
    if sign < 0 and _is_inf(text, first):
        return LOG_ZERO, first + len("inf")

    value, position = _digits(text, first, 0.0)
    is_number = position > first
    if text[position] == _POINT:
        first = position + 1
        value, position = _digits(text, first, value)
        # The operator would check for zero, and code that can raise is much slower to call.
        value = np.divide(value, _POWERS_OF_TEN[min(position - first, _MOST_DECIMALS + 1)])
        is_number |= position > first
    if text[position] | _LOWER_CASE == _LETTER_E:
        exponent_sign, first = _sign(text, position + 1)
        exponent, position = _digits(text, first, 0.0)
        value *= 10.0 ** (exponent_sign * exponent)
        is_number &= position > first
    return sign * value if is_number and text[position] <= _SPACE else math.nan, position


@compiled
def _is_inf(text: Array, position: int) -> bool:
    """Say whether the field that begins here is "inf", in any letter case."""
    return bool(
        text[position] | _LOWER_CASE == _LETTER_I
        and text[position + 1] | _LOWER_CASE == _LETTER_N
        and text[position + 2] | _LOWER_CASE == _LETTER_F
        and text[position + 3] <= _SPACE
    )
