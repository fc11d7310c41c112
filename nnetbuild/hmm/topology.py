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

# In the binary form.
_NO_HMM = -1  # The index of a number that is not a phone.
_TWO_CLASSES_MARK = -1  # Comes before the number of HMMs.


@dataclass(frozen=True)
class HmmState:
    """A state of a phone's HMM. The tree turns each pdf class into a pdf, given the context.

    A self-loop emits `self_loop_class`, and any other transition emits `forward_class`.
    """

    forward_class: int = NO_PDF
    self_loop_class: int = NO_PDF
    transitions: tuple[tuple[int, float], ...] = ()  # (next state, probability)


Hmm = tuple[HmmState, ...]  # The last state is final and emits nothing.


@dataclass(frozen=True)
class Topology:
    """The distinct HMMs, and for each phone the index of its HMM. `topology[phone]` is that HMM."""

    hmms: tuple[Hmm, ...]
    hmm_index: dict[int, int]

    def __getitem__(self, phone: int) -> Hmm:
        return self.hmms[self.hmm_index[phone]]

    def emitting_states(self, phone: int) -> Hmm:
        """Return the states of a phone's HMM but the final one."""
        return self[phone][:-1]

    @property
    def phones(self) -> list[int]:
        """The phones that have an HMM, in order."""
        return sorted(self.hmm_index)

    @property
    def has_self_loop_classes(self) -> bool:
        """Whether some self-loop has a pdf class of its own, as in a chain model."""
        states = (state for hmm in self.hmms for state in hmm)
        return any(state.forward_class != state.self_loop_class for state in states)

    @property
    def is_for_chain(self) -> bool:
        """Whether each phone has a pdf class for its first frame and one for the rest, if any.

        Chain models from before 2017 have a second state for the rest.
        """
        return self.has_self_loop_classes or all(
            len(hmm) == 3 and {target for target, _ in hmm[0].transitions} == {1, 2}
            for hmm in self.hmms
        )

    @classmethod
    def standard(cls, speech: Sequence[int], silence: Sequence[int]) -> "Topology":
        """Return Kaldi's usual topology for these phones.

        Speech has three states from left to right. Silence has five, the middle ones connected.
        """
        speech_hmm = (_stay_or_advance(0), _stay_or_advance(1), _stay_or_advance(2), HmmState())
        silence_hmm = (
            _to_any_of(0, targets=(0, 1, 2, 3)),
            _to_any_of(1, targets=(1, 2, 3, 4)),
            _to_any_of(2, targets=(1, 2, 3, 4)),
            _to_any_of(3, targets=(1, 2, 3, 4)),
            _stay_or_advance(4),
            HmmState(),
        )
        return cls((speech_hmm, silence_hmm), dict.fromkeys(speech, 0) | dict.fromkeys(silence, 1))

    @classmethod
    def chain(cls, phones: Sequence[int]) -> "Topology":
        """Return LF-MMI's topology: one pdf for a phone's first frame, and one for any others."""
        state = HmmState(forward_class=0, self_loop_class=1, transitions=((0, 0.5), (1, 0.5)))
        hmm = (state, HmmState())
        return cls((hmm,), dict.fromkeys(phones, 0))

    @classmethod
    def load(cls, path: Path) -> "Topology":
        """Read a `topo` file."""
        with reading_object(path) as reader:
            return cls.read(reader)

    @classmethod
    def read(cls, reader: Reader) -> "Topology":
        """Read and check a topology, in text or binary."""
        reader.expect("<Topology>")
        topology = _read_binary(reader) if reader.binary else _read_text(reader)
        reader.expect("</Topology>")
        if not _is_possible(topology):
            raise reader.error("the topology has an impossible phone, state or probability")
        return topology

    def write(self, writer: Writer) -> None:
        """Write the topology. Its text and binary forms differ in structure."""
        writer.token("<Topology>")
        writer.newline()
        if writer.binary:
            _write_binary(self, writer)
        else:
            _write_text(self, writer)
        writer.token("</Topology>")
        writer.newline()


def _stay_or_advance(number: int) -> HmmState:
    return HmmState(number, number, ((number, 0.75), (number + 1, 0.25)))


def _to_any_of(number: int, targets: Sequence[int]) -> HmmState:
    return HmmState(number, number, tuple((target, 1 / len(targets)) for target in targets))


