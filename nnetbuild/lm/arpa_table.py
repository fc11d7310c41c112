"""A large ARPA model as sorted arrays: 8 bytes for an n-gram of the highest order, or else 20."""

import io
import re
from bisect import bisect_left
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, quoted
from nnetbuild.io.streams import open_file
from nnetbuild.io.text import Place, read_text
from nnetbuild.lm.arpa import SENTENCE_END, SENTENCE_START
from nnetbuild.lm.arpa_scanner import NO_ID, ArpaScanner, Ngrams
from nnetbuild.lm.scorer import LEAF, ROOT, NgramModel

_COUNT = re.compile(r"ngram\s*[0-9]{1,2}\s*=\s*([0-9]{1,12})")
_WORD_BITS = 31
_WORD_MASK = (1 << _WORD_BITS) - 1
_MAX_ID = _WORD_MASK - 2  # It leaves room for <s> and </s>, if they have no ids.
_HEAD_BYTES = 4096


class _Level(NamedTuple):
    """The n-grams of one order, sorted by their keys.

    A key holds the index of the n-gram's history in the level below, and then its last word.
    """

    keys: Array
    log_probabilities: Array
    backoffs: Array


class ArpaTable(NgramModel):
    """The model in an ARPA file, which may be gzipped, over the words that have an id.

    N-grams with any other word are dropped. The nodes are numbered level by level.
    """

    def __init__(self, path: Path, word_ids: Mapping[str, int], unknown_word: int | None) -> None:
        word_ids = {word: number for word, number in word_ids.items() if 0 < number < _MAX_ID}
        unused_id = max(word_ids.values(), default=0) + 1
        word_ids = {SENTENCE_START: unused_id, SENTENCE_END: unused_id + 1, **word_ids}
        super().__init__(word_ids[SENTENCE_START], word_ids[SENTENCE_END], unknown_word)
        with open_file(path) as file:
            scanner = ArpaScanner(_as_utf8(file, path), str(path), word_ids)
            levels = _read_levels(scanner, path, word_ids)

        # Python indexes a memoryview several times faster than an array.
        self._num_unigrams = len(levels[0].keys)
        self._first_child = _first_children(levels).data
        self._backoffs = np.concatenate([level.backoffs for level in levels]).data
        self._words = np.concatenate([_last_words(level.keys) for level in levels]).data
        log_probabilities = [level.log_probabilities for level in levels]
        del levels
        self._log_probabilities = np.concatenate(log_probabilities).data
        if not (self.has_word(word_ids[SENTENCE_START]) and self.has_word(word_ids[SENTENCE_END])):
            raise InputError("the language model needs the unigrams <s> and </s>", path)

    def _child(self, node: int, word: int) -> tuple[float, int] | None:
        if node == ROOT:
            first = 0
            end = self._num_unigrams
        else:
            first = self._first_child[node]
            end = self._first_child[node + 1]
        child = bisect_left(self._words, word, first, end)
        if child == end or self._words[child] != word:
            return None
        return self._log_probabilities[child], child if child < len(self._backoffs) else LEAF

    def _backoff(self, node: int) -> float:
        return self._backoffs[node]

    def _has_children(self, node: int) -> bool:
        return self._first_child[node] < self._first_child[node + 1]


def _as_utf8(file: BinaryIO, path: Path) -> BinaryIO:
    """Return the file, or a converted copy if it is in UTF-16 or has old Macintosh line endings."""
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    if b"\0" in head or b"\n" not in head:
        return io.BytesIO(read_text(path).encode())
    return file


def _read_levels(scanner: ArpaScanner, path: Path, word_ids: Mapping[str, int]) -> list[_Level]:
    while (line := scanner.line()) != "\\data\\":
        if line is None:
            raise InputError("this is not an ARPA model: it has no \\data\\ line", path)
    counts = []
    line = _next_line(scanner)
    while match := _COUNT.fullmatch(line):
        counts.append(int(match[1]))
        line = _next_line(scanner)
    if not counts:
        raise InputError(f"expected 'ngram 1=COUNT', found {quoted(line)}", scanner.place)

    levels: list[_Level] = []
    for order, count in enumerate(counts, 1):
        heading = scanner.place
        if line != f"\\{order}-grams:":
            raise InputError(f"expected \\{order}-grams:, found {quoted(line)}", heading)
        level, num_read = _read_level(scanner, levels, is_highest=order == len(counts))
        line = _next_line(scanner)
        if num_read != count:
            problem = f"there are {num_read} {order}-grams, but the header says {count}"
            raise InputError(problem, heading)
        levels.append(level)
        _refuse_repeats(levels, word_ids, heading)
    if line != "\\end\\":
        raise InputError(f"expected \\end\\, found {quoted(line)}", scanner.place)
    while scanner.line():  # The checksum of a gzip file is tested only at its end.
        pass
    return levels


