"""LF-MMI's denominator graph, and the weights that it gives to numerators."""

import math
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.errors import InputError
from nnetbuild.graph.algorithms.minimization import leads_to_an_end
from nnetbuild.graph.expansion import in_context, pdf_graph
from nnetbuild.graph.numerator import Numerator, narrow_frames
from nnetbuild.graph.operations import Transducer
from nnetbuild.hmm.context import Hmms
from nnetbuild.io.fst import Fst

_SETTLING_FRAMES = 100
_NO_LEAK = math.inf  # As a cost.


class WeightedNumerator(NamedTuple):
    """A fitted numerator, with a cost for each arc."""

    arcs: Array
    costs: Array
    is_final: Array


class Denominator:
    """The graph of all sequences of pdfs. Each arc takes a frame, and its input is a pdf plus one.

    A chunk may begin and end anywhere, so every state is final and has a probability in
    `initial`, (states,). `normalization` is the same as an ordinary FST, with one start state.
    """

    def __init__(self, graph: Fst, num_pdfs: int) -> None:
        labels = graph.arcs["input"]
        if not len(labels) or labels.min() < 1 or labels.max() > num_pdfs:
            raise InputError(
                f"every arc of a denominator must have a label from 1 to {num_pdfs}, the model's "
                "number of pdfs; this graph is of another model"
            )
        self.graph = graph
        self.num_pdfs = num_pdfs
        self.initial = _mean_occupancy(graph)
        self.normalization = _normalization(graph, self.initial)
        arcs = self.normalization.arcs
        self._arrays = (  # In the form that `_intersect` takes.
            self.normalization.first_arc,
            np.ascontiguousarray(arcs["input"]),
            np.ascontiguousarray(arcs["cost"]),
            np.ascontiguousarray(arcs["target"]),
        )

    @classmethod
    def of(cls, phone_lm: Fst, hmms: Hmms) -> "Denominator":
        """Make the denominator from an acceptor of phones."""
        contexts, windows = in_context(Transducer.of(phone_lm), hmms)
        graph = pdf_graph(contexts, windows, hmms, hmms.transitions.costs(self_loop_scale=1.0))
        return cls(graph.input_acceptor(), hmms.transitions.num_pdfs)

    def weigh(self, numerator: Numerator, frames: int, leak: float) -> WeightedNumerator:
        """Give each path of this length the weight that it has here, so that it is a part of this.

        Phones in an order that the phone LM has never seen can still be said through the leak.
        """
        weighted = self._intersected(numerator, frames, _NO_LEAK)
        if weighted is None and leak:
            weighted = self._intersected(numerator, frames, -math.log(leak))
        if weighted is None:
            numerator.fitted(frames)  # If the frames are too few, this raises the better message.
            raise InputError(
                "it has a phone, or an order of phones, that the denominator graph lacks"
            )
        return weighted

    def _intersected(
        self, numerator: Numerator, frames: int, leak_cost: float
    ) -> WeightedNumerator | None:
        """Return the paths of this length that both graphs have, or None if there are none."""
        num_states = len(numerator.is_final)
        numerator_arrays = (
            np.searchsorted(numerator.arcs["source"], np.arange(num_states + 1)),
            np.ascontiguousarray(numerator.arcs["pdf"]),
            np.ascontiguousarray(numerator.arcs["target"]),
        )
        both = _intersect(numerator_arrays, self._arrays, self.normalization.start, leak_cost)
        both = _without_dead_ends(both, numerator.is_final)
        arcs = numerator.arcs.take(both.numerator_arcs)
        arcs["source"] = both.sources
        arcs["target"] = both.targets
        is_final = numerator.is_final[both.numerator_states]
        is_usable = narrow_frames(arcs, is_final, frames)
        if not is_usable.any():
            return None
        return WeightedNumerator(arcs.compress(is_usable), both.costs[is_usable], is_final)


def _mean_occupancy(graph: Fst) -> Array:
    """Return each state's mean probability in the first frames of a walk, as Kaldi does."""
    sources = graph.sources
    num_states = graph.num_states
    probabilities = np.exp(-graph.arcs["cost"].astype(np.float64))
    final_probabilities = np.exp(-graph.final_costs.astype(np.float64))
    totals = np.bincount(sources, probabilities, num_states) + final_probabilities
    if not (totals[sources] > 0).all() or not np.isfinite(totals).all():
        raise InputError("the denominator's weights are not probabilities")
    probabilities /= totals[sources]

    mean = np.zeros(num_states)
    occupancy: Array = np.zeros(num_states)
    occupancy[graph.start] = 1
    for _ in range(_SETTLING_FRAMES):
        mean += occupancy / _SETTLING_FRAMES
        flow = occupancy[sources] * probabilities
        occupancy = np.bincount(graph.arcs["target"], flow, num_states)
        if not occupancy.any():
            raise InputError("the denominator has no cycle, so it cannot say long utterances")
        occupancy = occupancy / occupancy.sum()
    return mean


