"""Alignments in terms that need no tree, through which they are converted to a new one."""

from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.hmm.context import Hmms, Segments, windows_of
from nnetbuild.hmm.topology import Topology
from nnetbuild.hmm.transitions import TransitionModel


class Context(NamedTuple):
    """How many phones a tree may ask about, and which of them is the one being said."""

    width: int
    centre: int


CONTEXTS = {"monophone": Context(1, 0), "biphone": Context(2, 1), "triphone": Context(3, 1)}


class StatePath(NamedTuple):
    """The phones of an utterance, and the way through their HMMs. The arrays are (frames,)."""

    segments: Segments
    states: Array  # The state of the phone's HMM.
    choices: Array  # Which of that state's transitions is taken.

    @classmethod
    def of(cls, alignment: Array, transitions: TransitionModel) -> "StatePath":
        """Return the path of an alignment, which is a transition-id for each frame."""
        indexes = transitions.state_of[alignment] - 1  # Transition states count from 1.
        distinct, inverse = np.unique(indexes, return_inverse=True)
        states = np.array([transitions.states[index].hmm_state for index in distinct.tolist()])
        choices = alignment - transitions.first_id[indexes]
        return cls(Segments.of(alignment, transitions), states[inverse], choices)

    @classmethod
    def of_chain(cls, segments: Segments, topology: Topology) -> "StatePath":
        """Return the one path that some phones have in the chain topology."""
        # A chain HMM leaves for its state 1 on a phone's first frame, and else loops on 0.
        targets = [target for target, _ in topology.hmms[0][0].transitions]
        states = np.zeros(segments.bounds[-1], int)
        choices = np.full(len(states), targets.index(0))
        choices[segments.bounds[:-1]] = targets.index(1)
        return cls(segments, states, choices)

    def events(self, topology: Topology, context: Context) -> Array:
        """Return each frame's window of phones and its pdf class, (frames, width + 1)."""
        windows = np.array(windows_of(self.segments.phones, *context))
        hmm_of_phone = np.array([topology.hmm_index[phone] for phone in self.segments.phones])
        owners = self.segments.owners
        classes = _pdf_classes(topology)[hmm_of_phone[owners], self.states, self.choices]
        return np.column_stack([windows[owners], classes])

    def alignment(self, hmms: Hmms) -> Array:
        """Return the transition-ids, (frames,), of a model that has this path's topology."""
        windows = windows_of(self.segments.phones, hmms.tree.width, hmms.tree.centre)
        ids_by_phone = [hmms.first_ids(window) for window in windows]
        starts = np.cumsum([0, *map(len, ids_by_phone)])
        first_ids = np.concatenate(ids_by_phone)[starts[self.segments.owners] + self.states]
        transition_ids: Array = first_ids + self.choices
        return transition_ids


def _pdf_classes(topology: Topology) -> Array:
    """Return the pdf class of each transition, (HMMs, most states, most transitions)."""
    most_choices = max(len(state.transitions) for hmm in topology.hmms for state in hmm)
    classes = np.zeros((len(topology.hmms), max(map(len, topology.hmms)), most_choices), int)
    for index, hmm in enumerate(topology.hmms):
        for number, state in enumerate(hmm):
            for choice, (target, _) in enumerate(state.transitions):
                is_loop = target == number
                classes[index, number, choice] = (
                    state.self_loop_class if is_loop else state.forward_class
                )
    return classes
