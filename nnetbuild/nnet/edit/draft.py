"""A network that is being changed: its nodes and components, unchecked until it is finished."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from nnetbuild.config.descriptors import Descriptor, Term
from nnetbuild.nnet.builder import Builder
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.graph.nodes import ComponentNode, InputNode, Node, OutputNode
from nnetbuild.nnet.network import Network

log = logging.getLogger(__name__)


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """As in Kaldi, `*` stands for any text, and every other character for itself."""
    first, *rest = pattern.split("*")

    def matches(name: str) -> bool:
        if not rest or not name.startswith(first):
            return name == pattern
        position = len(first)
        for piece in rest[:-1]:
            if (found := name.find(piece, position)) < 0:
                return False
            position = found + len(piece)
        return name[position:].endswith(rest[-1])

    return [name for name in names if matches(name)]


def having_option(components: Mapping[str, Component[Any]], option: str) -> list[str]:
    return [name for name, component in components.items() if hasattr(component.options, option)]


def upstream(nodes: Mapping[str, Node], names: Iterable[str]) -> set[str]:
    """The named nodes, and all that they depend on."""
    found, waiting = set[str](), list(names)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting.extend(term.node for term in nodes[name].input.terms())
    return found


def renamed(descriptor: Descriptor, old: str, new: str) -> Descriptor:
    def change(term: Term) -> Term:
        return replace(term, node=new) if term.node == old else term

    return Descriptor(tuple(part.map_terms(change) for part in descriptor.parts))


def keep_acoustic_model(old: Network, new: Network, source: object) -> None:
    """The transition model and priors carry over while the output still fits them."""
    if new.outputs.get("output") == old.outputs.get("output"):
        new.transitions, new.priors = old.transitions, old.priors
    elif old.transitions:
        log.warning(
            "%s: the node 'output' no longer has the model's %d pdfs, so the transition model "
            "and priors are dropped",
            *(source, old.transitions.num_pdfs),
        )


class Draft(Builder):
    """It shares its components with the network that it starts from."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.nodes.update(network.graph.nodes)
        self.components.update(network.components)

    @property
    def outputs(self) -> list[str]:
        return [name for name, node in self.nodes.items() if isinstance(node, OutputNode)]

    def unused_name(self, wanted: str) -> str:
        while wanted in self.nodes or wanted in self.components:
            wanted += "_"
        return wanted

    def rename_node(self, old: str, new: str) -> None:
        nodes = [
            replace(node, name=new if name == old else name, input=renamed(node.input, old, new))
            for name, node in self.nodes.items()
        ]
        self.nodes = {node.name: node for node in nodes}

    def remove_nodes(self, names: Iterable[str]) -> None:
        for name in list(names):
            del self.nodes[name]

    def remove_orphan_nodes(self, *, inputs_too: bool = False) -> None:
        needed = upstream(self.nodes, self.outputs)
        self.remove_nodes(
            name
            for name, node in self.nodes.items()
            if name not in needed and (inputs_too or not isinstance(node, InputNode))
        )

    def remove_orphan_components(self) -> None:
        used = {node.component for node in self.nodes.values() if isinstance(node, ComponentNode)}
        self.components = {name: part for name, part in self.components.items() if name in used}