def _is_possible(topology: Topology) -> bool:
    transitions_are_possible = all(
        0 <= target < len(hmm) and 0 <= probability <= 1
        for hmm in topology.hmms
        for state in hmm
        for target, probability in state.transitions
    )
    phones_are_possible = all(
        0 < phone <= _MAX_PHONE and 0 <= index < len(topology.hmms)
        for phone, index in topology.hmm_index.items()
    )
    nothing_is_empty = bool(topology.hmm_index) and all(topology.hmms)
    return transitions_are_possible and phones_are_possible and nothing_is_empty


def _read_binary(reader: Reader) -> Topology:
    reader.packed_integers()  # The phones, which the next vector implies.
    indexes = reader.packed_integers().tolist()
    num_hmms = reader.integer()
    has_two_classes = num_hmms == _TWO_CLASSES_MARK
    if has_two_classes:
        num_hmms = reader.size()
    hmms = []
    for _ in range(num_hmms):
        num_states = reader.size()
        hmms.append(tuple(_read_binary_state(reader, has_two_classes) for _ in range(num_states)))
    hmm_index = {phone: index for phone, index in enumerate(indexes) if index != _NO_HMM}
    return Topology(tuple(hmms), hmm_index)


def _read_binary_state(reader: Reader, has_two_classes: bool) -> HmmState:
    forward_class = reader.integer()
    self_loop_class = reader.integer() if has_two_classes else forward_class
    num_transitions = reader.size()
    transitions = tuple((reader.integer(), reader.real()) for _ in range(num_transitions))
    return HmmState(forward_class, self_loop_class, transitions)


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
    forward_class = self_loop_class = NO_PDF
    if reader.accept("<PdfClass>"):
        forward_class = self_loop_class = reader.integer()
    elif reader.accept("<ForwardPdfClass>"):
        forward_class = reader.integer()
        reader.expect("<SelfLoopPdfClass>")
        self_loop_class = reader.integer()
    transitions = []
    while reader.accept("<Transition>"):
        transitions.append((reader.integer(), reader.real()))
    reader.expect("</State>")
    return HmmState(forward_class, self_loop_class, tuple(transitions))


def _write_binary(topology: Topology, writer: Writer) -> None:
    phones = topology.phones
    indexes = [topology.hmm_index.get(phone, _NO_HMM) for phone in range(phones[-1] + 1)]
    has_two_classes = topology.has_self_loop_classes
    writer.packed_integers(np.array(phones))
    writer.packed_integers(np.array(indexes))
    if has_two_classes:
        writer.integer(_TWO_CLASSES_MARK)
    writer.integer(len(topology.hmms))
    for hmm in topology.hmms:
        writer.integer(len(hmm))
        for state in hmm:
            _write_binary_state(state, writer, has_two_classes)


def _write_binary_state(state: HmmState, writer: Writer, has_two_classes: bool) -> None:
    writer.integer(state.forward_class)
    if has_two_classes:
        writer.integer(state.self_loop_class)
    writer.integer(len(state.transitions))
    for target, probability in state.transitions:
        writer.integer(target)
        writer.real(probability)


def _write_text(topology: Topology, writer: Writer) -> None:
    has_two_classes = topology.has_self_loop_classes
    for index, hmm in enumerate(topology.hmms):
        phones = [str(phone) for phone in topology.phones if topology.hmm_index[phone] == index]
        writer.raw(f"<TopologyEntry>\n<ForPhones>\n{' '.join(phones)}\n</ForPhones>\n".encode())
        for number, state in enumerate(hmm):
            writer.token(f"<State> {number}")
            _write_text_state(state, writer, has_two_classes)
            writer.raw(b"</State>\n")
        writer.raw(b"</TopologyEntry>\n")


def _write_text_state(state: HmmState, writer: Writer, has_two_classes: bool) -> None:
    if state.forward_class != NO_PDF:
        if has_two_classes:
            writer.token(f"<ForwardPdfClass> {state.forward_class}")
            writer.token(f"<SelfLoopPdfClass> {state.self_loop_class}")
        else:
            writer.token(f"<PdfClass> {state.forward_class}")
    for target, probability in state.transitions:
        writer.token(f"<Transition> {target}")
        writer.real(probability)