def _next_line(scanner: ArpaScanner) -> str:
    line = scanner.line()
    if line is None:
        raise InputError("the model is truncated: it has no \\end\\ line", scanner.place)
    return line


def _read_level(
    scanner: ArpaScanner, lower_levels: list[_Level], *, is_highest: bool
) -> tuple[_Level, int]:
    """Return the next level, and the number of its n-grams with those that were dropped."""
    # These grow in place, where a list of blocks would need twice the memory to be joined.
    keys = bytearray()
    log_probabilities = bytearray()
    backoffs = bytearray()
    num_read = 0
    for ngrams in scanner.ngrams(len(lower_levels) + 1):
        num_read += len(ngrams.words)
        if (ngrams.words == NO_ID).any():
            is_kept = (ngrams.words != NO_ID).all(axis=1)
            ngrams = Ngrams._make(array[is_kept] for array in ngrams)
        keys += _keys_of(ngrams, lower_levels, scanner.place.path).data
        log_probabilities += ngrams.log_probabilities.data
        if not is_highest:
            backoffs += ngrams.backoffs.data

    sorted_keys = np.frombuffer(keys, np.int64)
    order = np.argsort(sorted_keys, kind="stable")  # Fast on what is nearly sorted, as most are.
    sorted_keys.sort(kind="stable")
    level = _Level(
        keys=sorted_keys,
        log_probabilities=np.frombuffer(log_probabilities, np.float32)[order],
        backoffs=np.frombuffer(backoffs, np.float32)[order[:0] if is_highest else order],
    )
    return level, num_read


def _keys_of(ngrams: Ngrams, lower_levels: list[_Level], path: str) -> Array:
    """Return the keys of some n-grams, by looking up ever longer beginnings of them."""
    keys = ngrams.words[:, 0].astype(np.int64)
    for length, level in enumerate(lower_levels, 1):
        indexes = np.searchsorted(level.keys, keys)
        is_present = indexes < len(level.keys)
        is_present[is_present] = level.keys[indexes[is_present]] == keys[is_present]
        if not is_present.all():
            place = Place(path, int(ngrams.lines[is_present.argmin()]))
            raise InputError(f"the model lacks the {length}-gram that this one begins with", place)
        keys = indexes << _WORD_BITS | ngrams.words[:, length]
    return keys


def _refuse_repeats(levels: list[_Level], word_ids: Mapping[str, int], heading: Place) -> None:
    """Raise an error that spells out an n-gram which the last level has twice."""
    keys = levels[-1].keys
    repeats = np.flatnonzero(keys[1:] == keys[:-1])
    if not len(repeats):
        return
    names = {number: word for word, number in word_ids.items()}
    words: list[str] = []
    index = repeats[0]
    for level in reversed(levels):
        words.insert(0, names[level.keys[index] & _WORD_MASK])
        index = level.keys[index] >> _WORD_BITS
    raise InputError(f"this section has {quoted(' '.join(words))} twice", heading)


def _last_words(keys: Array) -> Array:
    words: Array = keys.astype(np.int32)  # The low bits.
    words &= _WORD_MASK
    return words


def _first_children(levels: list[_Level]) -> Array:
    """Return the first child of each node below the highest level, and then the number of nodes."""
    pieces = []
    num_nodes = len(levels[0].keys)
    for parents, children in pairwise(levels):
        least_keys = np.arange(len(parents.keys)) << _WORD_BITS
        pieces.append(num_nodes + np.searchsorted(children.keys, least_keys))
        num_nodes += len(children.keys)
    return np.concatenate([*pieces, [num_nodes]])
