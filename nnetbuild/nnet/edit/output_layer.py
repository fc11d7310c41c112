"""Finding a network's output layer, and replacing it for a new set of pdfs."""

from dataclasses import replace
from pathlib import Path

from nnetbuild.config.descriptors import Descriptor
from nnetbuild.config.lines import parse_line
from nnetbuild.errors import InputError, quoted
from nnetbuild.nnet.edit.draft import Draft, renamed
from nnetbuild.nnet.graph.nodes import ComponentNode, Node
from nnetbuild.nnet.network import Network

_MAPS = ("AffineComponent", "NaturalGradientAffineComponent", "LinearComponent")
_FOLLOWERS = ("LogSoftmaxComponent", "SoftmaxComponent", "FixedScaleComponent", "NoOpComponent")
_MAX_CHANGE = 1.5  # That of xconfig's output-layer.


def output_layer(network: Network) -> list[ComponentNode]:
    """The last affine node and those between it and the main output. Empty if there is none."""
    graph, layer = network.graph, list[ComponentNode]()
    reader: Node = graph.nodes[graph.main_output]
    while len(terms := list(reader.input.terms())) == len(reader.input.parts) == 1:
        node = graph.nodes[terms[0].node]
        if not isinstance(node, ComponentNode) or node in layer:
            break
        if layer and reader.input != Descriptor.of_node(node.name):
            break
        layer.insert(0, node)
        kind = network.components[node.component].type_name
        if kind in _MAPS:
            return layer
        if kind not in _FOLLOWERS:
            break
        reader = node
    return []


def with_new_output(network: Network, num_pdfs: int, *, normalized: bool = True) -> Network:
    """A zero affine layer, and a log-softmax if `normalized`.

    Further outputs go, as they are of the old pdfs.
    """
    layer, main = output_layer(network), network.graph.main_output
    if not layer:
        raise InputError(
            f"{quoted(main)} does not come from an affine layer, so there is none to replace; "
            "give the new layer as a config, with a second --net"
        )
    first, old = layer[0], network.components[layer[0].component]
    draft = Draft(network)
    output = draft.nodes[main]
    # A stand-in keeps the hidden layers, while all that served only the old outputs is dropped.
    draft.remove_nodes(draft.outputs)
    draft.nodes[main] = replace(output, input=first.input)
    draft.remove_orphan_nodes()
    draft.remove_orphan_components()

    affine = draft.unused_name(first.name)
    normalizes = network.components[layer[-1].component].type_name == "LogSoftmaxComponent"
    softmax = draft.unused_name(layer[-1].name if normalizes else f"{main}.log-softmax")
    options = old.options
    lines = [
        f"component name={affine} type=NaturalGradientAffineComponent input-dim={old.input_dim} "
        f"output-dim={num_pdfs} param-stddev=0 bias-stddev=0 l2-regularize={options.l2_regularize} "
        f"max-change={options.max_change or _MAX_CHANGE} "
        f"learning-rate={options.learning_rate / (options.learning_rate_factor or 1)}",
        f"component-node name={affine} component={affine} input={first.input}",
    ]
    if normalized:
        lines.append(f"component name={softmax} type=LogSoftmaxComponent dim={num_pdfs}")
        lines.append(f"component-node name={softmax} component={softmax} input={affine}")
    source = renamed(output.input, layer[-1].name, softmax if normalized else affine)
    lines.append(f"output-node name={main} input={source}")
    for line in lines:
        draft.apply([parse_line(line, output.place)], Path())
    return draft.build(output.place.path)
