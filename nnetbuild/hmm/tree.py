"""Kaldi's `tree`: which pdf a state of a phone has, given the phones around it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnetbuild.errors import InputError, quoted
from nnetbuild.hmm.topology import HmmState, Topology
from nnetbuild.hmm.transitions import TransitionModel, TransitionState
from nnetbuild.io.atomic import atomic_write
from nnetbuild.io.objects import reading_object
from nnetbuild.io.reader import Reader
from nnetbuild.io.writer import Writer

PDF_CLASS = -1  # The key that asks for the pdf class. Others are positions in the window.
NO_PHONE = 0  # The context beyond an utterance's ends.
MAX_DEPTH = 300
_MAX_WIDTH = 7


@dataclass(frozen=True)
class Split:
    """A node that asks whether the value of `key` is one of `values`."""

    key: int
    values: frozenset[int]
    yes: "Node"
    no: "Node"


@dataclass(frozen=True)
class Table:
    """A node that goes on to the entry whose index is the value of `key`."""

    key: int
    entries: tuple["Node", ...]

    @classmethod
    def of(cls, key: int, entries: Mapping[int, "Node"]) -> "Table":
        """Make a table from its nodes by value. Other values have no answer."""
        return cls(key, tuple(entries.get(value) for value in range(max(entries) + 1)))


Node = Split | Table | int | None  # A leaf is a pdf, or None where there is no answer.
_Contexts = Mapping[int, frozenset[int]]  # The values that each key may have.


@dataclass(frozen=True)
class Tree:
    """A decision tree over windows of `width` phones, for the phone at index `centre` of each."""

    width: int
    centre: int
    root: Node

    def pdf(self, window: Sequence[int], pdf_class: int) -> int:
        """Return the pdf that a pdf class of the central phone has in this window."""
        value_of_key = (*window, pdf_class)  # PDF_CLASS indexes the last.
        node = self.root
        while not isinstance(node, int):
            if node is None:
                raise InputError(f"the tree has no pdf for the phones {list(window)}")
            value = value_of_key[node.key]
            if isinstance(node, Split):
                node = node.yes if value in node.values else node.no
            else:
                node = node.entries[value] if value < len(node.entries) else None
        return node

    def transitions(self, topology: Topology) -> TransitionModel:
        """Return an untrained model, with a state for each pair of pdfs that some context gives."""
        any_window = dict.fromkeys(range(self.width), frozenset([NO_PHONE, *topology.phones]))
        states = set()
        for phone in topology.phones:
            contexts = any_window | {self.centre: frozenset([phone])}
            for number, state in enumerate(topology.emitting_states(phone)):
                for forward_pdf, self_loop_pdf in self._pdf_pairs(contexts, state):
                    states.add(TransitionState(phone, number, forward_pdf, self_loop_pdf))
        return TransitionModel(topology, sorted(states))

    def _pdf_pairs(self, contexts: _Contexts, state: HmmState) -> Iterator[tuple[int, int]]:
        """Yield the forward and self-loop pdfs that a state can have together in `contexts`."""
        for forward_pdf, narrowed in self._leaves(contexts, state.forward_class):
            for self_loop_pdf, _ in self._leaves(narrowed, state.self_loop_class):
                yield forward_pdf, self_loop_pdf

    def _leaves(self, contexts: _Contexts, pdf_class: int) -> Iterator[tuple[int, _Contexts]]:
        """Yield each pdf that some of `contexts` lead to, with those contexts."""
        pending = [(self.root, {**contexts, PDF_CLASS: frozenset([pdf_class])})]
        while pending:
            node, reaching = pending.pop()
            if isinstance(node, int):
                yield node, reaching
            elif node is not None:
                for child, values in _children(node, reaching[node.key]):
                    if values:
                        pending.append((child, reaching | {node.key: values}))

    @classmethod
    def monophone(cls, transitions: TransitionModel) -> "Tree":
        """Return the tree of a context-independent model."""
        topology = transitions.topology
        pdfs_by_phone: dict[int, dict[int, int]] = {phone: {} for phone in topology.phones}
        for state in transitions.states:
            hmm_state = topology[state.phone][state.hmm_state]
            pdfs_by_phone[state.phone][hmm_state.forward_class] = state.forward_pdf
            pdfs_by_phone[state.phone][hmm_state.self_loop_class] = state.self_loop_pdf
        tables = {phone: Table.of(PDF_CLASS, pdfs) for phone, pdfs in pdfs_by_phone.items()}
        return cls(width=1, centre=0, root=Table.of(0, tables))

    @classmethod
    def load(cls, path: Path) -> "Tree":
        """Read and check a `tree` file, in text or binary."""
        with reading_object(path) as reader:
            reader.expect("ContextDependency")
            width = reader.size()
            centre = reader.size()
            if not centre < width <= _MAX_WIDTH:
                raise reader.error(f"a window of {width} phones cannot have its centre at {centre}")
            reader.expect("ToPdf")
            root = _read_node(reader, width, depth=0)
            reader.expect("EndContextDependency")
        return cls(width, centre, root)

    def save(self, path: Path) -> None:
        """Write a `tree` file, in text."""
        with atomic_write(path) as file:
            writer = Writer(file, binary=False)
            writer.token(f"ContextDependency {self.width} {self.centre} ToPdf")
            _write_node(writer, self.root)
            writer.token("EndContextDependency")
            writer.newline()


def _children(node: Split | Table, values: frozenset[int]) -> list[tuple[Node, frozenset[int]]]:
    """Return children of a node, each with those of its key's `values` that lead to it."""
    if isinstance(node, Split):
        return [(node.yes, values & node.values), (node.no, values - node.values)]
    listed = (value for value in values if value < len(node.entries))
    return [(node.entries[value], frozenset([value])) for value in listed]


def _read_node(reader: Reader, width: int, depth: int) -> Node:
    """Read one of Kaldi's event maps: CE is a constant one, SE a split, and TE a table."""
    kind = reader.token()
    if kind == "NULL":
        return None
    if kind == "CE":
        return reader.size()
    if kind not in ("SE", "TE"):
        raise reader.error(f"expected CE, SE, TE or NULL, found {quoted(kind, 40)}")
    if depth >= MAX_DEPTH:
        raise reader.error(f"the tree is deeper than the limit of {MAX_DEPTH}")
    key = reader.integer()
    if not PDF_CLASS <= key < width:
        raise reader.error(f"a window of {width} phones has no position {key}")

    if kind == "SE":
        values = frozenset(reader.packed_integers().tolist())
        reader.expect("{")
        yes = _read_node(reader, width, depth + 1)
        no = _read_node(reader, width, depth + 1)
        reader.expect("}")
        return Split(key, values, yes, no)
    size = reader.size()
    reader.expect("(")
    entries = [_read_node(reader, width, depth + 1) for _ in range(size)]
    reader.expect(")")
    return Table(key, tuple(entries))


def _write_node(writer: Writer, node: Node) -> None:
    if node is None:
        writer.token("NULL")
    elif isinstance(node, int):
        writer.token(f"CE {node}")
    elif isinstance(node, Split):
        writer.token(f"SE {node.key}")
        writer.packed_integers(np.array(sorted(node.values)))
        writer.token("{")
        _write_node(writer, node.yes)
        _write_node(writer, node.no)
        writer.token("}")
        writer.newline()
    else:
        writer.token(f"TE {node.key} {len(node.entries)} (")
        for entry in node.entries:
            _write_node(writer, entry)
        writer.token(")")
        writer.newline()
