"""Adding a language model's costs to a word lattice, or taking them out."""

import math
from typing import Any

import numpy as np

from nnetbuild.lm.scorer import State, WordScorer
from nnetbuild.search.word_lattice import END, WordLattice


def with_costs_of(
    scorer: WordScorer[State], lattice: WordLattice, scale: float
) -> WordLattice | None:
    """Return the lattice with `scale` times each sentence's cost added to its graph cost.

    A state is split into one for each state of the scorer that reaches it. Sentences that the
    scorer does not allow are dropped, and if that leaves none, the result is None.
    """
    first_arc = lattice.first_arcs().tolist()
    words = lattice.arcs["output"].tolist()
    old_targets = lattice.arcs["target"].tolist()
    steps = _RememberedSteps(scorer)

    # For each old state, the new ones by the number of the scorer's state.
    copies: list[dict[int, int]] = [{} for _ in lattice.final_costs]
    copies[0][steps.start] = 0
    num_states = 1
    originals = []
    sources = []
    targets = []
    costs = []
    for old_state, copies_of_state in enumerate(copies[:-1]):
        for history, source in copies_of_state.items():
            known_steps = steps.known[history]
            for arc in range(first_arc[old_state], first_arc[old_state + 1]):
                word = words[arc]
                cost, next_history = known_steps.get(word) or steps.work_out(history, word)
                if cost == math.inf:
                    continue
                target = copies[old_targets[arc]].setdefault(next_history, num_states)
                if target == num_states:
                    num_states += 1
                originals.append(arc)
                sources.append(source)
                targets.append(target)
                costs.append(cost)
    if not copies[-1]:
        return None

    arcs = lattice.arcs.take(originals)
    arcs["source"] = sources
    arcs["target"] = targets
    arcs["graph"] += scale * np.array(costs)
    return _without_dead_ends(WordLattice.of(arcs, lattice.transition_ids))


class _RememberedSteps:
    """A scorer whose states are numbered, and which is asked nothing twice."""

    def __init__(self, scorer: WordScorer[State]) -> None:
        self.start = 0
        self.known: list[dict[int, tuple[float, int]]] = [{}]  # By state, and then by word.
        self._scorer: WordScorer[Any] = scorer
        self._states: list[Any] = [scorer.start]
        self._numbers: dict[Any, int] = {scorer.start: self.start}

    def work_out(self, number: int, word: int) -> tuple[float, int]:
        """Return the cost of a word and the next state. The end leads back to the start."""
        if word == END:
            cost = self._scorer.ending_cost(self._states[number])
            next_number = self.start
        else:
            cost, state = self._scorer.step(self._states[number], word)
            next_number = self._numbers.setdefault(state, len(self._states))
            if next_number == len(self._states):
                self._states.append(state)
                self.known.append({})
        self.known[number][word] = cost, next_number
        return cost, next_number


def _without_dead_ends(lattice: WordLattice) -> WordLattice:
    is_alive = lattice.costs_to_end(np.zeros(len(lattice.arcs))) < np.inf
    if is_alive.all():
        return lattice
    new_numbers = is_alive.cumsum() - 1
    arcs = lattice.arcs[is_alive[lattice.arcs["target"]]]
    arcs["source"] = new_numbers[arcs["source"]]
    arcs["target"] = new_numbers[arcs["target"]]
    return WordLattice.of(arcs, lattice.transition_ids)
