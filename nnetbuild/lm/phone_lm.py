"""The phone language model of LF-MMI's denominator.

It has no smoothing and no backoff arcs, which keeps the graph small: a state has arcs only for
the phones that were seen to follow it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from nnetbuild.io.fst import Arc, Fst

_EDGE = 0  # Stands before the first phone and after the last.
_UNPRUNED_ORDER = 3

_History = tuple[int, ...]
_Counts = dict[_History, Counter[int]]


class PhoneCounts:
    def __init__(self, order: int) -> None:
        self._order, self._length = order, max(order - 1, 1)  # `pairs` needs a history.
        self.after: _Counts = defaultdict(Counter)  # By the longest history.

    def add(self, phones: Sequence[int]) -> None:
        padded = (_EDGE,) * self._length + (*phones, _EDGE)
        for end in range(self._length, len(padded)):
            self.after[padded[end - self._length : end]][padded[end]] += 1

    def pairs(self) -> Counter[tuple[int, int]]:
        pairs: Counter[tuple[int, int]] = Counter()
        for history, counts in self.after.items():
            pairs.update({(history[-1], p): n for p, n in counts.items() if p and history[-1]})
        return pairs

    def model(self, extra_states: int) -> Fst:
        """An acceptor with all trigram histories, and the longer ones that predict most."""
        base = min(self._length, _UNPRUNED_ORDER - 1)
        worth: dict[_History, float] = {}
        for length in range(base + 1, self._length + 1):
            longer, shorter = (
                self._pooled((h, h[-n:]) for h in self.after) for n in (length, length - 1)
            )
            worth |= {h: _gain(counts, shorter[h[1:]]) for h, counts in longer.items()}
        kept = {history[-base:] for history in self.after} if self._order > 1 else {()}
        for history in sorted(worth, key=lambda h: (-worth[h], h))[:extra_states]:
            # A state can be reached only from one that remembers enough.
            kept |= {history[:end] for end in range(base, len(history) + 1)}

        def state_of(history: _History) -> _History:
            return next(
                history[start:] for start in range(len(history) + 1) if history[start:] in kept
            )

        counts = self._pooled((history, state_of(history)) for history in self.after)
        start = state_of((_EDGE,) * self._length)
        numbers = {state: n for n, state in enumerate([start, *sorted(counts.keys() - {start})])}
        arcs: list[Arc] = []
        finals = {}
        for state, following in counts.items():
            total = following.total()
            for phone, times in sorted(following.items()):
                cost = math.log(total / times)
                if phone == _EDGE:
                    finals[numbers[state]] = cost
                else:
                    target = numbers[state_of((*state, phone))]
                    arcs.append((numbers[state], target, phone, phone, cost))
        return Fst.from_arcs(arcs, finals)

    def _pooled(self, owners: Iterable[tuple[_History, _History]]) -> _Counts:
        pooled: _Counts = defaultdict(Counter)
        for history, owner in owners:
            pooled[owner].update(self.after[history])
        return dict(pooled)


def _gain(own: Mapping[int, int], shorter: Mapping[int, int]) -> float:
    """The log likelihood that a history's own probabilities add to those of a shorter one."""
    ratio = sum(shorter.values()) / sum(own.values())
    return sum(times * math.log(ratio * times / shorter[phone]) for phone, times in own.items())
