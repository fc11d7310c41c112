"""A large ARPA model as sorted arrays: 8 bytes for an n-gram of the highest order, or else 20."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, quoted
from nnetbuild.io.text import Place, read_blocks
from nnetbuild.lm.arpa import SENTENCE_END, SENTENCE_START, Section
from nnetbuild.lm.arpa_scanner import NO_ID, ArpaScanner, Ngrams
from nnetbuild.lm.const_arpa_writing import NgramTree
from nnetbuild.lm.scorer import LEAF, ROOT, NgramModel

_WORD_BITS = 31
_WORD_MASK = (1 << _WORD_BITS) - 1
_MAX_ID = _WORD_MASK - 2  # It leaves room for <s> and </s>, if they have no ids.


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
        levels = _read_levels(path, word_ids)

        # Python indexes a memoryview several times faster than an array.
        self._order = len(levels)
        self._num_unigrams = len(levels[0].keys)
        self._first_child = _first_children(levels).data
        self._backoffs = np.concatenate([level.backoffs for level in levels]).data
        self._words = np.concatenate([_last_words(level.keys) for level in levels]).data
        log_probabilities = [level.log_probabilities for level in levels]
        del levels
        self._log_probabilities = np.concatenate(log_probabilities).data
        if not (self.has_word(word_ids[SENTENCE_START]) and self.has_word(word_ids[SENTENCE_END])):
            raise InputError("the language model needs the unigrams <s> and </s>", path)

    def tree(self) -> NgramTree:
        """Return the model's arrays, to be written in another form."""
        return NgramTree(
            words=np.asarray(self._words),
            log_probabilities=np.asarray(self._log_probabilities),
            backoffs=np.asarray(self._backoffs),
            first_child=np.asarray(self._first_child),
            num_unigrams=self._num_unigrams,
            order=self._order,
            start_word=self._start_word,
            end_word=self._end_word,
            unknown_word=self._unknown_word if self.has_unknown_word else None,
        )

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


def _read_levels(path: Path, word_ids: Mapping[str, int]) -> list[_Level]:
    levels: list[_Level] = []
    with closing(read_blocks(path)) as blocks:
        for section, batches in ArpaScanner(path, blocks, word_ids).sections():
            levels.append(_read_level(section, batches, levels))
            _refuse_repeats(levels, word_ids, section.heading)
    return levels


def _read_level(section: Section, batches: Iterator[Ngrams], lower_levels: list[_Level]) -> _Level:
    """Return the level of a section's n-grams, less those with a word that has no id."""
    # These grow in place, where a list of blocks would need twice the memory to be joined.
    keys = bytearray()
    log_probabilities = bytearray()
    backoffs = bytearray()
    for ngrams in batches:
        if (ngrams.words == NO_ID).any():
            is_kept = (ngrams.words != NO_ID).all(axis=1)
            ngrams = Ngrams._make(array[is_kept] for array in ngrams)
        keys += _keys_of(ngrams, lower_levels, section.heading.path).data
        log_probabilities += ngrams.log_probabilities.data
        if not section.is_highest:
            backoffs += ngrams.backoffs.data

    sorted_keys = np.frombuffer(keys, np.int64)
    order = np.argsort(sorted_keys, kind="stable")  # Fast on what is nearly sorted, as most are.
    sorted_keys.sort(kind="stable")
    return _Level(
        keys=sorted_keys,
        log_probabilities=np.frombuffer(log_probabilities, np.float32)[order],
        backoffs=np.frombuffer(backoffs, np.float32)[order[:0] if section.is_highest else order],
    )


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
