"""The HMM of each phone, in Kaldi's `topo` format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnetbuild.io.objects import reading_object
from nnetbuild.io.reader import Reader
from nnetbuild.io.writer import Writer

NO_PDF = -1
_MAX_PHONE = 1_000_000


@dataclass(frozen=True)
class HmmState:
    forward_class: int = NO_PDF
    self_loop_class: int = NO_PDF
    transitions: tuple[tuple[int, float], ...] = ()  # (next state, probability)


Hmm = tuple[HmmState, ...]  # The last state is final and emits nothing.


@dataclass(frozen=True)
class Topology:
    hmms: tuple[Hmm, ...]
    hmm_index: dict[int, int]  # By phone.

    def __getitem__(self, phone: int) -> Hmm:
        return self.hmms[self.hmm_index[phone]]

    @property
    def phones(self) -> list[int]:
        return sorted(self.hmm_index)

    @property
    def has_self_loop_classes(self) -> bool:
        return any(s.forward_class != s.self_loop_class for hmm in self.hmms for s in hmm)

    @classmethod
    def standard(cls, speech: Sequence[int], silence: Sequence[int]) -> "Topology":
        """Three states left to right for speech; five for silence, the middle ones connected."""

        def chained(state: int) -> HmmState:
            return HmmState(state, state, ((state, 0.75), (state + 1, 0.25)))

        def spread(state: int, first: int) -> HmmState:
            return HmmState(state, state, tuple((first + step, 0.25) for step in range(4)))

        speech_hmm = (chained(0), chained(1), chained(2), HmmState())
        silence_hmm = (spread(0, 0), *(spread(s, 1) for s in (1, 2, 3)), chained(4), HmmState())
        return cls((speech_hmm, silence_hmm), dict.fromkeys(speech, 0) | dict.fromkeys(silence, 1))

    @classmethod
    def chain(cls, phones: Sequence[int]) -> "Topology":
        """A phone has one pdf for its first frame, and another for any further ones."""
        hmm = HmmState(0, 1, ((0, 0.5), (1, 0.5))), HmmState()
        return cls((hmm,), dict.fromkeys(phones, 0))

    @classmethod
    def load(cls, path: Path) -> "Topology":
        with reading_object(path) as reader:
            return cls.read(reader)

    @classmethod
    def read(cls, reader: Reader) -> "Topology":
        reader.expect("<Topology>")
        topology = _read_binary(reader) if reader.binary else _read_text(reader)
        reader.expect("</Topology>")
        targets_exist = all(
            0 <= target < len(hmm) and 0 <= probability <= 1
            for hmm in topology.hmms
            for state in hmm
            for target, probability in state.transitions
        )
        phones_exist = all(
            0 < phone <= _MAX_PHONE and 0 <= index < len(topology.hmms)
            for phone, index in topology.hmm_index.items()
        )
        if not (targets_exist and phones_exist and topology.hmm_index and all(topology.hmms)):
            raise reader.error("the topology has an impossible phone, state or probability")
        return topology

    def write(self, writer: Writer) -> None:
        writer.token("<Topology>")
        writer.newline()
        (_write_binary if writer.binary else _write_text)(self, writer)
        writer.token("</Topology>")
        writer.newline()


def _read_binary(reader: Reader) -> Topology:
    reader.packed_integers()  # The phones, which the next vector implies.
    indexes = reader.packed_integers().tolist()
    count = reader.integer()
    two_classes = count == -1
    hmms = []
    for _ in range(reader.size() if two_classes else count):
        states = []
        for _ in range(reader.size()):
            forward = reader.integer()
            self_loop = reader.integer() if two_classes else forward
            transitions = tuple((reader.integer(), reader.real()) for _ in range(reader.size()))
            states.append(HmmState(forward, self_loop, transitions))
        hmms.append(tuple(states))
    return Topology(tuple(hmms), {phone: i for phone, i in enumerate(indexes) if i != -1})


def _read_text(reader: Reader) -> Topology:
    hmms: list[Hmm] = []
    hmm_index = {}
    while reader.accept("<TopologyEntry>"):
        reader.expect("<ForPhones>")
        while not reader.accept("</ForPhones>"):
            hmm_index[reader.integer()] = len(hmms)
        states: list[HmmState] = []
        while reader.accept("<State>"):
            if reader.integer() != len(states):
                raise reader.error("the states of a topology must be numbered 0, 1, 2, ...")
            states.append(_read_text_state(reader))
        reader.expect("</TopologyEntry>")
        hmms.append(tuple(states))
    return Topology(tuple(hmms), hmm_index)


def _read_text_state(reader: Reader) -> HmmState:
    forward = self_loop = NO_PDF
    if reader.accept("<PdfClass>"):
        forward = self_loop = reader.integer()
    elif reader.accept("<ForwardPdfClass>"):
        forward = reader.integer()
        reader.expect("<SelfLoopPdfClass>")
        self_loop = reader.integer()
    transitions = []
    while reader.accept("<Transition>"):
        transitions.append((reader.integer(), reader.real()))
    reader.expect("</State>")
    return HmmState(forward, self_loop, tuple(transitions))


def _write_binary(topology: Topology, writer: Writer) -> None:
    phones, two_classes = topology.phones, topology.has_self_loop_classes
    writer.packed_integers(np.array(phones))
    writer.packed_integers(np.array([topology.hmm_index.get(p, -1) for p in range(phones[-1] + 1)]))
    if two_classes:
        writer.integer(-1)
    writer.integer(len(topology.hmms))
    for hmm in topology.hmms:
        writer.integer(len(hmm))
        for state in hmm:
            writer.integer(state.forward_class)
            if two_classes:
                writer.integer(state.self_loop_class)
            writer.integer(len(state.transitions))
            for target, probability in state.transitions:
                writer.integer(target)
                writer.real(probability)


def _write_text(topology: Topology, writer: Writer) -> None:
    two_classes = topology.has_self_loop_classes
    for index, hmm in enumerate(topology.hmms):
        phones = " ".join(str(p) for p in topology.phones if topology.hmm_index[p] == index)
        writer.raw(f"<TopologyEntry>\n<ForPhones>\n{phones}\n</ForPhones>\n".encode())
        for number, state in enumerate(hmm):
            writer.token(f"<State> {number}")
            if state.forward_class != NO_PDF:
                writer.token("<ForwardPdfClass>" if two_classes else "<PdfClass>")
                writer.integer(state.forward_class)
                if two_classes:
                    writer.token(f"<SelfLoopPdfClass> {state.self_loop_class}")
            for target, probability in state.transitions:
                writer.token(f"<Transition> {target}")
                writer.real(probability)
            writer.raw(b"</State>\n")
        writer.raw(b"</TopologyEntry>\n")
