"""A tree with its transition model: the HMM of a phone in context, and alignments of such."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.hmm.transitions import TransitionModel, TransitionState
from nnetbuild.hmm.tree import NO_PHONE, Tree

Window = tuple[int, ...]  # A phone, with as many of its neighbours as the tree looks at.


class Hmms:
    """The HMMs of all phones in all contexts. The tree and the transitions must be of one model."""

    def __init__(self, tree: Tree, transitions: TransitionModel) -> None:
        self.tree = tree
        self.transitions = transitions
        self._index = {state: index for index, state in enumerate(transitions.states)}
        self._known: dict[Window, list[int]] = {}

    def first_ids(self, window: Window) -> list[int]:
        """Return the first transition-id of each emitting state of the window's central phone."""
        if window not in self._known:
            first_id = self.transitions.first_id
            self._known[window] = [first_id[self._index[state]] for state in self._states(window)]
        return self._known[window]

    def _states(self, window: Window) -> list[TransitionState]:
        topology = self.transitions.topology
        phone = window[self.tree.centre]
        if phone not in topology.hmm_index:
            raise InputError(f"the model has no phone {phone}; it is of another lang directory")
        return [
            TransitionState(
                phone,
                number,
                forward_pdf=self.tree.pdf(window, state.forward_class),
                self_loop_pdf=self.tree.pdf(window, state.self_loop_class),
            )
            for number, state in enumerate(topology.emitting_states(phone))
        ]


def windows_of(phones: Sequence[int], width: int, centre: int) -> list[Window]:
    """Return the window of each phone of an utterance, with `NO_PHONE` beyond the ends."""
    padded = (NO_PHONE,) * centre + tuple(phones) + (NO_PHONE,) * (width - centre - 1)
    return [padded[start : start + width] for start in range(len(phones))]


def divided_up(frames: Array, factor: int) -> Array:
    """Return `frames / factor`, rounded up."""
    return -(-frames // factor)


class Segments(NamedTuple):
    """The phones of an alignment. Phone i runs from frame `bounds[i]` up to `bounds[i + 1]`."""

    phones: list[int]
    bounds: Array

    @classmethod
    def of(cls, alignment: Array, transitions: TransitionModel) -> "Segments":
        """Find the phones in an alignment, which is a transition-id for each frame."""
        is_loop = transitions.is_self_loop[alignment]
        states = transitions.state_of[alignment]
        move_frames = np.flatnonzero(~is_loop)
        exit_moves = np.flatnonzero(transitions.is_exit[alignment[move_frames]])
        # By default, Kaldi puts a state's self-loops after the transition that leaves it.
        # A phone then lasts until the move after its exit.
        is_reordered = not is_loop[0] and (states[1:] == states[:-1])[is_loop[1:]].all()
        if is_reordered:
            ends = np.append(move_frames, len(alignment))[exit_moves + 1]
        else:
            ends = move_frames[exit_moves] + 1
        bounds = np.unique([0, *ends, len(alignment)])
        return cls(transitions.phone_of[alignment[bounds[:-1]]].tolist(), bounds)

    def subsampled(self, factor: int) -> "Segments":
        """Return the segments at a lower frame rate, where every phone keeps at least one frame."""
        bounds = divided_up(self.bounds, factor)
        frames = bounds[-1]
        if frames < len(self.phones):
            raise InputError(f"its {frames} output frames are too few for its phones")
        # Each bound is later than the earliest possible by some slack, which must never shrink
        # and must leave a frame for each phone that is still to come.
        earliest = np.arange(len(bounds))
        slack = np.minimum(np.maximum.accumulate(bounds - earliest), frames - len(self.phones))
        return Segments(self.phones, earliest + slack)

    @property
    def owners(self) -> Array:
        """The index in `phones` of the phone that each frame belongs to, (frames,)."""
        return np.repeat(np.arange(len(self.phones)), np.diff(self.bounds))
