"""Kaldi's transition model: what each label of an alignment or a graph stands for."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.hmm.topology import Topology
from nnetbuild.io.objects import reading_object
from nnetbuild.io.reader import Reader
from nnetbuild.io.writer import Writer

_MIN_COUNT = 5
_PROBABILITY_FLOOR = 0.01


class TransitionState(NamedTuple):
    phone: int
    hmm_state: int
    forward_pdf: int
    self_loop_pdf: int


class TransitionModel:
    """Transition-ids count from 1 through each state's transitions. The arrays are by id."""

    def __init__(
        self, topology: Topology, states: Sequence[TransitionState], log_probs: Array | None = None
    ) -> None:
        self.topology = topology
        self.states = tuple(states)
        rows = [(0, 0, False, 0, False, 1.0)]
        for index, state in enumerate(states):
            hmm = topology[state.phone]
            for target, probability in hmm[state.hmm_state].transitions:
                loops, exits = target == state.hmm_state, target == len(hmm) - 1
                pdf = state.self_loop_pdf if loops else state.forward_pdf
                rows.append((index + 1, state.phone, exits, pdf, loops, probability))
        columns = [np.array(column) for column in zip(*rows, strict=True)]
        self.state_of, self.phone_of, self.is_exit, self.pdf_of, self.is_self_loop = columns[:5]
        self.first_id = np.searchsorted(self.state_of, np.arange(len(states)) + 1)  # By state.
        loop_ids = np.flatnonzero(self.is_self_loop)
        by_state = np.zeros(len(states) + 1, int)
        by_state[self.state_of[loop_ids]] = loop_ids
        self.self_loop_of = by_state[self.state_of]
        if log_probs is None:
            log_probs = np.log(np.maximum(columns[5], 1e-30))
        self.log_probs = log_probs.astype(np.float32)

    @property
    def num_ids(self) -> int:
        return len(self.pdf_of) - 1

    @property
    def num_pdfs(self) -> int:
        return 1 + max(max(state.forward_pdf, state.self_loop_pdf) for state in self.states)

    @property
    def is_context_independent(self) -> bool:
        return len({state[:2] for state in self.states}) == len(self.states)

    @classmethod
    def monophone(cls, topology: Topology, first_pdfs: Mapping[int, int]) -> "TransitionModel":
        """Each phone's pdf classes are numbered on from `first_pdfs[phone]`."""
        states = [
            TransitionState(
                phone,
                number,
                first_pdfs[phone] + state.forward_class,
                first_pdfs[phone] + state.self_loop_class,
            )
            for phone in topology.phones
            for number, state in enumerate(topology[phone][:-1])
        ]
        return cls(topology, states)

    def reestimated(self, counts: Array) -> "TransitionModel":
        """Maximum likelihood from counts by id. A state seen too rarely keeps what it had."""
        totals = np.bincount(self.state_of, counts)[self.state_of]
        probs = counts / np.maximum(totals, 1)
        for _ in range(3):  # Flooring and normalising disturb each other, less each time.
            probs /= np.maximum(np.bincount(self.state_of, probs), 1e-30)[self.state_of]
            probs = np.maximum(probs, _PROBABILITY_FLOOR)
        log_probs = np.where(totals >= _MIN_COUNT, np.log(probs), self.log_probs)
        return TransitionModel(self.topology, self.states, log_probs)

    def costs(self, self_loop_scale: float | None = None) -> Array:
        """Graph costs by id. The scale weighs the choice between staying and leaving."""
        if self_loop_scale is None:
            self_loop_scale = 1.0 if self.topology.has_self_loop_classes else 0.1
        stay = np.bincount(self.state_of, np.exp(self.log_probs) * self.is_self_loop)
        log_leave = np.log(np.maximum(1 - stay, 1e-10))[self.state_of]
        forward = self.log_probs - log_leave + self_loop_scale * log_leave
        return -np.where(self.is_self_loop, self_loop_scale * self.log_probs, forward)

    @classmethod
    def load(cls, path: Path) -> "TransitionModel":
        """The transition model at the head of any `.mdl`, be it a GMM's or a network's."""
        with reading_object(path) as reader:
            return cls.read(reader)

    @classmethod
    def read(cls, reader: Reader) -> "TransitionModel":
        reader.expect("<TransitionModel>")
        topology = Topology.read(reader)
        tag = "Tuples" if reader.peek_token() == "<Tuples>" else "Triples"
        reader.expect(f"<{tag}>")
        states = []
        for _ in range(reader.size()):
            phone, hmm_state, pdf = reader.size(), reader.size(), reader.size()
            if phone not in topology.hmm_index or hmm_state >= len(topology[phone]):
                raise reader.error(f"the topology has no state {hmm_state} for phone {phone}")
            self_loop_pdf = reader.size() if tag == "Tuples" else pdf
            states.append(TransitionState(phone, hmm_state, pdf, self_loop_pdf))
        reader.expect(f"</{tag}>")
        reader.expect("<LogProbs>")
        model = cls(topology, states, reader.vector())
        if not states or len(model.log_probs) != model.num_ids + 1:
            raise reader.error("the transition probabilities do not match the topology")
        reader.expect("</LogProbs>")
        reader.expect("</TransitionModel>")
        return model

    def write(self, writer: Writer) -> None:
        tag, width = ("Tuples", 4) if self.topology.has_self_loop_classes else ("Triples", 3)
        writer.token("<TransitionModel>")
        writer.newline()
        self.topology.write(writer)
        writer.token(f"<{tag}>")
        writer.integer(len(self.states))
        writer.newline()
        for state in self.states:
            for value in state[:width]:
                writer.integer(value)
            writer.newline()
        writer.token(f"</{tag}>")
        writer.token("<LogProbs>")
        writer.vector(self.log_probs)
        writer.token("</LogProbs>")
        writer.token("</TransitionModel>")
        writer.newline()
