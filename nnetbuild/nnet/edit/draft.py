"""A network that is being changed: its nodes and components, unchecked until it is finished."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace

from nnetbuild.config.descriptors import Descriptor, Term
from nnetbuild.nnet.builder import Builder
from nnetbuild.nnet.graph.nodes import ComponentNode, ComponentsByName, InputNode, Node, OutputNode
from nnetbuild.nnet.network import Network

log = logging.getLogger(__name__)


def having_option(components: ComponentsByName, option: str) -> list[str]:
    """Return the names of the components whose options have the field `option`."""
    return [name for name, component in components.items() if hasattr(component.options, option)]


def upstream(nodes: Mapping[str, Node], names: Iterable[str]) -> set[str]:
    """Return the names, and those of all the nodes that their `input=` leads back to."""
    reached = set()
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if name not in reached:
            reached.add(name)
            waiting.extend(term.node for term in nodes[name].input.terms())
    return reached


def renamed(descriptor: Descriptor, old: str, new: str) -> Descriptor:
    """Return the descriptor, reading the node `new` wherever it read the node `old`."""

    def change(term: Term) -> Term:
        return replace(term, node=new) if term.node == old else term

    return Descriptor(tuple(part.map_terms(change) for part in descriptor.parts))


def keep_acoustic_model(old: Network, new: Network, source: object) -> None:
    """Give `new` the transition model and priors of `old`, or warn if they do not fit it."""
    if new.outputs.get("output") == old.outputs.get("output"):
        new.transitions = old.transitions
        new.priors = old.priors
    elif old.transitions:
        log.warning(
            "%s: the node 'output' no longer has the model's %d pdfs, so the transition model "
            "and priors are dropped",
            source,
            old.transitions.num_pdfs,
        )


class Draft(Builder):
    """A builder that starts from a network, whose components it shares and does not copy."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.nodes.update(network.graph.nodes)
        self.components.update(network.components)

    @property
    def outputs(self) -> list[str]:
        """The names of the output nodes."""
        return [name for name, node in self.nodes.items() if isinstance(node, OutputNode)]

    def unused_name(self, wanted: str) -> str:
        """Return `wanted`, with underscores added until no node or component has that name."""
        while wanted in self.nodes or wanted in self.components:
            wanted += "_"
        return wanted

    def rename_node(self, old: str, new: str) -> None:
        """Rename a node, also wherever it is read. It keeps its place among the nodes."""
        nodes = [
            replace(node, name=new if name == old else name, input=renamed(node.input, old, new))
            for name, node in self.nodes.items()
        ]
        self.nodes = {node.name: node for node in nodes}

    def remove_nodes(self, names: Iterable[str]) -> None:
        """Remove nodes, whether or not others still read them."""
        for name in list(names):
            del self.nodes[name]

    def remove_orphan_nodes(self, *, inputs_too: bool = False) -> None:
        """Remove the nodes that no output depends on. Input nodes stay, unless `inputs_too`."""
        needed = upstream(self.nodes, self.outputs)
        self.remove_nodes(
            name
            for name, node in self.nodes.items()
            if name not in needed and (inputs_too or not isinstance(node, InputNode))
        )

    def remove_orphan_components(self) -> None:
        """Remove the components that no node uses."""
        used = {node.component for node in self.nodes.values() if isinstance(node, ComponentNode)}
        self.components = {
            name: component for name, component in self.components.items() if name in used
        }
