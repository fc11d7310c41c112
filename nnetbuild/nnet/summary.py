"""The facts about a network that `info` shows."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from nnetbuild.config.descriptors import Descriptor
from nnetbuild.nnet.graph.nodes import ComponentNode, Node
from nnetbuild.nnet.network import Network
from nnetbuild.nnet.plan.lowering import Action, lower


def summarize(network: Network) -> dict[str, Any]:
    graph = network.graph
    steps = lower(graph, network.components, share=True)
    swept = {step.node.name for step in steps if step.action is Action.SWEEP}
    shapes: dict[str, Mapping[str, int]] = {}
    rows = []
    for node in _reading_order(network):
        left, right = graph.context(node.name)
        row: dict[str, Any] = {
            "name": node.name,
            "type": str(node).split(None, 1)[0],
            "input": str(node.input) if node.input.parts else None,
            "sources": _sources(node),
            "dim": graph.dims[node.name],
            "left_context": left,
            "right_context": right,
            "num_parameters": 0,
        }
        if isinstance(node, ComponentNode):
            component = network.components[node.component]
            row["type"], row["component"] = component.type_name, node.component
            row["input_dim"] = component.input_dim
            row["num_parameters"] = sum(p.numel() for p in component.parameters())
            source = next((term.node for term in node.input.terms()), "")
            if own := component.shapes():
                row["input_shape"], shapes[node.name] = own
                row["along_time"] = node.name in swept
            elif (
                source in shapes
                and node.input == Descriptor.of_node(source)
                and component.input_dim == component.output_dim
                and component.can_share(component.input_dim)
            ):
                shapes[node.name] = shapes[source]
        rows.append(row | {"shape": shapes.get(node.name)})

    facts: dict[str, Any] = {
        "left_context": network.left_context,
        "right_context": network.right_context,
        "num_parameters": network.num_parameters,
        "modulus": graph.modulus,
        "inputs": network.inputs,
        "outputs": network.outputs,
    }
    if network.transitions:
        facts["num_pdfs"] = network.transitions.num_pdfs
        facts["prior_dimension"] = 0 if network.priors is None else len(network.priors)
    return facts | network.provenance | {"nodes": rows}


def _sources(node: Node) -> dict[str, list[int]]:
    """The nodes that it reads, each with its offsets."""
    offsets = defaultdict(set)
    for term in node.input.terms():
        offsets[term.node].add(term.offset)
    return {name: sorted(own) for name, own in offsets.items()}


def _reading_order(network: Network) -> list[Node]:
    """The order of the file, with each node moved after those that it reads."""
    graph = network.graph
    line = {name: index for index, name in enumerate(graph.nodes)}
    rank: dict[str, int] = {}
    for node in graph.order:
        rank[node.name] = max([line[node.name], *(rank.get(t.node, 0) for t in node.input.terms())])
    return sorted(graph.order, key=lambda node: rank[node.name])
