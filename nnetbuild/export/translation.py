"""From a network's graph to an ONNX model, block by block."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from onnx import ModelProto, ValueInfoProto, helper

from nnetbuild import __version__
from nnetbuild.export.frame_grids import find_grids
from nnetbuild.export.onnx_graph import GraphBuilder, declaration
from nnetbuild.export.recurrence import add_recurrence
from nnetbuild.export.vertices import VertexTranslator
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.graph.wiring import Vertex
from nnetbuild.nnet.network import Network

_OPSET = 18
_IR_VERSION = 8


class Translation(NamedTuple):
    """An ONNX model, with what is needed to check it and to quantize it."""

    model: ModelProto
    inputs: dict[str, bool]  # Whether each has frames.
    # The ONNX nodes before the first nonlinearity. Features have a wider range than activations,
    # and lose too much in 8 bits.
    feature_nodes: list[str]


@torch.no_grad()
def translate(network: Network, outputs: Sequence[str], stride: int) -> Translation:
    """Return an ONNX form of the network that gives every `stride`-th frame of `outputs`.

    Its inputs and outputs are (batch, frames, dim), and an input without frames is (batch, dim).
    """
    graph = network.graph
    op = GraphBuilder()
    translator = VertexTranslator(op, network, find_grids(graph, outputs, stride))
    inputs = {
        name: name in graph.timed_inputs
        for name in graph.inputs
        if name in translator.grids or name == graph.main_input
    }
    for name in inputs:
        translator.add_input(name)
    feature_nodes = _add_blocks(translator)
    for name in outputs:
        value = translator.values[name]
        op.nodes.append(helper.make_node("Transpose", [value], [name], perm=[1, 0, 2]))

    onnx_graph = helper.make_graph(
        op.nodes,
        name="nnet3",
        inputs=[_input_declaration(graph, name) for name in inputs],
        outputs=[
            declaration(name, ["batch", "output_frames", graph.outputs[name]]) for name in outputs
        ],
        initializer=op.constants,
    )
    model = helper.make_model(
        onnx_graph,
        producer_name="nnetbuild",
        producer_version=__version__,
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    helper.set_model_props(model, _metadata(network, stride))
    return Translation(model, inputs, feature_nodes)


def _add_blocks(translator: VertexTranslator) -> list[str]:
    """Translate every vertex that is needed, and return `Translation.feature_nodes`."""
    graph = translator.graph
    nodes = translator.op.nodes
    feature_nodes = []
    for block in graph.blocks:
        needed = [
            vertex
            for vertex in block.vertices
            if vertex.name in translator.grids and vertex.name not in graph.inputs
        ]
        if not needed:
            continue
        if block.is_recurrent:
            add_recurrence(translator, needed)
            continue
        (vertex,) = needed
        nodes_before = len(nodes)
        translator.add_vertex(vertex)
        if not _follows_nonlinearity(translator, vertex):
            feature_nodes += [node.name for node in nodes[nodes_before:]]
    return feature_nodes


def _follows_nonlinearity(translator: VertexTranslator, vertex: Vertex) -> bool:
    graph = translator.graph
    sources = graph.sources_of(vertex.name) - {vertex.name}
    return any(_is_nonlinear(translator.component_of(graph.vertices[name])) for name in sources)


def _is_nonlinear(component: Any) -> bool:
    """Apart from Pnorm, the nonlinearities are the components that keep an average slope."""
    if not component:
        return False
    return hasattr(component, "deriv_avg") or "Pnorm" in component.type_name


def _input_declaration(graph: Graph, name: str) -> ValueInfoProto:
    if name in graph.timed_inputs:
        return declaration(name, ["batch", "input_frames", graph.inputs[name]])
    return declaration(name, ["batch", graph.inputs[name]])


def _metadata(network: Network, stride: int) -> dict[str, str]:
    """Return what a program must know to feed the model, and where the network came from."""
    metadata = {
        "left_context": network.left_context,
        "right_context": network.right_context,
        "frame_subsampling_factor": stride,
        **network.provenance,
    }
    return {key: str(value) for key, value in metadata.items()}
