"""The facts about a network that `info` shows."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from nnetbuild.config.descriptors import Descriptor
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.graph.nodes import ComponentNode, Node
from nnetbuild.nnet.network import Network
from nnetbuild.nnet.plan.lowering import Action, lower

_Shape = Mapping[str, int]  # The size of each named axis of a row.


def summarize(network: Network) -> dict[str, Any]:
    """Return the facts about the whole network, and under "nodes" about each node, for JSON."""
    facts: dict[str, Any] = {
        "left_context": network.left_context,
        "right_context": network.right_context,
        "num_parameters": network.num_parameters,
        "modulus": network.graph.modulus,
        "inputs": network.inputs,
        "outputs": network.outputs,
    }
    if network.transitions:
        facts["num_pdfs"] = network.transitions.num_pdfs
        facts["prior_dimension"] = 0 if network.priors is None else len(network.priors)
    return facts | network.provenance | {"nodes": _facts_by_node(network)}


def _facts_by_node(network: Network) -> list[dict[str, Any]]:
    graph = network.graph
    along_time = {
        instruction.node.name
        for instruction in lower(graph, network.components, share=True)
        if instruction.action is Action.SWEEP
    }
    shapes: dict[str, _Shape | None] = {}  # Of the nodes so far.
    rows = []
    for node in _reading_order(graph):
        row = _wiring_facts(node, graph)
        shape = None
        if isinstance(node, ComponentNode):
            component = network.components[node.component]
            row["type"] = component.type_name
            row["component"] = node.component
            row["input_dim"] = component.input_dim
            row["num_parameters"] = sum(parameter.numel() for parameter in component.parameters())
            if component_shapes := component.shapes():
                row["input_shape"], shape = component_shapes
                row["along_time"] = node.name in along_time
            else:
                shape = _inherited_shape(node, component, shapes)
        row["shape"] = shapes[node.name] = shape
        rows.append(row)
    return rows


def _wiring_facts(node: Node, graph: Graph) -> dict[str, Any]:
    """Return the facts that every kind of node has."""
    left_context, right_context = graph.context(node.name)
    keyword, _ = str(node).split(maxsplit=1)
    return {
        "name": node.name,
        "type": keyword,
        "input": str(node.input) if node.input.parts else None,
        "sources": _offsets_by_source(node),
        "dim": graph.dims[node.name],
        "left_context": left_context,
        "right_context": right_context,
        "num_parameters": 0,
    }


def _inherited_shape(
    node: Node, component: Component[Any], shapes: Mapping[str, _Shape | None]
) -> _Shape | None:
    """Return the shape of the one node that `node` reads, if its component keeps that shape."""
    source = next((term.node for term in node.input.terms()), "")
    keeps_shape = (
        node.input == Descriptor.of_node(source)
        and component.input_dim == component.output_dim
        and component.can_share(component.input_dim)
    )
    return shapes.get(source) if keeps_shape else None


def _offsets_by_source(node: Node) -> dict[str, list[int]]:
    offsets = defaultdict(set)
    for term in node.input.terms():
        offsets[term.node].add(term.offset)
    return {source: sorted(offsets[source]) for source in offsets}


def _reading_order(graph: Graph) -> list[Node]:
    """Return the nodes in the order of the file, with each moved after those that it reads."""
    line_numbers = {name: number for number, name in enumerate(graph.nodes)}
    ranks: dict[str, int] = {}
    for node in graph.order:
        last_source = max((ranks.get(term.node, 0) for term in node.input.terms()), default=0)
        ranks[node.name] = max(line_numbers[node.name], last_source)
    return sorted(graph.order, key=lambda node: ranks[node.name])
