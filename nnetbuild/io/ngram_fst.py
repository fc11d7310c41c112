"""OpenFst's `ngram` files: a back-off language model that stores no arc's target.

A state is a history of words. The states form a tree, in which a parent's history lacks the oldest
word of its child's, and they are numbered level by level. State 0 has the empty history. State 1
is the start, whose one word is 0. The file gives the tree's shape and each state's number of arcs
in unary: a 1 for each child or arc, and then a 0.
"""

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import as_int64, compiled, compiled_in_place
from nnetbuild.io.atomic import atomic_write
from nnetbuild.io.fst import ARC, Fst, are_costs, is_sorted_within
from nnetbuild.io.fst_header import Header
from nnetbuild.io.mapped import MappedReader

NGRAM_KIND = "ngram"
ROOT = 0
START = 1

_VERSION = 4
# It is an expanded acceptor, deterministic, with epsilons, and sorted on both sides.
_PROPERTIES = 1 | sum(1 << bit for bit in (16, 18, 20, 22, 24, 26, 28, 30))
_SIZES = struct.Struct("<QQQ")  # States, arcs with words, and final states.
_BITS_PER_BLOCK = 64


class NgramFst(NamedTuple):
    """The arrays of such a model.

    State s has the arcs `first_arc[s]:first_arc[s + 1]` of `words` and `costs`, sorted by word,
    and backs off to its parent. Its children are the states `first_child[s]:first_child[s + 1]`,
    sorted by their oldest words.
    """

    parents: Array
    first_child: Array
    oldest_words: Array
    backoff_costs: Array
    final_costs: Array
    first_arc: Array
    words: Array
    costs: Array

    def to_fst(self) -> Fst:
        """Return the acceptor with every arc's target, which backs off by epsilons."""
        first_arc = self.first_arc + np.maximum(np.arange(len(self.first_arc)) - 1, 0)
        arcs = np.empty(first_arc[-1], ARC)
        _fill_arcs(self, arcs)
        return Fst(START, first_arc, arcs, self.final_costs)


@compiled_in_place
def first_at_least(values: Array, first: int, end: int, wanted: int) -> int:
    """Return the index of the first of the sorted `values[first:end]` not below `wanted`."""
    while first < end:
        middle = (first + end) >> 1
        if values[middle] < wanted:
            first = middle + 1
        else:
            end = middle
    return first


@compiled_in_place
def state_after(model: NgramFst, state: int, word: int) -> int:
    """Return the state with the longest history that ends as that of `state` and then `word`."""
    reached = as_int64(ROOT)
    matched = as_int64(ROOT)  # The ancestor of `state` whose history has been matched.
    while True:
        first = as_int64(model.first_child[reached])
        end = as_int64(model.first_child[reached + 1])
        child = first_at_least(model.oldest_words, first, end, word)
        if child == end or model.oldest_words[child] != word:
            break
        reached = as_int64(child)
        if matched == state:
            break
        longer = as_int64(state)
        while model.parents[longer] != matched:
            longer = as_int64(model.parents[longer])
        matched = longer
        word = model.oldest_words[matched]
    return int(reached)


@compiled
def _fill_arcs(model: NgramFst, arcs: Array) -> None:
    count = 0
    for state in range(len(model.parents)):
        first = as_int64(model.first_arc[state])
        for index in range(first - (state != ROOT), as_int64(model.first_arc[state + 1])):
            arc = arcs[count]
            count += 1
            is_backoff = index < first
            word = as_int64(0 if is_backoff else model.words[index])
            arc["input"] = arc["output"] = word
            arc["cost"] = model.backoff_costs[state] if is_backoff else model.costs[index]
            arc["target"] = model.parents[state] if is_backoff else state_after(model, state, word)


def read_ngram_body(reader: MappedReader) -> NgramFst:
    """Read and check what follows the header. The words and costs stay in the mapped file."""
    num_states, num_arcs, num_final = reader.unpack(_SIZES)
    # Each list in unary comes after one for a parent of the root.
    child_bounds = _read_unary(reader, num_states + 1, num_states)
    first_arc = _read_unary(reader, num_states + 1, num_arcs)
    is_final = _read_bits(reader, num_states)
    oldest_words = reader.array("<i4", num_states + 1)[:-1]
    words = reader.array("<i4", num_arcs)
    backoff_costs = reader.array("<f4", num_states + 1)[:-1]
    final_values = reader.array("<f4", num_final)
    costs = reader.array("<f4", num_arcs + 1)[:-1]
    if not (
        num_states > START
        and child_bounds[0] == 1
        and (child_bounds[:-1] > np.arange(num_states)).all()  # A parent comes before its child.
        and first_arc[0] == 0
        and np.count_nonzero(is_final) == num_final
        and words.min(initial=1) > 0
        and is_sorted_within(words, first_arc)
        and are_costs(backoff_costs, final_values, costs)
    ):
        raise reader.error("the n-gram model is damaged")
    parents = np.zeros(num_states, np.int32)
    parents[1:] = np.repeat(np.arange(num_states, dtype=np.int32), np.diff(child_bounds))
    final_costs = np.full(num_states, np.inf, np.float32)
    final_costs[is_final] = final_values
    return NgramFst(
        parents, child_bounds, oldest_words, backoff_costs, final_costs, first_arc, words, costs
    )


def write_ngram_fst(path: Path, model: NgramFst, symbols: Mapping[int, str] | None) -> None:
    """Write such a model atomically, with the names of its words if they are given."""
    num_states = len(model.parents)
    is_final = model.final_costs < np.inf
    header = Header(NGRAM_KIND, _VERSION, _PROPERTIES, START, num_states, symbols=symbols)
    unused = bytes(4)
    with atomic_write(path) as file:
        file.write(header.to_bytes(names_inputs=True))
        file.write(_SIZES.pack(num_states, len(model.words), np.count_nonzero(is_final)))
        file.write(_unary(model.first_child) + _unary(model.first_arc) + _packed(is_final))
        file.write(model.oldest_words.astype("<i4").tobytes() + unused)
        file.write(model.words.astype("<i4").tobytes())
        file.write(model.backoff_costs.astype("<f4").tobytes() + unused)
        file.write(model.final_costs[is_final].astype("<f4").tobytes())
        file.write(model.costs.astype("<f4").tobytes() + unused)


def _read_bits(reader: MappedReader, count: int) -> Array:
    size = -(-count // _BITS_PER_BLOCK) * _BITS_PER_BLOCK // 8
    return np.unpackbits(reader.array(np.uint8, size), count=count, bitorder="little").view(bool)


def _read_unary(reader: MappedReader, num_lists: int, num_items: int) -> Array:
    """Return how many items there are up to the end of each list."""
    zeros = np.flatnonzero(~_read_bits(reader, num_lists + num_items))
    if len(zeros) != num_lists or zeros[-1] != num_lists + num_items - 1:
        raise reader.error("the n-gram model is damaged")
    return (zeros - np.arange(num_lists)).astype(np.uint32)


def _unary(ends: Array) -> bytes:
    bits = np.ones(len(ends) + int(ends[-1]), bool)
    bits[ends + np.arange(len(ends))] = False
    return _packed(bits)


def _packed(bits: Array) -> bytes:
    padded = np.pad(bits, (0, -len(bits) % _BITS_PER_BLOCK))
    return np.packbits(padded, bitorder="little").tobytes()
