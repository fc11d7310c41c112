"""A tree with its transition model: the HMM of a phone in context, and alignments of such."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.hmm.transitions import TransitionModel, TransitionState
from nnetbuild.hmm.tree import NO_PHONE, Tree

Window = tuple[int, ...]


class Hmms:
    def __init__(self, tree: Tree, transitions: TransitionModel) -> None:
        self.tree, self.transitions = tree, transitions
        self._index = {state: index for index, state in enumerate(transitions.states)}
        self._known: dict[Window, list[int]] = {}

    def first_ids(self, window: Window) -> list[int]:
        """The first transition-id of each state of the window's central phone."""
        if window not in self._known:
            tree, phone = self.tree, window[self.tree.centre]
            if phone not in self.transitions.topology.hmm_index:
                raise InputError(f"the model has no phone {phone}; it is of another lang directory")
            states = [
                TransitionState(
                    phone,
                    number,
                    tree.pdf(window, state.forward_class),
                    tree.pdf(window, state.self_loop_class),
                )
                for number, state in enumerate(self.transitions.topology[phone][:-1])
            ]
            self._known[window] = [self.transitions.first_id[self._index[s]] for s in states]
        return self._known[window]


def windows_of(phones: Sequence[int], width: int, centre: int) -> list[Window]:
    padded = (NO_PHONE,) * centre + tuple(phones) + (NO_PHONE,) * (width - centre - 1)
    return [padded[start : start + width] for start in range(len(phones))]


class Segments(NamedTuple):
    """Phone i runs from frame `bounds[i]` up to `bounds[i + 1]`."""

    phones: list[int]
    bounds: Array

    @classmethod
    def of(cls, alignment: Array, transitions: TransitionModel) -> "Segments":
        loops, states = transitions.is_self_loop[alignment], transitions.state_of[alignment]
        # By default, Kaldi puts a state's self-loops after the transition that leaves it.
        reordered = not loops[0] and (states[1:] == states[:-1])[loops[1:]].all()
        moves = np.flatnonzero(~loops)
        exits = np.flatnonzero(transitions.is_exit[alignment[moves]])
        ends = np.append(moves, len(alignment))[exits + 1] if reordered else moves[exits] + 1
        bounds = np.unique([0, *ends, len(alignment)])
        return cls(transitions.phone_of[alignment[bounds[:-1]]].tolist(), bounds)

    def subsampled(self, factor: int) -> "Segments":
        """At a lower frame rate, at which every phone keeps at least one frame."""
        frames, steps = -(-self.bounds[-1] // factor), np.arange(len(self.bounds))
        if frames < len(self.phones):
            raise InputError(f"its {frames} output frames are too few for its phones")
        slack = np.maximum.accumulate(-(-self.bounds // factor) - steps)
        return Segments(self.phones, np.minimum(slack, frames - len(self.phones)) + steps)

    @property
    def owners(self) -> Array:
        """For each frame, which of the phones it belongs to."""
        return np.repeat(np.arange(len(self.phones)), np.diff(self.bounds))
