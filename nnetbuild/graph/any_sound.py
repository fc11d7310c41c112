"""A label for whatever a transcript does not account for, to be added to a transcript's graph."""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.hmm.transitions import TransitionModel, TransitionState
from nnetbuild.io.fst import ARC, Fst


class AnySound:
    """A model's transitions with one more `label`, whose pdf comes after all of the model's.

    `costs` has the cost of each transition-id. The new one costs what a frame of `pause` does.
    """

    def __init__(self, model: TransitionModel, pause: int) -> None:
        state = TransitionState(pause, 0, model.num_pdfs, model.num_pdfs)
        self.transitions = TransitionModel(model.topology, [*model.states, state])
        self.label = model.num_ids + 1
        self._is_pause_loop = model.is_self_loop & (model.phone_of == pause)
        own_costs = model.costs()
        new_costs = np.full(
            self.transitions.num_ids - model.num_ids, own_costs[self._is_pause_loop].mean()
        )
        self.costs = np.concatenate([own_costs, new_costs])

    def within_pauses(self, graph: Fst, cost: float) -> Fst:
        """Return a graph in which any sound may interrupt a pause, at a cost for each time."""
        states = graph.sources[self._is_pause_loop[graph.arcs["input"]]]
        return self.with_detours(graph, states, arcs_to(states, cost=cost))

    def with_detours(self, graph: Fst, sources: Array, arcs: Array) -> Fst:
        """Add arcs that each take one or more frames of any sound, whatever their input is."""
        detours = graph.num_states + np.arange(len(arcs))
        ways_in = arcs_to(detours, self.label, arcs["output"], arcs["cost"])
        loops, ways_out = arcs_to(detours, self.label), arcs_to(arcs["target"])
        return Fst.from_arrays(
            graph.start,
            np.concatenate([graph.sources, sources, detours, detours]),
            np.concatenate([graph.arcs, ways_in, loops, ways_out]),
            np.pad(graph.final_costs, (0, len(arcs)), constant_values=np.inf),
        )

    def as_pauses(self, alignment: Array) -> Array:
        """Return an alignment to a graph from `within_pauses` in the model's own labels."""
        is_own = alignment != self.label
        latest_own = np.maximum.accumulate(np.arange(len(alignment)) * is_own)
        loops = self.transitions.self_loop_of[alignment[latest_own]]
        return np.where(is_own, alignment, loops).astype(alignment.dtype)


def arcs_to(
    targets: Array, label: int = 0, output: Array | int = 0, cost: Array | float = 0.0
) -> Array:
    """Return the record of an arc to each of these states."""
    arcs = np.zeros(len(targets), ARC)
    arcs["input"], arcs["output"], arcs["cost"], arcs["target"] = label, output, cost, targets
    return arcs
