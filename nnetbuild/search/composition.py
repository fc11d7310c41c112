"""Working out the states of HCL composed with G, one by one, compiled by numba.

A state of the result is a state of each. HCL gives a word only once its sounds have told it from
all others, which is too late for the beam. So each step looks ahead: it pays what all the words
that can still come cost together in G, less what the steps before it paid, and it is dropped if
there are none. Once only one arc of G is left, G takes it at once, so that paths from different
histories can merge. These are the costs of OpenFst's look-ahead composition, which Vosk searches.

G takes its epsilon arcs only straight after a word, so that no path is found twice.
"""

from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import as_int64, compiled_in_place
from nnetbuild.io.ngram_fst import first_at_least
from nnetbuild.search.grammar_index import GrammarIndex, arcs_within, first_ending_after, follow

STATE = np.dtype(
    [
        ("left", "i4"),  # In HCL.
        ("right", "i4"),  # In G.
        ("awaited", "i4"),  # The label that G has taken and HCL has yet to give, or one below.
        ("word", "i4"),  # The output that goes with that label.
        ("paid", "f4"),  # In advance, toward the next word.
        ("is_expanded", "i4"),
    ]
)
AFTER_WORD = 0
_ANY_WORD = -1
_FREE = 0  # In a slot of the hash table. Others hold a state's number plus one.
_MANY_INTERVALS = 8  # With more, finding a known state is faster than looking ahead again.

COUNTS = np.dtype([(name, "i8") for name in ("states", "queued", "done", "arcs", "is_full")])


class Lexicon(NamedTuple):
    """The arrays of HCL. Inputs above `last_id` are disambiguation symbols, and become epsilon."""

    first_arc: Array
    arcs: Array
    final_costs: Array
    first_interval: Array
    intervals: Array
    final_label: int
    last_id: int


class Workspace(NamedTuple):
    """The states that have numbers, and the expansion that is being written."""

    counts: Array  # One record of `COUNTS`.
    states: Array
    slots: Array  # A hash table, twice as long as `states`, which is a power of two.
    queue: Array  # The states of the expansion. Those before `done` have their arcs.
    first_arc: Array
    final_costs: Array
    arcs: Array


@compiled_in_place
def expand_queued(lexicon: Lexicon, grammar: GrammarIndex, work: Workspace) -> bool:
    """Expand the queued states, and those that their epsilon arcs lead to.

    Return False if an array is full. A call with more room goes on from there.
    """
    counts = work.counts[0]
    counts["is_full"] = False
    while counts["done"] < counts["queued"]:
        done = counts["done"]
        counts["arcs"] = work.first_arc[done]
        state = work.states[work.queue[done]]
        _add_backoff_arcs(grammar, work, state)
        for index in range(lexicon.first_arc[state["left"]], lexicon.first_arc[state["left"] + 1]):
            _add_arcs_of(lexicon, grammar, work, as_int64(work.queue[done]), lexicon.arcs[index])
        if counts["is_full"]:
            return False
        final_cost = lexicon.final_costs[state["left"]] + grammar.final_costs[state["right"]]
        work.final_costs[done] = np.inf if state["awaited"] > 0 else final_cost - state["paid"]
        work.first_arc[done + 1] = counts["arcs"]
        counts["done"] += 1
    return True


@compiled_in_place
def _add_backoff_arcs(grammar: GrammarIndex, work: Workspace, state: Array) -> None:
    """Add the arcs on which only G moves."""
    if state["awaited"] != AFTER_WORD:
        return
    left, right = as_int64(state["left"]), as_int64(state["right"])
    none = as_int64(0)
    if len(grammar.ngrams.parents) and right:
        target = number_of(work, left, as_int64(grammar.ngrams.parents[right]), none, none, 0.0)
        _add_arc(work, none, none, np.float64(grammar.ngrams.backoff_costs[right]), target)
    for arc in range(as_int64(grammar.first_arc[right]), as_int64(grammar.first_arc[right + 1])):
        if grammar.labels[arc]:
            break
        word, after = follow(grammar, right, arc)
        target = number_of(work, left, after, none, none, 0.0)
        _add_arc(work, none, word, np.float64(grammar.costs[arc]), target)


@compiled_in_place
def _add_arcs_of(
    lexicon: Lexicon, grammar: GrammarIndex, work: Workspace, number: int, arc: Array
) -> None:
    """Add the arcs of a state on which HCL takes one of its own."""
    state = work.states[number]
    right, awaited, word = (
        as_int64(state["right"]),
        as_int64(state["awaited"]),
        as_int64(state["word"]),
    )
    left, label = as_int64(arc["target"]), as_int64(arc["output"])
    transition = as_int64(arc["input"] if arc["input"] <= lexicon.last_id else 0)
    cost = np.float64(arc["cost"])
    none = as_int64(0)

    if not label and left == state["left"] and awaited != AFTER_WORD:
        _add_arc(work, transition, none, cost, number)
    elif awaited > 0:
        if label == awaited:
            _add_arc(work, transition, word, cost, number_of(work, left, right, none, none, 0.0))
        elif not label and _can_give(lexicon, left, awaited):
            _add_arc(work, transition, none, cost, number_of(work, left, right, awaited, word, 0.0))
    elif label:
        end = as_int64(grammar.first_arc[right + 1])
        match = first_at_least(grammar.labels, as_int64(grammar.first_arc[right]), end, label)
        while match < end and grammar.labels[match] == label:
            word, after = follow(grammar, right, match)
            target = number_of(work, left, after, none, none, 0.0)
            _add_arc(work, transition, word, cost + grammar.costs[match] - state["paid"], target)
            match += 1
    else:
        target, price = _look_ahead(lexicon, grammar, work, left, right)
        _add_arc(work, transition, none, cost + price - state["paid"], target)