def _normalization(graph: Fst, initial: Array) -> Fst:
    """Return Kaldi's normalization.fst, whose new start state stands for `initial`.

    Every state is final, and has its arcs sorted by label.
    """
    # The start has one arc for all those of the graph that share a label and a target.
    _, examples, group_of_arc = np.unique(
        graph.arcs[["input", "target"]], return_index=True, return_inverse=True
    )
    first_frame_flow = initial[graph.sources] * np.exp(-graph.arcs["cost"])
    probabilities = np.bincount(group_of_arc, first_frame_flow, len(examples))
    is_possible = probabilities > 0
    start_arcs = graph.arcs[examples[is_possible]]
    start_arcs["cost"] = -np.log(probabilities[is_possible])

    start = graph.num_states
    arcs = np.concatenate([graph.arcs, start_arcs])
    sources = np.append(graph.sources, np.full(len(start_arcs), start))
    by_label = np.argsort(arcs["input"], kind="stable")
    final_costs = np.zeros(start + 1)
    return Fst.from_arrays(start, sources[by_label], arcs[by_label], final_costs).input_acceptor()


class _Intersection(NamedTuple):
    """A graph whose states are pairs of a numerator's state and a denominator's."""

    numerator_states: Array  # By state. The other arrays are by arc.
    numerator_arcs: Array
    sources: Array
    targets: Array
    costs: Array


def _without_dead_ends(graph: _Intersection, is_final_in_numerator: Array) -> _Intersection:
    """Keep the start, and the states that lead to an end. With triphones, few in a hundred do."""
    is_final = is_final_in_numerator[graph.numerator_states]
    first_arc = np.searchsorted(graph.sources, np.arange(len(is_final) + 1))
    is_kept = leads_to_an_end(is_final, first_arc, graph.targets)
    arcs = np.flatnonzero(is_kept[graph.targets])
    is_kept[0] = True
    new_state = np.cumsum(is_kept) - 1
    return _Intersection(
        numerator_states=graph.numerator_states[is_kept],
        numerator_arcs=graph.numerator_arcs[arcs],
        sources=new_state[graph.sources[arcs]],
        targets=new_state[graph.targets[arcs]],
        costs=graph.costs[arcs],
    )


@compiled
def _intersect(
    numerator: tuple[Array, ...], denominator: tuple[Array, ...], start: int, leak_cost: float
) -> _Intersection:
    """Intersect two graphs, breadth first. `start` is that of the denominator.

    Where the denominator has no arc for a pdf, a path leaks: it goes on as if from the start.
    """
    numerator_first_arc, numerator_pdfs, numerator_targets = numerator
    first_arc, labels, costs, targets = denominator
    pairs = [(np.int64(0), np.int64(start))]
    state_of_pair = {pairs[0]: 0}
    numerator_arcs = []
    new_sources = []
    new_targets = []
    new_costs = []

    source = 0
    while source < len(pairs):
        numerator_state, state = pairs[source]
        for numerator_arc in range(
            numerator_first_arc[numerator_state], numerator_first_arc[numerator_state + 1]
        ):
            label = numerator_pdfs[numerator_arc] + 1
            first, end = _arcs_with_label(first_arc, labels, state, label)
            extra_cost = 0.0
            if first == end and leak_cost != _NO_LEAK:
                first, end = _arcs_with_label(first_arc, labels, start, label)
                extra_cost = leak_cost
            for arc in range(first, end):
                pair = (np.int64(numerator_targets[numerator_arc]), np.int64(targets[arc]))
                if pair not in state_of_pair:
                    state_of_pair[pair] = len(pairs)
                    pairs.append(pair)
                numerator_arcs.append(numerator_arc)
                new_sources.append(source)
                new_targets.append(state_of_pair[pair])
                new_costs.append(costs[arc] + extra_cost)
        source += 1

    return _Intersection(
        np.array([numerator_state for numerator_state, _ in pairs]),
        np.array(numerator_arcs),
        np.array(new_sources),
        np.array(new_targets),
        np.array(new_costs),
    )


@compiled
def _arcs_with_label(
    first_arc: Array, labels: Array, state: int | np.int64, label: int
) -> tuple[int, int]:
    """Return the range of a state's arcs that have this label. They must be sorted by label."""
    state_end = first_arc[state + 1]
    first = first_arc[state] + np.searchsorted(labels[first_arc[state] : state_end], label)
    end = first
    while end < state_end and labels[end] == label:
        end += 1
    return first, end
