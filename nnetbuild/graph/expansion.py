"""From a graph over phones to one over transition-ids: context, HMMs and self-loops."""

from collections.abc import Sequence

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.graph.operations import Transducer
from nnetbuild.hmm.context import Hmms, Window
from nnetbuild.hmm.topology import NO_PDF
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import ARC, Fst


def with_hmms(graph: Fst, windows: Sequence[Window], hmms: Hmms) -> Fst:
    """Replace each arc, whose input indexes `windows`, by its HMM without self-loops.

    Where a window stands for a disambiguation symbol, the arc gets a label above all
    transition-ids.
    """
    transitions, topology = hmms.transitions, hmms.transitions.topology
    kinds = np.full(len(windows), -1)
    first_ids = np.zeros((len(windows), max(map(len, topology.hmms))), int)
    for index, window in enumerate(windows):
        if len(window) == hmms.tree.width and window[hmms.tree.centre] > 0:
            ids = hmms.first_ids(window)
            first_ids[index, : len(ids)] = ids
            kinds[index] = topology.hmm_index[window[hmms.tree.centre]]

    all_sources, kind_of_arc = graph.sources, kinds[graph.arcs["input"]]
    others = graph.arcs[kind_of_arc < 0]
    others["input"] += transitions.num_ids * (others["input"] > 0)
    sources, arcs, num_states = [all_sources[kind_of_arc < 0]], [others], graph.num_states
    for kind, hmm in enumerate(topology.hmms):
        if any(state.forward_class == NO_PDF for state in hmm[:-1]):
            raise InputError("the topology has a state without a pdf, which is not supported")
        entries, own = all_sources[kind_of_arc == kind], graph.arcs[kind_of_arc == kind]
        moves = [
            (number, target, offset)
            for number, state in enumerate(hmm)
            for offset, (target, _) in enumerate(state.transitions)
            if target != number
        ]
        place = {len(hmm) - 1: own["target"]}
        for number in sorted({target for _, target, _ in moves} - place.keys()):
            place[number] = num_states + np.arange(len(own))
            num_states += len(own)
        for number, target, offset in moves:
            copy = own.copy()
            copy["input"], copy["target"] = first_ids[own["input"], number] + offset, place[target]
            if number == 0:
                sources.append(entries)
                arcs.append(copy.copy())
            if number in place:
                copy["output"] = copy["cost"] = 0
                sources.append(place[number])
                arcs.append(copy)
    finals = _extended(graph.final_costs, num_states)
    return Fst.from_arrays(graph.start, np.concatenate(sources), np.concatenate(arcs), finals)


def _extended(final_costs: Array, num_states: int) -> Array:
    return np.pad(final_costs, (0, num_states - len(final_costs)), constant_values=np.inf)


def with_self_loops(
    graph: Fst, transitions: TransitionModel, costs: Array, *, epsilons: bool = True
) -> Fst:
    """Add the transitions' costs and the self-loops, and remove disambiguation symbols.

    As in Kaldi, a state's self-loops come after the transition that leaves it, so a graph state
    is split if the arcs into it call for different loops. The parts lead on to one of them by
    an epsilon or, without `epsilons`, each gets a copy of its arcs.
    """
    arcs, size = graph.arcs.copy(), transitions.num_ids + 1
    arcs["input"] *= arcs["input"] < size
    arcs["cost"] += np.where(arcs["input"], costs[arcs["input"]], 0)
    keys = arcs["target"].astype(np.int64) * size + transitions.self_loop_of[arcs["input"]]
    wanted = np.unique(np.append(keys, graph.start * size))
    if epsilons:
        is_split = np.bincount(wanted // size) > 1
        wanted = np.union1d(wanted, np.flatnonzero(is_split) * size)
    origins, loops = np.divmod(wanted, size)
    arcs["target"] = np.searchsorted(wanted, keys)

    defers = np.append(False, origins[1:] == origins[:-1]) & epsilons
    counts = np.diff(graph.first_arc)[origins] * ~defers
    sources = np.repeat(np.arange(len(wanted)), counts)
    offsets = graph.first_arc[origins] - np.cumsum(counts) + counts
    copied = arcs[offsets[sources] + np.arange(len(sources))]
    looping, deferring = np.flatnonzero(loops), np.flatnonzero(defers)
    added = np.zeros(len(looping) + len(deferring), ARC)
    added["target"] = np.append(looping, np.searchsorted(origins, origins[deferring]))
    added["input"][: len(looping)] = loops[looping]
    added["cost"][: len(looping)] = costs[loops[looping]]
    return Fst.from_arrays(
        int(np.searchsorted(wanted, graph.start * size)),
        np.concatenate([looping, deferring, sources]),
        np.concatenate([added, copied]),
        np.where(defers, np.inf, graph.final_costs[origins]),
    )


def pdf_graph(graph: Fst, windows: Sequence[Window], hmms: Hmms, costs: Array) -> Fst:
    """For LF-MMI: each arc takes one frame, and its input is its pdf plus one."""
    transitions = hmms.transitions
    result = with_self_loops(with_hmms(graph, windows, hmms), transitions, costs, epsilons=False)
    result.arcs["input"] = transitions.pdf_of[result.arcs["input"]] + 1
    return result


def in_context(phones: Transducer, hmms: Hmms) -> tuple[Fst, list[Window]]:
    """An acceptor of phones as one of windows, without epsilons, and what its labels stand for."""
    composed, windows = phones.in_context(hmms.tree.width, hmms.tree.centre)
    if hmms.tree.centre < hmms.tree.width - 1:  # Looking ahead delays the first window.
        composed = Transducer.of(composed.arrays().input_acceptor()).without_epsilons()
    return composed.arrays(), windows