@compiled_in_place
def _look_ahead(
    lexicon: Lexicon, grammar: GrammarIndex, work: Workspace, left: int, right: int
) -> tuple[int, float]:
    """Return the state for a pair that is on the way to a word, and what G has cost by then."""
    first, end = as_int64(lexicon.first_interval[left]), as_int64(lexicon.first_interval[left + 1])
    none, any_word = as_int64(0), as_int64(_ANY_WORD)
    if end - first > _MANY_INTERVALS:
        known = as_int64(work.slots[_slot_of(work, left, right, any_word, none)])
        if known != _FREE:
            return known - 1, np.float64(work.states[known - 1]["paid"])
    count, last, price = arcs_within(grammar, right, lexicon.intervals, first, end)
    if grammar.final_costs[right] < np.inf and _can_give(lexicon, left, lexicon.final_label):
        price = min(price, np.float64(grammar.final_costs[right]))
    elif count == 1:
        word, after = follow(grammar, right, last)
        target = number_of(work, left, after, as_int64(grammar.labels[last]), word, 0.0)
        return target, np.float64(grammar.costs[last])
    elif count == 0:
        return none, np.inf
    price = np.float64(np.float32(price))  # As it is stored.
    return number_of(work, left, right, any_word, none, price), price


@compiled_in_place
def _can_give(lexicon: Lexicon, state: int, label: int) -> bool:
    """Return whether a label can be the next output from a state of HCL."""
    first, end = (
        as_int64(lexicon.first_interval[state]),
        as_int64(lexicon.first_interval[state + 1]),
    )
    index = first_ending_after(lexicon.intervals, first, end, label)
    return index < end and lexicon.intervals[index]["begin"] <= label


@compiled_in_place
def _add_arc(work: Workspace, transition: int, word: int, cost: float, target: int) -> None:
    """Add an arc, unless it is impossible. The target of an epsilon arc joins the queue."""
    counts = work.counts[0]
    if counts["arcs"] == len(work.arcs) or counts["queued"] == len(work.queue):
        counts["is_full"] = True
    if counts["is_full"] or not cost < np.inf:
        return
    arc = work.arcs[counts["arcs"]]
    counts["arcs"] += 1
    arc["input"] = transition
    arc["output"] = word
    arc["cost"] = cost
    arc["target"] = target
    if not transition and not work.states[target]["is_expanded"]:
        work.states[target]["is_expanded"] = True
        work.queue[counts["queued"]] = target
        counts["queued"] += 1


@compiled_in_place
def number_of(work: Workspace, left: int, right: int, awaited: int, word: int, paid: float) -> int:
    """Return a state's number, which is a new one unless the workspace is full."""
    counts = work.counts[0]
    slot = _slot_of(work, left, right, awaited, word)
    if work.slots[slot] == _FREE:
        if counts["states"] == len(work.states):
            counts["is_full"] = True
            return 0
        state = work.states[counts["states"]]
        state["left"] = left
        state["right"] = right
        state["awaited"] = awaited
        state["word"] = word
        state["paid"] = paid
        state["is_expanded"] = False
        counts["states"] += 1
        work.slots[slot] = counts["states"]
    return as_int64(work.slots[slot]) - 1


@compiled_in_place
def fill_slots(work: Workspace) -> None:
    """Enter all the states in a hash table that is empty."""
    for number in range(work.counts[0]["states"]):
        state = work.states[number]
        left, right = as_int64(state["left"]), as_int64(state["right"])
        slot = _slot_of(work, left, right, as_int64(state["awaited"]), as_int64(state["word"]))
        work.slots[slot] = number + 1


@compiled_in_place
def _slot_of(work: Workspace, left: int, right: int, awaited: int, word: int) -> int:
    """Return the slot of the hash table that has a state, or else the free one for it."""
    mask = len(work.slots) - 1
    slot = (
        left * 0x2545F4914F6CDD1D + right * 0x5851F42D4C957F2D + awaited * 0x14057B7EF767814F
    ) >> 32
    while True:
        slot &= mask
        if work.slots[slot] == _FREE:
            return slot
        state = work.states[work.slots[slot] - 1]
        is_pair = state["left"] == left and state["right"] == right
        if is_pair and state["awaited"] == awaited and state["word"] == word:
            return slot
        slot += 1
