"""Kaldi's `tree`: which pdf a state of a phone has, given the phones around it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnetbuild.errors import InputError, quoted
from nnetbuild.hmm.topology import Topology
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
    key: int
    values: frozenset[int]
    yes: "Node"
    no: "Node"


@dataclass(frozen=True)
class Table:
    key: int
    entries: tuple["Node", ...]  # By value.


Node = Split | Table | int | None  # A pdf, or None where there is no answer.
_Possible = Mapping[int, frozenset[int]]  # The values that each key may have.


@dataclass(frozen=True)
class Tree:
    width: int
    centre: int
    root: Node

    def pdf(self, window: Sequence[int], pdf_class: int) -> int:
        values, node = (*window, pdf_class), self.root
        while not isinstance(node, int):
            if node is None:
                raise InputError(f"the tree has no pdf for the phones {list(window)}")
            value = values[node.key]
            if isinstance(node, Split):
                node = node.yes if value in node.values else node.no
            else:
                node = node.entries[value] if value < len(node.entries) else None
        return node

    def transitions(self, topology: Topology) -> TransitionModel:
        """A new model, with a state for each pair of pdfs that some context gives."""
        anywhere = dict.fromkeys(range(self.width), frozenset([NO_PHONE, *topology.phones]))
        states = set()
        for phone in topology.phones:
            for number, state in enumerate(topology[phone][:-1]):
                possible = anywhere | {self.centre: frozenset([phone])}
                for forward, contexts in self._outcomes(possible, state.forward_class):
                    for loop, _ in self._outcomes(contexts, state.self_loop_class):
                        states.add(TransitionState(phone, number, forward, loop))
        return TransitionModel(topology, sorted(states))

    def _outcomes(self, contexts: _Possible, pdf_class: int) -> Iterator[tuple[int, _Possible]]:
        pending = [(self.root, {**contexts, PDF_CLASS: frozenset([pdf_class])})]
        while pending:
            node, possible = pending.pop()
            if isinstance(node, int):
                yield node, possible
            elif node is not None:
                values = possible[node.key]
                if isinstance(node, Split):
                    branches = [(node.yes, values & node.values), (node.no, values - node.values)]
                else:
                    listed = (value for value in values if value < len(node.entries))
                    branches = [(node.entries[value], frozenset([value])) for value in listed]
                pending += [(child, possible | {node.key: own}) for child, own in branches if own]

    @classmethod
    def monophone(cls, transitions: TransitionModel) -> "Tree":
        pdfs: dict[int, dict[int, int]] = {phone: {} for phone in transitions.topology.phones}
        for state in transitions.states:
            classes = transitions.topology[state.phone][state.hmm_state]
            pdfs[state.phone][classes.forward_class] = state.forward_pdf
            pdfs[state.phone][classes.self_loop_class] = state.self_loop_pdf
        return cls(1, 0, table(0, {phone: table(PDF_CLASS, own) for phone, own in pdfs.items()}))

    @classmethod
    def load(cls, path: Path) -> "Tree":
        with reading_object(path) as reader:
            reader.expect("ContextDependency")
            width, centre = reader.size(), reader.size()
            if not centre < width <= _MAX_WIDTH:
                raise reader.error(f"a window of {width} phones cannot have its centre at {centre}")
            reader.expect("ToPdf")
            root = _read_node(reader, width, 0)
            reader.expect("EndContextDependency")
        return cls(width, centre, root)

    def save(self, path: Path) -> None:
        with atomic_write(path) as file:
            writer = Writer(file, binary=False)
            writer.token(f"ContextDependency {self.width} {self.centre} ToPdf")
            _write_node(writer, self.root)
            writer.token("EndContextDependency")
            writer.newline()


def table(key: int, entries: Mapping[int, Node]) -> Table:
    return Table(key, tuple(entries.get(value) for value in range(max(entries) + 1)))


def _read_node(reader: Reader, width: int, depth: int) -> Node:
    kind = reader.token()
    if kind == "NULL":
        return None
    if kind == "CE":
        return reader.size()
    if kind not in ("SE", "TE"):
        raise reader.error(f"expected CE, SE, TE or NULL, found {quoted(kind, 40)}")
    if depth >= MAX_DEPTH:
        raise reader.error(f"the tree is deeper than the limit of {MAX_DEPTH}")
    if not PDF_CLASS <= (key := reader.integer()) < width:
        raise reader.error(f"a window of {width} phones has no position {key}")
    node: Node
    if kind == "SE":
        values = frozenset(reader.packed_integers().tolist())
        reader.expect("{")
        yes = _read_node(reader, width, depth + 1)
        node = Split(key, values, yes, _read_node(reader, width, depth + 1))
    else:
        size = reader.size()
        reader.expect("(")
        node = Table(key, tuple([_read_node(reader, width, depth + 1) for _ in range(size)]))
    reader.expect("}" if kind == "SE" else ")")
    return node


def _write_node(writer: Writer, node: Node) -> None:
    if node is None or isinstance(node, int):
        writer.token("NULL" if node is None else f"CE {node}")
        return
    if isinstance(node, Split):
        writer.token(f"SE {node.key}")
        writer.packed_integers(np.array(sorted(node.values)))
        brackets, children = "{}", [node.yes, node.no]
    else:
        writer.token(f"TE {node.key} {len(node.entries)}")
        brackets, children = "()", list(node.entries)
    writer.token(brackets[0])
    for child in children:
        _write_node(writer, child)
    writer.token(brackets[1])
    writer.newline()
