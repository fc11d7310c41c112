"""The costs that a grammar, `G.fst`, gave to the sentences of a decoding graph."""

import math
from bisect import bisect_left
from pathlib import Path

import numpy as np

from nnetbuild.errors import InputError
from nnetbuild.io.fst import read_fst

# States of the grammar in order, each with how much more the best path to it costs than the best.
Reached = tuple[tuple[int, float], ...]

_DECIMALS = 5  # Costs that agree this far make the same state.


class GrammarScorer:
    """A `WordScorer` that gives a sentence the cost of its best path through a grammar.

    Only output labels count, so a back-off arc is an epsilon, which a path may take even where
    the n-gram exists. The decoding graph allows the same, so this is not quite the ARPA model's
    cost, but is the one to take out of a lattice.
    """

    def __init__(self, path: Path) -> None:
        grammar = read_fst(path)
        arcs = grammar.arcs.take(np.argsort(grammar.sources << 32 | grammar.arcs["output"]))
        self._path = path
        # Python indexes a memoryview several times faster than an array.
        self._first_arc = grammar.first_arc.data
        self._words = arcs["output"].copy().data
        self._costs = arcs["cost"].copy().data
        self._targets = arcs["target"].copy().data
        self._final_costs = grammar.final_costs.data
        self.start: Reached = tuple(sorted(self._with_epsilons({grammar.start: 0.0}).items()))

    def step(self, state: Reached, word: int) -> tuple[float, Reached]:
        """Return how much a word adds to the cost of the best path, and the state after it."""
        costs: dict[int, float] = {}
        for source, cost in state:
            self._follow(source, word, cost, costs)
        if not costs:
            return math.inf, ()
        costs = self._with_epsilons(costs)
        least = min(costs.values())
        reached = [(target, round(cost - least, _DECIMALS)) for target, cost in costs.items()]
        return least, tuple(sorted(reached))

    def ending_cost(self, state: Reached) -> float:
        """Return how much ending the sentence adds to the cost of the best path."""
        return min((cost + self._final_costs[end] for end, cost in state), default=math.inf)

    def _follow(self, source: int, word: int, cost: float, costs: dict[int, float]) -> list[int]:
        """Take a state's arcs with this word, and return the targets whose `costs` they lower."""
        end = self._first_arc[source + 1]
        arc = bisect_left(self._words, word, self._first_arc[source], end)
        lowered = []
        while arc < end and self._words[arc] == word:
            target = self._targets[arc]
            total = cost + self._costs[arc]
            if total < costs.get(target, math.inf):
                costs[target] = total
                lowered.append(target)
            arc += 1
        return lowered

    def _with_epsilons(self, costs: dict[int, float]) -> dict[int, float]:
        """Add the states that epsilon arcs lead to, by Bellman and Ford's method."""
        changed = list(costs)
        num_rounds = 0
        while changed:
            num_rounds += 1
            if num_rounds > len(costs):
                problem = "the grammar has a cycle of epsilon arcs whose cost is negative"
                raise InputError(problem, self._path)
            lowered = []
            for source in changed:
                lowered += self._follow(source, 0, costs[source], costs)
            changed = list(dict.fromkeys(lowered))
        return costs
