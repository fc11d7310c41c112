"""The sentence with the fewest expected word errors, which need not be the likeliest one.

The method is that of Xu, Povey, Mangu and Zhu (2011). A guess has a slot for each word, and an
empty one before, between and after them. All paths of the lattice are aligned with it at once, by
an edit distance that is averaged wherever paths meet. Each slot then takes the word that most of
the probability puts there, and this is repeated until nothing changes.
"""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.search.lattice import Sentence
from nnetbuild.search.word_lattice import END, WordLattice

_EMPTY = END  # In a slot. The arc that ends a sentence matches it too.
_MOST_ROUNDS = 10
_NUDGE = 1e-5  # It makes an extra word fill an empty slot, and not fall between two.
_MATCH, _EXTRA_WORD, _UNFILLED_SLOT = range(3)
_COST_AS_ERRORS = 1e-6  # So little that a path's cost only breaks ties.


def least_risky(lattice: WordLattice, costs: Array) -> Sentence:
    """Return the lattice's sentence that is nearest to the one of least risk.

    `costs` are those of the arcs, (arcs,).
    """
    [best] = lattice.best(costs, 1)
    sources, targets = (lattice.arcs[name].astype(np.int64) for name in ("source", "target"))
    # Words are numbered afresh, so that votes for them fit a small table. END stays 0.
    vocabulary, words = np.unique(lattice.arcs["output"], return_inverse=True)
    posteriors = np.maximum(lattice.posteriors(costs), np.finfo(float).tiny)
    shares = posteriors / np.bincount(targets, posteriors)[targets]

    first_guess = guess = np.searchsorted(vocabulary, best.words)
    for _ in range(_MOST_ROUNDS):
        slots = np.full(2 * len(guess) + 1, _EMPTY)
        slots[1::2] = guess
        votes = _votes(sources, targets, words, shares, slots)
        winners = votes.argmax(1)
        every_slot = np.arange(len(slots))
        is_better = votes[every_slot, winners] > votes[every_slot, slots] + _NUDGE
        if not is_better.any():
            break
        slots[is_better] = winners[is_better]
        guess = slots[slots != _EMPTY]
    if np.array_equal(guess, first_guess):
        return best
    path = _nearest_path(sources, targets, words, costs * _COST_AS_ERRORS, guess)
    return Sentence(tuple(lattice.arcs["output"][path[:-1]].tolist()), float(costs[path].sum()))


@compiled
def _extend(before: Array, word: int, slots: Array, after: Array, moves: Array) -> None:
    """Given the errors against each beginning of the slots, find those after one more word."""
    extra = (word != _EMPTY) + _NUDGE
    after[0] = before[0] + extra
    moves[0] = _EXTRA_WORD
    for end in range(1, len(after)):
        slot = slots[end - 1]
        after[end] = before[end - 1] + (word != slot)
        moves[end] = _MATCH
        if before[end] + extra < after[end]:
            after[end] = before[end] + extra
            moves[end] = _EXTRA_WORD
        if after[end - 1] + (slot != _EMPTY) < after[end]:
            after[end] = after[end - 1] + (slot != _EMPTY)
            moves[end] = _UNFILLED_SLOT


@compiled
def _errors_at_start(num_states: int, slots: Array, elsewhere: float) -> Array:
    """Return a table by state and by number of slots, with the row of state 0 filled in."""
    errors = np.full((num_states, len(slots) + 1), elsewhere)
    errors[0, 0] = 0
    for index in range(len(slots)):
        errors[0, index + 1] = errors[0, index] + (slots[index] != _EMPTY)
    return errors


@compiled
def _votes(sources: Array, targets: Array, words: Array, shares: Array, slots: Array) -> Array:
    """Return the probability of each word in each slot, (slots, words).

    An arc's share is its part of all the probability that reaches its target.
    """
    errors = _errors_at_start(targets.max() + 1, slots, 0.0)
    after = np.empty(len(slots) + 1)
    moves = np.empty((len(words), len(slots) + 1), np.int8)
    for arc in range(len(words)):
        _extend(errors[sources[arc]], words[arc], slots, after, moves[arc])
        for end in range(len(after)):
            errors[targets[arc], end] += shares[arc] * after[end]

    # The probability flows back from the end, along the moves that were best.
    votes = np.zeros((len(slots), words.max() + 1))
    flow = np.zeros(errors.shape)
    flow[-1, -1] = 1
    for arc in range(len(words) - 1, -1, -1):
        carried = 0.0
        for end in range(len(slots), -1, -1):
            arriving = carried + shares[arc] * flow[targets[arc], end]
            carried = 0.0
            if moves[arc, end] == _MATCH:
                votes[end - 1, words[arc]] += arriving
                flow[sources[arc], end - 1] += arriving
            elif moves[arc, end] == _EXTRA_WORD:
                flow[sources[arc], end] += arriving
            else:
                votes[end - 1, _EMPTY] += arriving
                carried = arriving
    unfilled = 0.0
    for end in range(len(slots), 0, -1):
        unfilled += flow[0, end]
        votes[end - 1, _EMPTY] += unfilled
    return votes


@compiled
def _nearest_path(
    sources: Array, targets: Array, words: Array, costs: Array, wanted: Array
) -> Array:
    """Return the arcs of the path for which the cost plus the errors against `wanted` is least."""
    errors = _errors_at_start(targets.max() + 1, wanted, np.inf)
    best_arcs = np.zeros(errors.shape, np.int64)
    after = np.empty(len(wanted) + 1)
    moves = np.empty((len(words), len(wanted) + 1), np.int8)
    for arc in range(len(words)):
        _extend(errors[sources[arc]], words[arc], wanted, after, moves[arc])
        for end in range(len(after)):
            if after[end] + costs[arc] < errors[targets[arc], end]:
                errors[targets[arc], end] = after[end] + costs[arc]
                best_arcs[targets[arc], end] = arc

    path = np.empty(len(errors), np.int64)
    first = len(path)
    state = len(errors) - 1
    end = len(wanted)
    while state:
        arc = best_arcs[state, end]
        while moves[arc, end] == _UNFILLED_SLOT:
            end -= 1
        if moves[arc, end] == _MATCH:
            end -= 1
        first -= 1
        path[first] = arc
        state = sources[arc]
    return path[first:]
