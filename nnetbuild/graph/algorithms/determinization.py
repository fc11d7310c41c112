"""Composing two graphs and determinizing the result, without ever holding the composition.

A state of the result stands for a subset: the paths of the composition that some input leads to.
What they have in common has gone onto the arcs already, and each keeps the rest of its cost and of
its words. Costs add up in the log semiring, so an arc has the probability of all that it begins.

An input epsilon is a label like any other. A subset is forgotten once its state has its arcs.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.errors import InputError
from nnetbuild.graph.algorithms.storage import (
    FIRST_SIZE,
    SLOT,
    ZERO,
    Graph,
    enlarged,
    finished,
    is_crowded,
    mixed,
    number_of,
    pair_digest,
    rehashed,
    set_arc,
    with_cost,
)
from nnetbuild.io.fst import ARC, Fst

_MAX_WORDS = 8  # That a path may hold back. With disambiguation symbols, it is two or three.
_PATH = np.dtype(
    [
        ("subset", "i4"),
        ("input", "i4"),  # Its latest.
        ("left", "i4"),  # The states that it has reached.
        ("right", "i4"),
        # The right side has moved alone, so the left may not. Else one path would be found twice.
        ("left_waits", "i4"),
        ("cost", "f4"),
        ("num_words", "i4"),
        ("words", "i4", _MAX_WORDS),
    ]
)
_END = -1  # The input of stopping in a final state, and the states after that.


class _AmbiguousError(Exception):
    """Some input has two outputs, or it takes too long to tell which it has."""


def determinized_composition(left: Fst, right: Fst) -> Fst:
    """Return the composition, with one arc for each input label in each state.

    It can have states from which no final state is reached.
    """
    try:
        graph = _determinize(Graph.of(_sorted(left, "output")), Graph.of(_sorted(right, "input")))
    except _AmbiguousError:
        raise InputError("the lexicon and grammar cannot be determinized") from None
    return graph.fst()


def _sorted(fst: Fst, label: str) -> Fst:
    """Return an FST with the possible arcs of each state in order of their "input" or "output"."""
    is_possible = fst.arcs["cost"] < np.inf
    keys = fst.sources << 32
    keys |= fst.arcs[label]
    order = np.argsort(keys, kind="stable")
    first_arc = fst.first_arc - np.searchsorted(np.flatnonzero(~is_possible), fst.first_arc)
    return replace(fst, first_arc=first_arc, arcs=fst.arcs[order[is_possible[order]]])


@compiled
def _determinize(left: Graph, right: Graph) -> Graph:
    first_arc = np.zeros(FIRST_SIZE, np.int64)
    arcs = np.empty(FIRST_SIZE, ARC)
    final_costs = np.empty(FIRST_SIZE, np.float32)
    table = np.zeros(FIRST_SIZE, SLOT)
    steps = np.empty(FIRST_SIZE, _PATH)  # The paths of one subset, each taken an arc further.

    # The paths of the states that have no arcs yet are `queue[head:tail]`.
    queue = np.zeros(FIRST_SIZE, _PATH)
    queue[0]["left"] = left.start
    queue[0]["right"] = right.start
    head = ZERO
    tail = head + 1
    num_states = number_of(table, _digest(queue, head, tail), ZERO) + 1
    num_arcs = 0

    while head < tail:
        state = queue[head]["subset"]
        num_steps = ZERO
        while head < tail and queue[head]["subset"] == state:
            needed = _add_steps(left, right, queue[head], steps, num_steps)
            if needed < len(steps):
                num_steps = needed
                head += 1
            else:
                steps = enlarged(steps, needed)
        _sort(steps, num_steps)
        num_steps = _merge_duplicates(steps, num_steps)

        if state + 2 > len(first_arc):
            first_arc = enlarged(first_arc, state + 2)
            final_costs = enlarged(final_costs, state + 2)
        if num_arcs + num_steps > len(arcs):
            arcs = enlarged(arcs, num_arcs + num_steps)
        if is_crowded(table, num_states + num_steps):
            table = rehashed(table, num_states + num_steps)
        if tail + num_steps > len(queue):
            queue = enlarged(queue[head:tail], tail - head + num_steps)
            tail -= head
            head = ZERO

        final_costs[state] = np.inf
        end = ZERO
        while end < num_steps:
            first = end
            label = steps[first]["input"]
            while end < num_steps and steps[end]["input"] == label:
                end += 1
            cost = _take_common_cost(steps, first, end)
            word = _take_common_word(steps, first, end)
            if label == _END and not word:
                final_costs[state] = cost
                continue
            target = number_of(table, _digest(steps, first, end), num_states)
            set_arc(arcs[num_arcs], max(label, 0), word, cost, target)
            num_arcs += 1
            if target == num_states:
                num_states += 1
                for index in range(first, end):
                    queue[tail] = steps[index]
                    queue[tail]["subset"] = target
                    tail += 1
        first_arc[state + 1] = num_arcs
    return finished(first_arc, arcs, final_costs, num_states)


@compiled
def _add_steps(left: Graph, right: Graph, path: Array, steps: Array, count: int) -> int:
    """Add each way on from a path to `steps[:count]`. Return the count, even if it overflows."""
    left_state = path["left"]
    right_state = path["right"]
    has_ended = left_state == _END
    final_cost = 0 if has_ended else left.final_costs[left_state] + right.final_costs[right_state]
    if final_cost < np.inf:
        step = _new_step(steps, count, path)
        step["input"] = step["left"] = step["right"] = _END
        step["cost"] += final_cost
        count += 1
    if has_ended:
        return count

    on_left = left.first_arc[left_state]
    left_end = left.first_arc[left_state + 1]
    while on_left < left_end and left.arcs[on_left]["output"] == 0:
        if not path["left_waits"]:
            _move_left(_new_step(steps, count, path), left.arcs[on_left])
            count += 1
        on_left += 1
    if on_left == left_end and left.final_costs[left_state] == np.inf:
        return count  # The left side has to move first, as it does inside a word.
    left_can_move_alone = on_left > left.first_arc[left_state]

    for on_right in range(right.first_arc[right_state], right.first_arc[right_state + 1]):
        arc = right.arcs[on_right]
        if arc["input"] == 0:
            step = _new_step(steps, count, path)
            _move_right(step, arc)
            step["left_waits"] = left_can_move_alone
            count += 1
            continue
        on_left = _first_with_output(left.arcs, on_left, left_end, arc["input"])
        for match in range(on_left, left_end):
            if left.arcs[match]["output"] != arc["input"]:
                break
            step = _new_step(steps, count, path)
            _move_left(step, left.arcs[match])
            _move_right(step, arc)
            count += 1
    return count


@compiled
def _first_with_output(arcs: Array, first: int, end: int, label: int) -> int:
    """Return the index of the first of the sorted `arcs[first:end]` whose output is not less."""
    while first < end:
        middle = (first + end) // 2
        if arcs[middle]["output"] < label:
            first = middle + 1
        else:
            end = middle
    return first


@compiled
def _new_step(steps: Array, count: int, path: Array) -> Any:
    """Return a copy of a path that is yet to move: `steps[count]`, or the last if that is past."""
    index = min(count, len(steps) - 1)
    steps[index] = path
    step = steps[index]
    step["input"] = 0
    step["left_waits"] = False
    return step


@compiled
def _move_left(path: Array, arc: Array) -> None:
    path["input"] = arc["input"]
    path["left"] = arc["target"]
    path["cost"] += arc["cost"]


@compiled
def _move_right(path: Array, arc: Array) -> None:
    path["right"] = arc["target"]
    path["cost"] += arc["cost"]
    if arc["output"]:
        if path["num_words"] == _MAX_WORDS:
            raise _AmbiguousError
        path["words"][path["num_words"]] = arc["output"]
        path["num_words"] += 1


@compiled
def _place(path: Array) -> tuple[Any, ...]:
    """Return what paths are sorted by. Those with the same place have the same future."""
    return path["input"], path["left"], path["right"], path["left_waits"]


@compiled
def _sort(paths: Array, count: int) -> None:
    """Shell sort `paths[:count]`, with the next item as scratch. Most have only one or two."""
    gap = count
    while gap > 1:
        gap = (gap + 1) // 3
        for unsorted in range(gap, count):
            paths[count] = paths[unsorted]
            index = unsorted
            while index >= gap and _place(paths[index - gap]) > _place(paths[count]):
                paths[index] = paths[index - gap]
                index -= gap
            paths[index] = paths[count]


@compiled
def _merge_duplicates(paths: Array, count: int) -> int:
    """Make one of all the sorted `paths[:count]` that have a place, and return the new count."""
    num_kept = min(count, 1)
    for index in range(1, count):
        path = paths[index]
        kept = paths[num_kept - 1]
        if _place(path) != _place(kept):
            paths[num_kept] = path
            num_kept += 1
        elif _words_digest(path) == _words_digest(kept):
            kept["cost"] = _either(kept["cost"], path["cost"])
        else:
            raise _AmbiguousError
    return num_kept


@compiled
def _either(cost: float, other_cost: float) -> float:
    """Return the cost of the sum of two probabilities."""
    return min(cost, other_cost) - math.log1p(math.exp(-abs(cost - other_cost)))


@compiled
def _take_common_cost(paths: Array, first: int, end: int) -> float:
    """Return the cost of all of `paths[first:end]` together, and subtract it from each."""
    total = float(np.float64(paths[first]["cost"]))
    for index in range(first + 1, end):
        total = _either(total, paths[index]["cost"])
    for index in range(first, end):
        paths[index]["cost"] -= total
    return total


@compiled
def _take_common_word(paths: Array, first: int, end: int) -> int:
    """Remove and return the word that all of `paths[first:end]` begin with, or else return 0."""
    word: int = paths[first]["words"][0]
    for index in range(first, end):
        if not paths[index]["num_words"] or paths[index]["words"][0] != word:
            return 0
    for index in range(first, end):
        path = paths[index]
        path["num_words"] -= 1
        for position in range(path["num_words"]):
            path["words"][position] = path["words"][position + 1]
    return word


@compiled
def _words_digest(path: Array) -> np.uint64:
    digest = np.uint64(0)
    for position in range(path["num_words"]):
        digest = mixed(digest, path["words"][position])
    return digest


@compiled
def _digest(paths: Array, first: int, end: int) -> np.uint64:
    """Return the digest of the subset `paths[first:end]`."""
    digest = np.uint64(0)
    for index in range(first, end):
        path = paths[index]
        digest = mixed(digest, pair_digest(2 * path["left"] + path["left_waits"], path["right"]))
        digest = with_cost(mixed(digest, _words_digest(path)), path["cost"])
    return digest
