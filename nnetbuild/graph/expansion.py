"""From a graph over phones to one over transition-ids: context, HMMs and self-loops."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.graph.operations import Transducer
from nnetbuild.hmm.context import Hmms, Window
from nnetbuild.hmm.topology import NO_PDF, Hmm
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import ARC, Fst

_NO_HMM = -1  # For the label of epsilon or of a disambiguation symbol.


def in_context(phones: Transducer, hmms: Hmms) -> tuple[Fst, list[Window]]:
    """Return an acceptor of phones as one of windows, and the window of each label.

    If the one has no epsilons, neither has the other.
    """
    tree = hmms.tree
    contexts, windows = phones.in_context(tree.width, tree.centre)
    if tree.centre < tree.width - 1:  # Looking ahead delays the first window.
        contexts = Transducer.of(contexts.arrays().input_acceptor()).without_epsilons()
    return contexts.arrays(), windows


def pdf_graph(graph: Fst, windows: Sequence[Window], hmms: Hmms, costs: Array) -> Fst:
    """Return a graph of windows as LF-MMI needs it: each arc takes a frame, with input pdf + 1.

    `costs` has the cost of each transition-id.
    """
    transitions = hmms.transitions
    result = with_self_loops(with_hmms(graph, windows, hmms), transitions, costs, epsilons=False)
    result.arcs["input"] = transitions.pdf_of[result.arcs["input"]] + 1
    return result


def with_hmms(graph: Fst, windows: Sequence[Window], hmms: Hmms) -> Fst:
    """Replace each arc, whose input indexes `windows`, by its HMM without self-loops.

    Where a window stands for a disambiguation symbol, the arc gets a label above all
    transition-ids.
    """
    hmm_of_label, first_ids = _hmms_of_windows(windows, hmms)
    hmm_of_arc = hmm_of_label[graph.arcs["input"]]
    sources = graph.sources
    expansion = _Expansion(graph.num_states, first_ids)

    is_kept = hmm_of_arc == _NO_HMM
    kept = graph.arcs[is_kept]
    kept["input"][kept["input"] > 0] += hmms.transitions.num_ids
    expansion.add_arcs(sources[is_kept], kept)
    for index, hmm in enumerate(hmms.transitions.topology.hmms):
        has_hmm = hmm_of_arc == index
        expansion.add_hmm(hmm, sources[has_hmm], graph.arcs[has_hmm])

    final_costs = np.full(expansion.num_states, np.inf, np.float32)
    final_costs[: graph.num_states] = graph.final_costs
    return Fst.from_arrays(
        graph.start, np.concatenate(expansion.sources), np.concatenate(expansion.arcs), final_costs
    )


def _hmms_of_windows(windows: Sequence[Window], hmms: Hmms) -> tuple[Array, Array]:
    """Return each window's index in the topology's HMMs, and the first ids of that HMM's states.

    The shapes are (windows,) and (windows, most states).
    """
    tree = hmms.tree
    topology = hmms.transitions.topology
    hmm_indexes = np.full(len(windows), _NO_HMM)
    first_ids = np.zeros((len(windows), max(map(len, topology.hmms))), int)
    for label, window in enumerate(windows):
        if len(window) == tree.width and window[tree.centre] > 0:
            ids = hmms.first_ids(window)
            first_ids[label, : len(ids)] = ids
            hmm_indexes[label] = topology.hmm_index[window[tree.centre]]
    return hmm_indexes, first_ids


class _Move(NamedTuple):
    """A transition between two different states of an HMM."""

    source: int
    target: int
    offset: int  # Of its transition-id from the first of its source.


def _moves(hmm: Hmm) -> Iterator[_Move]:
    for source, state in enumerate(hmm):
        for offset, (target, _) in enumerate(state.transitions):
            if target != source:
                yield _Move(source, target, offset)


class _Expansion:
    """The arcs of a graph over transition-ids, in blocks, as they are made."""

    def __init__(self, num_states: int, first_ids: Array) -> None:
        self.num_states = num_states
        self.sources: list[Array] = []
        self.arcs: list[Array] = []
        self._first_ids = first_ids

    def add_arcs(self, sources: Array, arcs: Array) -> None:
        self.sources.append(sources)
        self.arcs.append(arcs)

    def add_hmm(self, hmm: Hmm, sources: Array, window_arcs: Array) -> None:
        """Add a copy of this HMM for each arc of the graph of windows, all at once."""
        if any(state.forward_class == NO_PDF for state in hmm[:-1]):
            raise InputError("the topology has a state without a pdf, which is not supported")
        moves = list(_moves(hmm))
        # For each state of the HMM that a move enters, the graph's state in each copy.
        graph_states = {len(hmm) - 1: window_arcs["target"]}
        for inner_state in sorted({move.target for move in moves} - graph_states.keys()):
            graph_states[inner_state] = self.num_states + np.arange(len(window_arcs))
            self.num_states += len(window_arcs)

        for move in moves:
            arcs = window_arcs.copy()
            arcs["input"] = self._first_ids[window_arcs["input"], move.source] + move.offset
            arcs["target"] = graph_states[move.target]
            if move.source == 0:  # The way in carries the word and the cost.
                self.add_arcs(sources, arcs.copy())
            if move.source in graph_states:
                arcs["output"] = 0
                arcs["cost"] = 0
                self.add_arcs(graph_states[move.source], arcs)


def with_self_loops(
    graph: Fst, transitions: TransitionModel, costs: Array, *, epsilons: bool = True
) -> Fst:
    """Add the self-loops and the `costs` of transition-ids, and remove disambiguation symbols.

    As in Kaldi, an HMM state's self-loops come after the transition that leaves it, so a graph
    state is split if the arcs into it call for different loops. The parts lead on to one of them
    by an epsilon or, without `epsilons`, each gets a copy of its arcs.
    """
    arcs = graph.arcs.copy()
    arcs["input"][arcs["input"] > transitions.num_ids] = 0
    arcs["cost"] += np.where(arcs["input"], costs[arcs["input"]], 0)
    parts = _split_by_self_loop(graph.start, arcs, transitions, epsilons)
    arcs["target"] = parts.targets

    # A state's parts are neighbours. With epsilons, all of them defer to the first.
    defers = np.append(False, parts.origins[1:] == parts.origins[:-1]) & epsilons
    arc_counts = np.where(defers, 0, np.diff(graph.first_arc)[parts.origins])
    copy_sources = np.repeat(np.arange(len(parts.origins)), arc_counts)
    first_copies = np.cumsum(arc_counts) - arc_counts
    to_original = graph.first_arc[parts.origins] - first_copies
    copies = arcs[np.arange(len(copy_sources)) + to_original[copy_sources]]

    looping = np.flatnonzero(parts.self_loops)
    loop_arcs = np.zeros(len(looping), ARC)
    loop_arcs["input"] = parts.self_loops[looping]
    loop_arcs["cost"] = costs[parts.self_loops[looping]]
    loop_arcs["target"] = looping

    deferring = np.flatnonzero(defers)
    epsilon_arcs = np.zeros(len(deferring), ARC)
    epsilon_arcs["target"] = np.searchsorted(parts.origins, parts.origins[deferring])

    return Fst.from_arrays(
        start=parts.start,
        sources=np.concatenate([looping, deferring, copy_sources]),
        arcs=np.concatenate([loop_arcs, epsilon_arcs, copies]),
        final_costs=np.where(defers, np.inf, graph.final_costs[parts.origins]),
    )


class _Parts(NamedTuple):
    """The states of a graph after splitting, in the order of the states that they came from."""

    origins: Array  # Each part's state in the old graph.
    self_loops: Array  # The transition-id of each part's self-loop, or 0.
    start: int
    targets: Array  # The part that each old arc enters.


def _split_by_self_loop(
    start: int, arcs: Array, transitions: TransitionModel, epsilons: bool
) -> _Parts:
    """Give each state a part for each self-loop that the arcs into it call for.

    With `epsilons`, a state that is split also has a part without a loop, which is its first.
    """
    stride = transitions.num_ids + 1  # A part's key is state * stride + self-loop.
    target_keys = arcs["target"].astype(np.int64) * stride + transitions.self_loop_of[arcs["input"]]
    start_key = start * stride
    keys = np.unique(np.append(target_keys, start_key))
    if epsilons:
        split_states = np.flatnonzero(np.bincount(keys // stride) > 1)
        keys = np.union1d(keys, split_states * stride)
    origins, self_loops = np.divmod(keys, stride)
    return _Parts(
        origins,
        self_loops,
        start=int(np.searchsorted(keys, start_key)),
        targets=np.searchsorted(keys, target_keys),
    )
