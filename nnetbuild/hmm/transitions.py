"""Kaldi's transition model: what each label of an alignment or a graph stands for."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.hmm.topology import Topology
from nnetbuild.io.objects import reading_object
from nnetbuild.io.reader import Reader
from nnetbuild.io.writer import Writer

# Kaldi's defaults for estimation.
_MIN_COUNT = 5
_PROBABILITY_FLOOR = 0.01
_FLOORING_ROUNDS = 3

_SELF_LOOP_SCALE = 0.1
_CHAIN_SELF_LOOP_SCALE = 1.0
_TINY = 1e-30  # Stands in for zero in a logarithm or a divisor.
_MIN_LEAVING_PROBABILITY = 1e-10


class TransitionState(NamedTuple):
    """A state of a phone's HMM, with the pdfs that it has in some context."""

    phone: int
    hmm_state: int
    forward_pdf: int
    self_loop_pdf: int


class _Transition(NamedTuple):
    """What one transition-id stands for. The defaults are for id 0, which is epsilon."""

    state: int = 0
    phone: int = 0
    pdf: int = 0
    is_self_loop: bool = False
    is_exit: bool = False
    probability: float = 1.0


class TransitionModel:
    """Numbers the transitions of all states, from 1, and holds their probabilities.

    `first_id[i]` is the first transition-id of `states[i]`. The other arrays are indexed by
    transition-id, and have shape (num_ids + 1,):

        state_of      one more than the index in `states` of the state that it leaves
        phone_of      that state's phone
        pdf_of        the pdf that it emits
        is_self_loop  whether it stays in its state
        is_exit       whether it leaves its phone
        self_loop_of  the id of its state's self-loop, or 0
        log_probs     its log probability, by default that of the topology
    """

    def __init__(
        self, topology: Topology, states: Sequence[TransitionState], log_probs: Array | None = None
    ) -> None:
        self.topology = topology
        self.states = tuple(states)
        by_id = [_Transition(), *_transitions_of(states, topology)]
        self.state_of = np.array([transition.state for transition in by_id])
        self.phone_of = np.array([transition.phone for transition in by_id])
        self.pdf_of = np.array([transition.pdf for transition in by_id])
        self.is_self_loop = np.array([transition.is_self_loop for transition in by_id])
        self.is_exit = np.array([transition.is_exit for transition in by_id])
        self.first_id = np.searchsorted(self.state_of, np.arange(len(states)) + 1)

        loop_ids = np.flatnonzero(self.is_self_loop)
        loop_by_state = np.zeros(len(states) + 1, int)
        loop_by_state[self.state_of[loop_ids]] = loop_ids
        self.self_loop_of = loop_by_state[self.state_of]

        if log_probs is None:
            probabilities = np.array([transition.probability for transition in by_id])
            log_probs = np.log(np.maximum(probabilities, _TINY))
        self.log_probs = log_probs.astype(np.float32)

    @property
    def num_ids(self) -> int:
        """The number of transition-ids, which is also the last of them."""
        return len(self.pdf_of) - 1

    @cached_property  # Not set by the constructor, which unpickling does not run.
    def num_pdfs(self) -> int:
        """The number of pdfs, which count from 0."""
        return 1 + max(max(state.forward_pdf, state.self_loop_pdf) for state in self.states)

    @property
    def is_context_independent(self) -> bool:
        """Whether each state of each phone has the same pdfs in every context."""
        return len({(state.phone, state.hmm_state) for state in self.states}) == len(self.states)

    @classmethod
    def monophone(cls, topology: Topology, first_pdfs: Mapping[int, int]) -> "TransitionModel":
        """Return a model in which each phone's pdfs are numbered on from `first_pdfs[phone]`."""
        states = [
            TransitionState(
                phone,
                number,
                forward_pdf=first_pdfs[phone] + state.forward_class,
                self_loop_pdf=first_pdfs[phone] + state.self_loop_class,
            )
            for phone in topology.phones
            for number, state in enumerate(topology.emitting_states(phone))
        ]
        return cls(topology, states)

    def reestimated(self, counts: Array) -> "TransitionModel":
        """Return the most likely model, given how often each transition-id was taken.

        A state that was seen too rarely keeps the probabilities that it had.
        """
        state_counts = self._summed_over_state(counts)
        probabilities = counts / np.maximum(state_counts, 1)
        # Flooring and normalising disturb each other, less each time.
        for _ in range(_FLOORING_ROUNDS):
            probabilities /= np.maximum(self._summed_over_state(probabilities), _TINY)
            probabilities = np.maximum(probabilities, _PROBABILITY_FLOOR)
        log_probs = np.where(state_counts >= _MIN_COUNT, np.log(probabilities), self.log_probs)
        return TransitionModel(self.topology, self.states, log_probs)

    def costs(self, self_loop_scale: float | None = None) -> Array:
        """Return the cost in a graph of each transition-id, (num_ids + 1,).

        The scale weighs the choice between staying and leaving, but not that of where to go.
        By default it is 1 for a chain model, and otherwise 0.1.
        """
        if self_loop_scale is None:
            is_chain = self.topology.has_self_loop_classes
            self_loop_scale = _CHAIN_SELF_LOOP_SCALE if is_chain else _SELF_LOOP_SCALE
        staying = self._summed_over_state(np.exp(self.log_probs) * self.is_self_loop)
        log_leaving = np.log(np.maximum(1 - staying, _MIN_LEAVING_PROBABILITY))
        forward = self.log_probs - log_leaving + self_loop_scale * log_leaving
        return -np.where(self.is_self_loop, self_loop_scale * self.log_probs, forward)

    def _summed_over_state(self, values: Array) -> Array:
        """Return for each transition-id the sum of `values` over all the ids of its state."""
        sums: Array = np.bincount(self.state_of, values)[self.state_of]
        return sums

    @classmethod
    def load(cls, path: Path) -> "TransitionModel":
        """Read the transition model at the head of any `.mdl`, be it a GMM's or a network's."""
        with reading_object(path) as reader:
            return cls.read(reader)

    @classmethod
    def read(cls, reader: Reader) -> "TransitionModel":
        """Read and check a transition model. Kaldi's "triples" are states with only one pdf."""
        reader.expect("<TransitionModel>")
        topology = Topology.read(reader)
        has_two_pdfs = reader.peek_token() == "<Tuples>"
        tag = "Tuples" if has_two_pdfs else "Triples"
        reader.expect(f"<{tag}>")
        states = [_read_state(reader, topology, has_two_pdfs) for _ in range(reader.size())]
        reader.expect(f"</{tag}>")
        reader.expect("<LogProbs>")
        model = cls(topology, states, reader.vector())
        if not states or len(model.log_probs) != model.num_ids + 1:
            raise reader.error("the transition probabilities do not match the topology")
        reader.expect("</LogProbs>")
        reader.expect("</TransitionModel>")
        return model

    def write(self, writer: Writer) -> None:
        """Write what `read` reads."""
        has_two_pdfs = self.topology.has_self_loop_classes
        tag = "Tuples" if has_two_pdfs else "Triples"
        writer.token("<TransitionModel>")
        writer.newline()
        self.topology.write(writer)
        writer.token(f"<{tag}>")
        writer.integer(len(self.states))
        writer.newline()
        for state in self.states:
            writer.integer(state.phone)
            writer.integer(state.hmm_state)
            writer.integer(state.forward_pdf)
            if has_two_pdfs:
                writer.integer(state.self_loop_pdf)
            writer.newline()
        writer.token(f"</{tag}>")
        writer.token("<LogProbs>")
        writer.vector(self.log_probs)
        writer.token("</LogProbs>")
        writer.token("</TransitionModel>")
        writer.newline()


def _transitions_of(states: Sequence[TransitionState], topology: Topology) -> Iterator[_Transition]:
    """Yield the transitions of these states, in the order of their ids."""
    for state_number, state in enumerate(states, 1):
        hmm = topology[state.phone]
        for target, probability in hmm[state.hmm_state].transitions:
            is_self_loop = target == state.hmm_state
            yield _Transition(
                state=state_number,
                phone=state.phone,
                pdf=state.self_loop_pdf if is_self_loop else state.forward_pdf,
                is_self_loop=is_self_loop,
                is_exit=target == len(hmm) - 1,
                probability=probability,
            )


def _read_state(reader: Reader, topology: Topology, has_two_pdfs: bool) -> TransitionState:
    phone = reader.size()
    hmm_state = reader.size()
    forward_pdf = reader.size()
    if phone not in topology.hmm_index or hmm_state >= len(topology[phone]):
        raise reader.error(f"the topology has no state {hmm_state} for phone {phone}")
    self_loop_pdf = reader.size() if has_two_pdfs else forward_pdf
    return TransitionState(phone, hmm_state, forward_pdf, self_loop_pdf)
