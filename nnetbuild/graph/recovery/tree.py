"""A tree that agrees with a graph in every context that the graph has, and guesses in the others.

A graph has all the contexts of its own words, in any order. So only new words rest on guesses.
"""

from collections import defaultdict

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.graph.recovery.contexts import Contexts, contexts_in
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.hmm.tree import PDF_CLASS, Node, Table, Tree
from nnetbuild.io.fst import Fst

_LEFT, _CENTRE, _RIGHT = range(3)  # Keys of the tree.
# The weights of the evidence for a guess.
_SHARPNESS = 8  # The power of a likeness between phones.
_VARIANT_LIKENESS = 1.0  # Added for variants of one phone, such as AH_B and AH_I.
_VARIANT_VOTE = 0.3  # For what a variant of the central phone does in the same context.
_LEAST_VOTE = 1e-12


def tree_of(graph: Fst, transitions: TransitionModel) -> Tree:
    """Return a tree for a graph over transition-ids, with the least context that explains it."""
    if transitions.is_context_independent:
        return Tree.monophone(transitions)
    states = _States(transitions)
    for with_right in (False, True):
        contexts = contexts_in(graph, transitions, with_right=with_right)
        if states.are_settled_by(contexts):
            return states.tree(contexts, with_right)
    raise InputError(
        "the pdfs here depend on more than a phone's two neighbours, or the graph is another "
        "model's; put the model's 'tree' beside it"
    )


class _States:
    """The states of a transition model. Those of one slot, a phone's HMM state, are rivals."""

    def __init__(self, transitions: TransitionModel) -> None:
        self._topology = transitions.topology
        table = np.array(transitions.states)
        self._phones = table[:, 0]
        self._pdfs = table[:, 2:]  # Forward and self-loop.
        self._slots, self._slot_of = np.unique(table[:, :2], axis=0, return_inverse=True)
        self._leaf_of = np.unique(self._pdfs, axis=0, return_inverse=True)[1]
        self._num_phones = self._phones.max() + 1

    def are_settled_by(self, contexts: Contexts) -> bool:
        """Whether no slot has two states in one context."""
        coordinates = self._slot_of[contexts.states], contexts.left, contexts.right
        shape = len(self._slots), self._num_phones, self._num_phones
        return len(np.unique(np.ravel_multi_index(coordinates, shape))) == len(contexts.states)

    def tree(self, contexts: Contexts, with_right: bool) -> Tree:
        """Return tables by phone, by pdf class, by left phone and perhaps by right phone."""
        left_votes = self._votes(contexts.left, contexts.states)
        right_votes = np.ones((1, len(self._pdfs)))
        if with_right:
            right_votes = self._votes(contexts.right, contexts.states)
        slot_of_row = self._slot_of[contexts.states]
        by_phone: dict[int, dict[int, Node]] = defaultdict(dict)
        for slot, (phone, number) in enumerate(self._slots.tolist()):
            rivals = np.flatnonzero(self._slot_of == slot)
            votes = left_votes[:, None, rivals] * right_votes[None, :, rivals]
            chosen = rivals[votes.argmax(-1)]
            seen = slot_of_row == slot
            chosen[contexts.left[seen], contexts.right[seen]] = contexts.states[seen]
            hmm_state = self._topology[phone][number]
            classes = hmm_state.forward_class, hmm_state.self_loop_class
            for pdf_class, pdfs in zip(classes, self._pdfs.T, strict=True):
                by_phone[phone][pdf_class] = _table(pdfs[chosen])
        tables = {phone: Table.of(PDF_CLASS, nodes) for phone, nodes in by_phone.items()}
        return Tree(width=3 if with_right else 2, centre=_CENTRE, root=Table.of(_CENTRE, tables))

    def _votes(self, neighbours: Array, states: Array) -> Array:
        """Return how well each state suits each phone on one side of it, (phones, states).

        A phone votes for the states that it was seen with, and so do the phones that are like it.
        """
        with_state = self._seen_together(neighbours, states, len(self._pdfs))
        with_leaf = self._seen_together(neighbours, self._leaf_of[states], len(self._pdfs))
        evidence = with_state + _VARIANT_VOTE * with_leaf[:, self._leaf_of]
        weights = self._likeness(neighbours, states) ** _SHARPNESS
        votes: Array = weights @ evidence + _LEAST_VOTE
        return votes

    def _likeness(self, neighbours: Array, states: Array) -> Array:
        """Return how often two neighbours lead to the same state of a slot, (phones, phones)."""
        with_state = self._seen_together(neighbours, states, len(self._pdfs))
        counts = np.zeros((self._num_phones, len(self._slots)), np.float32)
        np.add.at(counts.T, self._slot_of, with_state.T)
        shares = with_state / np.sqrt(np.maximum(counts[:, self._slot_of], 1))
        with_slot = np.minimum(counts, 1)
        agreement = (shares @ shares.T + 0.5) / (with_slot @ with_slot.T + 1)
        # The variants of a phone are known by the pdfs that they share.
        own_leaves = self._seen_together(self._phones, self._leaf_of, len(self._pdfs))
        likeness: Array = agreement + _VARIANT_LIKENESS * np.minimum(own_leaves @ own_leaves.T, 1)
        return likeness

    def _seen_together(self, phones: Array, items: Array, num_items: int) -> Array:
        seen = np.zeros((self._num_phones, num_items), np.float32)
        seen[phones, items] = 1
        return seen


def _table(pdfs: Array) -> Table:
    """Return the node for pdfs of shape (left phones, right phones or 1)."""
    if pdfs.shape[1] == 1:
        return Table(_LEFT, tuple(pdfs[:, 0].tolist()))
    distinct = {row.tobytes(): row for row in pdfs}
    nodes = {key: Table(_RIGHT, tuple(row.tolist())) for key, row in distinct.items()}
    return Table(_LEFT, tuple(nodes[row.tobytes()] for row in pdfs))
