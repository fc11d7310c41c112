"""Which HMM states a graph gives each phone after, and before, each other phone."""

from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import as_int64, compiled
from nnetbuild.graph.algorithms.storage import Graph
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.hmm.tree import NO_PHONE
from nnetbuild.io.fst import Fst

_PHONE_BITS = 24
_UNMARKED = -1


class Contexts(NamedTuple):
    """What a graph has: row i says that `transitions.states[states[i]]` is between two phones."""

    states: Array
    left: Array
    right: Array


class _Labels(NamedTuple):
    """What each transition-id does."""

    state_index: Array
    is_self_loop: Array
    is_exit: Array
    phone_begun: Array


def phones_begun(transitions: TransitionModel) -> Array:
    """Return for each transition-id the phone whose first state it leaves, or else 0."""
    is_first = np.array([False, *(state.hmm_state == 0 for state in transitions.states)])
    begins = is_first[transitions.state_of] & ~transitions.is_self_loop
    return np.where(begins, transitions.phone_of, NO_PHONE)


def contexts_in(fst: Fst, transitions: TransitionModel, *, with_right: bool) -> Contexts:
    """Return all the contexts of a graph over transition-ids. `right` is zeros unless asked for."""
    labels = _Labels(
        transitions.state_of - 1,
        transitions.is_self_loop,
        transitions.is_exit,
        phones_begun(transitions),
    )
    marks = np.full((2, fst.num_states), _UNMARKED, np.int64)
    graph = Graph.of(fst)
    packed, left = [], []
    for phone, starts in _states_after_each_phone(fst, transitions).items():
        packed.append(_states_that_follow(graph, labels, starts, phone, with_right, marks))
        left.append(np.full(len(packed[-1]), phone))
    states, right = np.divmod(np.concatenate(packed), 1 << _PHONE_BITS)
    return Contexts(states, np.concatenate(left), right)


def _states_after_each_phone(fst: Fst, transitions: TransitionModel) -> dict[int, Array]:
    exits = np.flatnonzero(transitions.is_exit[fst.arcs["input"]])
    small = np.min_scalar_type(transitions.phone_of.max())  # Small integers sort in linear time.
    phones = transitions.phone_of.astype(small)[fst.arcs["input"][exits]]
    targets = fst.arcs["target"][exits][np.argsort(phones, kind="stable")]
    by_phone = np.split(targets, np.cumsum(np.bincount(phones, minlength=1))[:-1])
    return dict(enumerate(by_phone)) | {NO_PHONE: np.array([fst.start], targets.dtype)}


@compiled
def _states_that_follow(
    graph: Graph, labels: _Labels, starts: Array, left: int, with_right: bool, marks: Array
) -> Array:
    """Walk through one phone from each start. Return its HMM states, packed with the next phone.

    `marks`, (2, states), is kept from call to call, so that no call has to clear it.
    """
    found = set()
    pending = [as_int64(state) for state in starts]
    while pending:
        state = pending.pop()
        if marks[0, state] == left:
            continue
        marks[0, state] = left
        for index in range(graph.first_arc[state], graph.first_arc[state + 1]):
            label, target = graph.arcs[index]["input"], as_int64(graph.arcs[index]["target"])
            if labels.is_self_loop[label]:
                continue
            if not labels.is_exit[label]:
                pending.append(target)
            packed = labels.state_index[label] << _PHONE_BITS
            if label and with_right:
                mark = index << _PHONE_BITS | left
                for right in _next_phones(graph, labels, target, mark, marks[1]):
                    found.add(packed | right)
            elif label:
                found.add(packed)
    return np.array(list(found), np.int64)


@compiled
def _next_phones(graph: Graph, labels: _Labels, start: int, mark: int, marks: Array) -> list[int]:
    """Return the phones that can be the next to begin, and `NO_PHONE` if the end can come."""
    phones = []
    pending = [start]
    while pending:
        state = pending.pop()
        if marks[state] == mark:
            continue
        marks[state] = mark
        if graph.final_costs[state] < np.inf:
            phones.append(NO_PHONE)
        for index in range(graph.first_arc[state], graph.first_arc[state + 1]):
            arc = graph.arcs[index]
            if labels.phone_begun[arc["input"]]:
                phones.append(labels.phone_begun[arc["input"]])
            else:
                pending.append(arc["target"])
    return phones
