"""A lattice: every path within a beam of the best, at the level of the graph's states."""

import heapq
import struct
from dataclasses import dataclass
from itertools import count

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.io.fst import vector_header
from nnetbuild.search import lattice_kernel

# As Kaldi stores an arc. The acoustic cost is not scaled.
_STORED = [
    ("input", "<i4"),
    ("output", "<i4"),
    ("graph", "<f4"),
    ("acoustic", "<f4"),
    ("target", "<i4"),
]
LINK = np.dtype([*_STORED, ("source", "<i4"), ("frame", "<i4")])
_FINAL = struct.Struct("<ffq")


def _by_source(arcs: Array) -> Array:
    return arcs.take(np.argsort(arcs["source"], kind="stable"))  # Faster than [] on records.


@dataclass(frozen=True)
class Lattice:
    """It starts at state 0. Arcs lead to higher states, and are sorted by source."""

    arcs: Array
    final_costs: Array

    @classmethod
    def sorted(cls, arcs: Array, final_costs: Array) -> "Lattice":
        arcs = _by_source(arcs)
        order = lattice_kernel.topological_order(
            cls(arcs, final_costs)._first_arc, arcs["target"].astype(np.int64)
        )
        if len(order) < len(final_costs):
            raise InputError("the graph has a cycle of epsilon arcs, which no lattice can hold")
        numbers = np.argsort(order)
        arcs["source"], arcs["target"] = numbers[arcs["source"]], numbers[arcs["target"]]
        return cls(_by_source(arcs), final_costs[order])

    @property
    def _first_arc(self) -> Array:
        return np.searchsorted(self.arcs["source"], np.arange(len(self.final_costs) + 1))

    def to_bytes(self) -> bytes:
        stored = self.arcs[[name for name, _ in _STORED]].astype(_STORED)
        pieces, bounds = [vector_header(b"lattice4", 0, len(self.final_costs))], self._first_arc
        for final, first, end in zip(self.final_costs, bounds, bounds[1:], strict=False):
            pieces.append(_FINAL.pack(final, 0 if final < np.inf else final, end - first))
            pieces.append(stored[first:end].tobytes())
        return b"".join(pieces)

    def costs(self, acoustic_scale: float, word_penalty: float = 0.0) -> Array:
        arcs = self.arcs
        acoustic = acoustic_scale * arcs["acoustic"].astype(np.float64)
        costs: Array = acoustic + arcs["graph"] + word_penalty * (arcs["output"] != 0)
        return costs

    def _remaining(self, costs: Array, *, summed: bool) -> Array:
        totals = self.final_costs.astype(np.float64)
        ends = (self.arcs[name][::-1].copy() for name in ("target", "source"))
        lattice_kernel.accumulate(next(ends), next(ends), costs[::-1].copy(), totals, summed)
        return totals

    def posteriors(self, costs: Array) -> Array:
        """Of each arc."""
        sources, targets = self.arcs["source"].copy(), self.arcs["target"].copy()
        before, after = np.full(len(self.final_costs), np.inf), self._remaining(costs, summed=True)
        before[0] = 0
        lattice_kernel.accumulate(sources, targets, costs, before, True)
        posteriors: Array = np.exp(after[0] - before[sources] - costs - after[targets])
        return posteriors

    def best(self, costs: Array, number: int) -> list[tuple[tuple[int, ...], float]]:
        """The cheapest different sentences, with their costs. Ties go to the lower word ids."""
        remaining, first_arc = self._remaining(costs, summed=False), self._first_arc.tolist()
        targets, outputs = self.arcs["target"], self.arcs["output"]
        regrets = costs + remaining[targets] - remaining[self.arcs["source"]]
        # Each entry holds how much worse than the best its own best sentence is.
        waiting: list[tuple[float, tuple[int, ...], int, int]] = [(0.0, (), 0, 0)]
        found: list[tuple[tuple[int, ...], float]] = []
        seen, order = set(), count(1)
        while waiting and len(found) < number:
            regret, words, _, state = heapq.heappop(waiting)
            if (state, words) in seen:
                continue
            seen.add((state, words))
            if state < 0:
                found.append((words, float(remaining[0]) + regret))
                continue
            if (stop := float(self.final_costs[state] - remaining[state])) < np.inf:
                heapq.heappush(waiting, (regret + stop, words, next(order), -1))
            for arc in range(first_arc[state], first_arc[state + 1]):
                longer = (*words, int(outputs[arc])) if outputs[arc] else words
                entry = regret + float(regrets[arc]), longer, next(order), int(targets[arc])
                heapq.heappush(waiting, entry)
        return found
