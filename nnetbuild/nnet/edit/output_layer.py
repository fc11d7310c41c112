"""Finding a network's output layer, and replacing it for a new set of pdfs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from nnetbuild.config.descriptors import Descriptor
from nnetbuild.config.lines import parse_line
from nnetbuild.errors import InputError, quoted
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.edit.draft import Draft, renamed
from nnetbuild.nnet.graph.nodes import ComponentNode, Node
from nnetbuild.nnet.network import Network

_AFFINE_TYPES = ("AffineComponent", "NaturalGradientAffineComponent", "LinearComponent")
_TYPES_AFTER_AFFINE = (
    "LogSoftmaxComponent",
    "SoftmaxComponent",
    "FixedScaleComponent",
    "NoOpComponent",
)
_DEFAULT_MAX_CHANGE = 1.5  # That of xconfig's output-layer.


def output_layer(network: Network) -> list[ComponentNode]:
    """Return the nodes from the last affine one up to the main output, or an empty list."""
    graph = network.graph
    layer: list[ComponentNode] = []
    reader: Node = graph.nodes[graph.main_output]
    while source := _only_source(reader):
        node = graph.nodes[source]
        if not isinstance(node, ComponentNode) or node in layer:
            break
        # Only the output node itself may shift or scale what it reads.
        if layer and reader.input != Descriptor.of_node(node.name):
            break
        layer.insert(0, node)
        type_name = network.components[node.component].type_name
        if type_name in _AFFINE_TYPES:
            return layer
        if type_name not in _TYPES_AFTER_AFFINE:
            break
        reader = node
    return []


def _only_source(node: Node) -> str | None:
    """Return the name of the node that `node` reads, if its input is one part with one term."""
    terms = list(node.input.terms())
    return terms[0].node if len(terms) == len(node.input.parts) == 1 else None


def with_new_output(network: Network, num_pdfs: int, *, normalized: bool = True) -> Network:
    """Return the network with a zero affine output layer, and a log-softmax if `normalized`.

    Further outputs are dropped, as they are of the old pdfs. The hidden layers' components are
    shared with the given network.
    """
    output = network.graph.nodes[network.graph.main_output]
    layer = output_layer(network)
    if not layer:
        raise InputError(
            f"{quoted(output.name)} does not come from an affine layer, so there is none to "
            "replace; give the new layer as a config, with a second --net"
        )
    old_affine = layer[0]
    old_last = layer[-1]
    draft = _hidden_layers(network, replace(output, input=old_affine.input))

    affine = draft.unused_name(old_affine.name)
    lines = [
        _zero_affine_line(affine, network.components[old_affine.component], num_pdfs),
        f"component-node name={affine} component={affine} input={old_affine.input}",
    ]
    last = affine
    if normalized:
        was_normalized = network.components[old_last.component].type_name == "LogSoftmaxComponent"
        last = draft.unused_name(old_last.name if was_normalized else f"{output.name}.log-softmax")
        lines.append(f"component name={last} type=LogSoftmaxComponent dim={num_pdfs}")
        lines.append(f"component-node name={last} component={last} input={affine}")
    source = renamed(output.input, old_last.name, last)
    lines.append(f"output-node name={output.name} input={source}")
    for line in lines:
        draft.apply([parse_line(line, output.place)], Path())
    return draft.build(output.place.path)


def _hidden_layers(network: Network, stand_in: Node) -> Draft:
    """Return a draft whose only output is `stand_in`, without all that served just the others."""
    draft = Draft(network)
    draft.remove_nodes(draft.outputs)
    draft.nodes[stand_in.name] = stand_in
    draft.remove_orphan_nodes()
    draft.remove_orphan_components()
    return draft


def _zero_affine_line(name: str, old: Component[Any], num_pdfs: int) -> str:
    """Return the config line of an affine component that starts at zero and trains like `old`."""
    options = old.options
    max_change = options.max_change or _DEFAULT_MAX_CHANGE
    learning_rate = options.learning_rate / (options.learning_rate_factor or 1)
    return (
        f"component name={name} type=NaturalGradientAffineComponent input-dim={old.input_dim} "
        f"output-dim={num_pdfs} param-stddev=0 bias-stddev=0 l2-regularize={options.l2_regularize} "
        f"max-change={max_change} learning-rate={learning_rate}"
    )
