"""The phone language model of LF-MMI's denominator.

It has no smoothing and no backoff arcs, which keeps the graph small: a state has arcs only for
the phones that were seen to follow it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Self

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.io.fst import Arc, Fst

_EDGE = 0  # Stands before the first phone and after the last.
_UNPRUNED_ORDER = 3

_History = tuple[int, ...]
_Counts = dict[_History, Counter[int]]  # How often each phone follows each history.


class PhoneCounts:
    """The counts of n-grams of phones, from which the model is made."""

    def __init__(self, order: int) -> None:
        self._order = order
        self._history_length = max(order - 1, 1)  # `pairs` needs a history, whatever the order.
        self._counts: _Counts = defaultdict(Counter)

    @classmethod
    def of_table(cls, order: int, table: Array) -> Self:
        """Return the counts that `table` gave."""
        counts = cls(order)
        for *history, phone, times in table.tolist():
            counts._counts[tuple(history)][phone] = times
        return counts

    def table(self) -> Array:
        """Return a row for each n-gram: its phones, and then its count."""
        rows = [
            (*history, phone, times)
            for history, following in self._counts.items()
            for phone, times in following.items()
        ]
        return np.array(rows, int)

    @property
    def is_empty(self) -> bool:
        """Whether no utterance has been added."""
        return not self._counts

    def add(self, phones: Sequence[int]) -> None:
        """Count the phones of one utterance."""
        length = self._history_length
        padded = (_EDGE,) * length + (*phones, _EDGE)
        for position in range(length, len(padded)):
            history = padded[position - length : position]
            self._counts[history][padded[position]] += 1

    def pairs(self) -> Counter[tuple[int, int]]:
        """Return how often each (phone, next phone) was seen."""
        pairs: Counter[tuple[int, int]] = Counter()
        for history, following in self._counts.items():
            for phone, times in following.items():
                if _EDGE not in (history[-1], phone):
                    pairs[history[-1], phone] += times
        return pairs

    def model(self, extra_states: int) -> Fst:
        """Return the model as an acceptor of phones.

        It has a state for each trigram history, and for the `extra_states` longer histories that
        predict most.
        """
        state_of = partial(_longest_suffix, among=self._kept_histories(extra_states))
        counts = self._pooled_by(state_of)
        start = state_of((_EDGE,) * self._history_length)
        states = [start, *sorted(counts.keys() - {start})]
        numbers = {state: number for number, state in enumerate(states)}

        arcs: list[Arc] = []
        final_costs = {}
        for state, following in counts.items():
            total = following.total()
            for phone, times in sorted(following.items()):
                cost = math.log(total / times)
                if phone == _EDGE:
                    final_costs[numbers[state]] = cost
                else:
                    target = state_of((*state, phone))
                    arcs.append((numbers[state], numbers[target], phone, phone, cost))
        return Fst.from_arcs(arcs, final_costs)

    def _kept_histories(self, extra_states: int) -> set[_History]:
        if self._order == 1:
            return {()}
        unpruned_length = min(self._history_length, _UNPRUNED_ORDER - 1)
        gains: dict[_History, float] = {}
        for length in range(unpruned_length + 1, self._history_length + 1):
            gains |= self._gains(length)
        best_first = sorted(gains, key=lambda history: (-gains[history], history))

        kept = {history[-unpruned_length:] for history in self._counts}
        for history in best_first[:extra_states]:
            # A state can be reached only from one that remembers enough, so keep its prefixes.
            kept |= {history[:end] for end in range(unpruned_length, len(history) + 1)}
        return kept

    def _gains(self, length: int) -> dict[_History, float]:
        """Return for each history of this length the log likelihood that its first phone adds."""
        longer = self._pooled_by(lambda history: history[-length:])
        shorter = self._pooled_by(lambda history: history[-(length - 1) :])
        return {history: _gain(counts, shorter[history[1:]]) for history, counts in longer.items()}

    def _pooled_by(self, shortened: Callable[[_History], _History]) -> _Counts:
        """Return the counts, summed over the histories that are shortened to the same."""
        pooled: _Counts = defaultdict(Counter)
        for history, following in self._counts.items():
            pooled[shortened(history)].update(following)
        return dict(pooled)


def _longest_suffix(history: _History, among: Collection[_History]) -> _History:
    suffixes = (history[start:] for start in range(len(history) + 1))
    return next(suffix for suffix in suffixes if suffix in among)


def _gain(longer: Counter[int], shorter: Counter[int]) -> float:
    """Return the sum of c(phone) log(P(phone | longer) / P(phone | shorter)) after the longer."""
    ratio = shorter.total() / longer.total()
    return sum(times * math.log(ratio * times / shorter[phone]) for phone, times in longer.items())
