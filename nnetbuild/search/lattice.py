"""A lattice: every path within a beam of the best, at the level of the graph's states."""

import heapq
import itertools
import struct
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.errors import InputError
from nnetbuild.io.fst import vector_header

# As Kaldi stores an arc. The acoustic cost is not scaled.
_STORED_FIELDS = [
    ("input", "<i4"),
    ("output", "<i4"),
    ("graph", "<f4"),
    ("acoustic", "<f4"),
    ("target", "<i4"),
]
LATTICE_ARC = np.dtype([*_STORED_FIELDS, ("source", "<i4"), ("frame", "<i4")])
_STORED_STATE = struct.Struct("<ffq")  # The final graph and acoustic costs; the number of arcs.
_ENDED = -1  # In place of a state, for a path that has paid its final cost.


class Sentence(NamedTuple):
    """A sequence of word ids, and the cost of the cheapest path that has them."""

    words: tuple[int, ...]
    cost: float


@dataclass(frozen=True)
class Lattice:
    """An acyclic graph that starts at state 0, with arcs as records of `LATTICE_ARC`.

    Every arc leads to a higher state, and the arcs are sorted by their sources.
    """

    arcs: Array
    final_costs: Array  # By state. Infinite for a state that is not final.

    @classmethod
    def from_unsorted(cls, arcs: Array, final_costs: Array) -> "Lattice":
        """Return the lattice of arcs and states in any order, of which state 0 is the start."""
        arcs = _sorted_by_source(arcs)
        first_arc = _first_arcs(arcs, len(final_costs))
        order = _topological_order(first_arc, arcs["target"].astype(np.int64))
        if len(order) < len(final_costs):
            raise InputError("the graph has a cycle of epsilon arcs, which no lattice can hold")
        new_numbers = np.argsort(order)
        arcs["source"] = new_numbers[arcs["source"]]
        arcs["target"] = new_numbers[arcs["target"]]
        return cls(_sorted_by_source(arcs), final_costs[order])

    def first_arcs(self) -> Array:
        """Return where each state's arcs begin, and where the last one's end, (states + 1,)."""
        return _first_arcs(self.arcs, len(self.final_costs))

    def to_bytes(self) -> bytes:
        """Return the lattice as Kaldi stores a `Lattice` in a binary table."""
        num_states = len(self.final_costs)
        stored_arcs = self.arcs[[name for name, _ in _STORED_FIELDS]].astype(_STORED_FIELDS)
        arc_ranges = itertools.pairwise(self.first_arcs())
        pieces = [vector_header(b"lattice4", 0, num_states)]
        for final_cost, (first, end) in zip(self.final_costs, arc_ranges, strict=True):
            acoustic_cost = 0 if final_cost < np.inf else np.inf
            pieces.append(_STORED_STATE.pack(final_cost, acoustic_cost, end - first))
            pieces.append(stored_arcs[first:end].tobytes())
        return b"".join(pieces)

    def costs(self, acoustic_scale: float, word_penalty: float = 0.0) -> Array:
        """Return each arc's whole cost, (arcs,). The penalty adds to that of the search."""
        arcs = self.arcs
        acoustic = acoustic_scale * arcs["acoustic"].astype(np.float64)
        costs: Array = acoustic + arcs["graph"] + word_penalty * (arcs["output"] != 0)
        return costs

    def posteriors(self, costs: Array) -> Array:
        """Return the probability that a path takes each arc, (arcs,), given the arcs' costs."""
        sources = self.arcs["source"].copy()
        targets = self.arcs["target"].copy()
        forward = np.full(len(self.final_costs), np.inf)
        forward[0] = 0
        _propagate(sources, targets, costs, forward, summed=True)
        backward = self.costs_to_end(costs, summed=True)
        posteriors: Array = np.exp(backward[0] - forward[sources] - costs - backward[targets])
        return posteriors

    def best(self, costs: Array, number: int) -> list[Sentence]:
        """Return up to `number` different sentences, cheapest first, given the arcs' costs.

        This is an A* search with exact costs to the end. Ties go to the lower word ids.
        """
        first_arc = self.first_arcs().tolist()
        targets = self.arcs["target"]
        outputs = self.arcs["output"]
        to_end = self.costs_to_end(costs)
        # A regret is how much a choice adds to the cost of the best path that is still possible.
        arc_regrets = costs + to_end[targets] - to_end[self.arcs["source"]]

        # The heap holds beginnings of paths: the regret, the words, the time of arrival, the state.
        heap: list[tuple[float, tuple[int, ...], int, int]] = [(0.0, (), 0, 0)]
        arrivals = itertools.count(1)
        visited = set()
        sentences: list[Sentence] = []
        while heap and len(sentences) < number:
            regret, words, _, state = heapq.heappop(heap)
            if (state, words) in visited:
                continue
            visited.add((state, words))
            if state == _ENDED:
                sentences.append(Sentence(words, float(to_end[0]) + regret))
                continue
            ending_regret = float(self.final_costs[state] - to_end[state])
            if ending_regret < np.inf:
                heapq.heappush(heap, (regret + ending_regret, words, next(arrivals), _ENDED))
            for arc in range(first_arc[state], first_arc[state + 1]):
                next_regret = regret + float(arc_regrets[arc])
                next_words = (*words, int(outputs[arc])) if outputs[arc] else words
                heapq.heappush(heap, (next_regret, next_words, next(arrivals), int(targets[arc])))
        return sentences

    def costs_to_end(self, costs: Array, *, summed: bool = False) -> Array:
        """Return for each state the cost of its best path to the end, or of all its paths."""
        totals = self.final_costs.astype(np.float64)
        reversed_arcs = self.arcs[::-1]
        _propagate(
            sources=reversed_arcs["target"].copy(),
            targets=reversed_arcs["source"].copy(),
            costs=costs[::-1].copy(),
            totals=totals,
            summed=summed,
        )
        return totals


def _sorted_by_source(arcs: Array) -> Array:
    return arcs.take(np.argsort(arcs["source"], kind="stable"))  # Faster than [] on records.


def _first_arcs(sorted_arcs: Array, num_states: int) -> Array:
    return np.searchsorted(sorted_arcs["source"], np.arange(num_states + 1))


@compiled
def _topological_order(first_arc: Array, targets: Array) -> Array:
    """Return the states from 0 on, each after all that lead to it. A cycle cuts this short."""
    num_states = len(first_arc) - 1
    arcs_to_come = np.zeros(num_states, np.int64)
    for target in targets:
        arcs_to_come[target] += 1

    order = np.zeros(num_states, np.int64)
    num_ordered = 1 if arcs_to_come[0] == 0 else 0
    position = 0
    while position < num_ordered:
        state = order[position]
        position += 1
        for target in targets[first_arc[state] : first_arc[state + 1]]:
            arcs_to_come[target] -= 1
            if arcs_to_come[target] == 0:
                order[num_ordered] = target
                num_ordered += 1
    return order[:num_ordered]


@compiled
def _propagate(sources: Array, targets: Array, costs: Array, totals: Array, summed: bool) -> None:
    """Carry the states' `totals` along arcs that are in topological order, in place.

    Where paths meet, the least cost is kept. If `summed`, it is -log(exp(-a) + exp(-b)).
    """
    for arc in range(len(costs)):
        old = totals[targets[arc]]
        new = totals[sources[arc]] + costs[arc]
        totals[targets[arc]] = -np.logaddexp(-old, -new) if summed else min(old, new)
