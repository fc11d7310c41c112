"""LF-MMI's denominator graph, and the weights that it gives to numerators."""

import math
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.errors import InputError
from nnetbuild.graph.expansion import in_context, pdf_graph
from nnetbuild.graph.numerator import Numerator, narrow
from nnetbuild.graph.operations import Transducer
from nnetbuild.hmm.context import Hmms
from nnetbuild.io.fst import Fst

_SETTLING_FRAMES = 100


class WeightedNumerator(NamedTuple):
    arcs: Array
    costs: Array
    is_final: Array


class Denominator:
    """A chunk may begin anywhere, so each state has an initial probability, and all are final."""

    def __init__(self, graph: Fst, num_pdfs: int) -> None:
        labels = graph.arcs["input"]
        if not len(labels) or labels.min() < 1 or labels.max() > num_pdfs:
            raise InputError(
                f"every arc of a denominator must have a label from 1 to {num_pdfs}, the model's "
                "number of pdfs; this graph is of another model"
            )
        self.graph, self.num_pdfs = graph, num_pdfs
        self.initial = _mean_occupancy(graph)
        self.normalization = _normalization(graph, self.initial)
        arcs = self.normalization.arcs
        columns = (np.ascontiguousarray(arcs[name]) for name in ("input", "cost", "target"))
        self._arrays = self.normalization.first_arc, *columns

    @classmethod
    def of(cls, phone_lm: Fst, hmms: Hmms) -> "Denominator":
        transitions = hmms.transitions
        graph = pdf_graph(*in_context(Transducer.of(phone_lm), hmms), hmms, transitions.costs(1.0))
        return cls(graph.input_acceptor(), transitions.num_pdfs)

    def weigh(self, numerator: Numerator, frames: int, leak: float) -> WeightedNumerator:
        """Give each path the weight that it has here, so that it is a part of the denominator.

        Phones in an order that the phone LM has never seen can still be said through the leak.
        """
        first_arc = np.searchsorted(
            numerator.arcs["source"], np.arange(len(numerator.is_final) + 1)
        )
        pdfs, targets = (np.ascontiguousarray(numerator.arcs[name]) for name in ("pdf", "target"))
        for leak_cost in (math.inf, -math.log(leak)) if leak else (math.inf,):
            origins, steps, costs = _intersect(
                first_arc, pdfs, targets, self.normalization.start, self._arrays, leak_cost
            )
            arcs, is_final = numerator.arcs.take(steps[:, 0]), numerator.is_final[origins]
            arcs["source"], arcs["target"] = steps[:, 1], steps[:, 2]
            if (usable := narrow(arcs, is_final, frames)).any():
                return WeightedNumerator(arcs.compress(usable), costs[usable], is_final)
        numerator.fitted(frames)
        raise InputError("it has a phone, or an order of phones, that the denominator graph lacks")


def _mean_occupancy(graph: Fst) -> Array:
    """Of each state, over the first frames of a walk from the start. This is Kaldi's choice."""
    sources, size = graph.sources, graph.num_states
    weights = np.exp(-graph.arcs["cost"].astype(np.float64))
    totals = np.bincount(sources, weights, size) + np.exp(-graph.final_costs.astype(np.float64))
    if not (totals[sources] > 0).all() or not np.isfinite(totals).all():
        raise InputError("the denominator's weights are not probabilities")
    weights /= totals[sources]
    current: Array = np.zeros(size)
    mean = np.zeros(size)
    current[graph.start] = 1
    for _ in range(_SETTLING_FRAMES):
        mean += current / _SETTLING_FRAMES
        current = np.bincount(graph.arcs["target"], current[sources] * weights, size)
        if not current.any():
            raise InputError("the denominator has no cycle, so it cannot say long utterances")
        current = current / current.sum()
    return mean


def _normalization(graph: Fst, initial: Array) -> Fst:
    """Kaldi's normalization.fst: a new start state stands for the initial probabilities."""
    sources, start = graph.sources, graph.num_states
    entries = graph.arcs[["input", "target"]]
    distinct, first, which = np.unique(entries, return_index=True, return_inverse=True)
    weights = np.bincount(which, initial[sources] * np.exp(-graph.arcs["cost"]), len(distinct))
    entering = graph.arcs[first[weights > 0]]
    entering["cost"] = -np.log(weights[weights > 0])
    arcs = np.concatenate([graph.arcs, entering])
    sources = np.append(sources, np.full(len(entering), start))
    order = np.argsort(arcs["input"], kind="stable")
    return Fst.from_arrays(start, sources[order], arcs[order], np.zeros(start + 1)).input_acceptor()


@compiled
def _intersect(
    own_first_arc: Array,
    own_pdfs: Array,
    own_targets: Array,
    start: int,
    graph: tuple[Array, ...],
    leak_cost: float,
) -> tuple[Array, Array, Array]:
    """Each new state's numerator state; each new arc's old arc, source and target; its cost."""
    first_arc, labels, costs, targets = graph
    pairs = [(np.int64(0), np.int64(start))]
    numbers = {pairs[0]: 0}
    steps, step_costs = [0][:0], [0.0][:0]
    source = 0
    while source < len(pairs):
        own_state, state = pairs[source]
        for own in range(own_first_arc[own_state], own_first_arc[own_state + 1]):
            label, found = own_pdfs[own] + 1, False
            for origin, extra in ((state, 0.0), (np.int64(start), leak_cost)):
                if found or extra == np.inf:
                    break
                arc, end = first_arc[origin], first_arc[origin + 1]
                arc += np.searchsorted(labels[arc:end], label)
                while arc < end and labels[arc] == label:
                    pair = np.int64(own_targets[own]), np.int64(targets[arc])
                    if pair not in numbers:
                        numbers[pair] = len(pairs)
                        pairs.append(pair)
                    steps.extend([own, source, numbers[pair]])
                    step_costs.append(costs[arc] + extra)
                    arc, found = arc + 1, True
        source += 1
    origins = np.array([pair[0] for pair in pairs])
    return origins, np.array(steps).reshape(-1, 3), np.array(step_costs)
