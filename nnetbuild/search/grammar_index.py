"""A grammar in the form that composing on demand reads, and looking ahead into it."""

import math
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import as_int64, compiled_in_place
from nnetbuild.io.fst import Fst
from nnetbuild.io.ngram_fst import START, NgramFst, first_at_least, state_after

_BLOCK = 8  # How many arcs a leaf of the tree of sums has.
_ARCS_PER_PIECE = 1 << 18
_EXTREME_COST = 600.0  # Sums of probabilities within it neither vanish nor overflow.


class GrammarIndex(NamedTuple):
    """The arcs of a grammar, sorted by their input labels within each state.

    An n-gram model's arcs have no `outputs` or `targets`, and `ngrams` says where they lead. Any
    other grammar has an empty `ngrams`, and its epsilon arcs are among the rest.

    `sums` is a binary tree over blocks of arcs, which gives the probability of any range in a few
    steps. Node i is the sum of nodes 2i and 2i + 1, and the second half has the blocks themselves.
    """

    start: int
    first_arc: Array
    labels: Array
    costs: Array
    final_costs: Array
    sums: Array
    outputs: Array
    targets: Array
    ngrams: NgramFst

    @classmethod
    def of(cls, grammar: Fst | NgramFst) -> "GrammarIndex":
        """Index a grammar. An n-gram model's arrays are shared, and not copied."""
        if isinstance(grammar, NgramFst):
            start, ngrams = START, grammar
            labels, costs = grammar.words, grammar.costs
            outputs = targets = np.empty(0, np.int32)
        else:
            start, ngrams = grammar.start, _NO_NGRAMS
            arcs = grammar.sorted_by("input").arcs
            labels, outputs, costs, targets = (arcs[name].copy() for name in arcs.dtype.names or ())
        first_arc = grammar.first_arc.astype(np.uint32, copy=False)
        sums = _tree_of_sums(costs)
        return cls(
            start, first_arc, labels, costs, grammar.final_costs, sums, outputs, targets, ngrams
        )


_NO_NGRAMS = NgramFst._make(
    np.empty(0, t) for t in ("i4", "u4", "i4", "f4", "f4", "u4", "i4", "f4")
)


def _tree_of_sums(costs: Array) -> Array:
    num_blocks = len(costs) // _BLOCK
    sums = np.zeros(2 * num_blocks)
    for first in range(0, num_blocks * _BLOCK, _ARCS_PER_PIECE):
        piece = costs[first : min(first + _ARCS_PER_PIECE, num_blocks * _BLOCK)].astype(np.float64)
        blocks = np.exp(-piece.clip(-_EXTREME_COST, _EXTREME_COST)).reshape(-1, _BLOCK).sum(axis=1)
        sums[num_blocks + first // _BLOCK :][: len(blocks)] = blocks
    end = num_blocks
    while end > 1:
        first = (end + 1) // 2
        sums[first:end] = sums[2 * first : 2 * end : 2] + sums[2 * first + 1 : 2 * end : 2]
        end = first
    return sums


@compiled_in_place
def follow(grammar: GrammarIndex, state: int, arc: int) -> tuple[int, int]:
    """Return the output and the target of one of a state's arcs."""
    if len(grammar.targets):
        return as_int64(grammar.outputs[arc]), as_int64(grammar.targets[arc])
    word = as_int64(grammar.labels[arc])
    return word, state_after(grammar.ngrams, state, word)


@compiled_in_place
def first_ending_after(intervals: Array, first: int, end: int, label: int) -> int:
    """Return the index of the first of `intervals[first:end]` that is not wholly below a label."""
    while first < end:
        middle = (first + end) >> 1
        if intervals[middle]["end"] <= label:
            first = middle + 1
        else:
            end = middle
    return first


@compiled_in_place
def arcs_within(
    grammar: GrammarIndex, state: int, intervals: Array, interval: int, end_interval: int
) -> tuple[int, int, float]:
    """Find a state's arcs whose labels lie in `intervals[interval:end_interval]`.

    Return their number, the last of them, and the cost of all of them together.
    """
    labels = grammar.labels
    arc = as_int64(grammar.first_arc[state])
    end_arc = as_int64(grammar.first_arc[state + 1])
    count = last = 0
    probability = 0.0
    # Either list may be far the longer, so each in turn leaps to where the other has got.
    while interval < end_interval:
        arc = first_at_least(labels, arc, end_arc, as_int64(intervals[interval]["begin"]))
        if arc == end_arc:
            break
        end_label = as_int64(intervals[interval]["end"])
        if labels[arc] >= end_label:
            interval = first_ending_after(
                intervals, interval + 1, end_interval, as_int64(labels[arc])
            )
            continue
        after = first_at_least(labels, arc, end_arc, end_label)
        probability += _probability(grammar.costs, grammar.sums, arc, after)
        count += after - arc
        last = after - 1
        arc = after
        interval += 1
    return count, last, -math.log(probability) if probability else np.inf


@compiled_in_place
def _probability(costs: Array, sums: Array, first: int, end: int) -> float:
    """Return the summed probability of a range of arcs."""
    total = 0.0
    while first < end and first % _BLOCK:
        total += math.exp(-min(max(costs[first], -_EXTREME_COST), _EXTREME_COST))
        first += 1
    while first < end and end % _BLOCK:
        end -= 1
        total += math.exp(-min(max(costs[end], -_EXTREME_COST), _EXTREME_COST))
    low = len(sums) // 2 + first // _BLOCK
    high = len(sums) // 2 + end // _BLOCK
    while low < high:
        if low & 1:
            total += sums[low]
        if high & 1:
            total += sums[high - 1]
        low = (low + 1) >> 1
        high >>= 1
    return total
