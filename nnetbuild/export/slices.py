"""An equal network whose convolutions compute each slice once, as `nnet.lowering` plans them.

A node whose row is a window of slices becomes two: one for a single slice, and the window.
"""

import copy
from dataclasses import replace
from itertools import accumulate
from typing import Any

from nnetbuild.config.descriptors import Descriptor
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.components.no_op import NoOpComponent, NoOpOptions
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.graph.nodes import ComponentNode
from nnetbuild.nnet.network import Network
from nnetbuild.nnet.plan.lowering import Action, Step, lower


def by_slices(network: Network) -> Network:
    """Or the network itself, where the other would depend on fewer frames."""
    graph, components = network.graph, dict(network.components)
    nodes = dict(graph.nodes)
    for step in lower(graph, network.components, share=True):
        if step.action not in (Action.SWEEP, Action.SHARED):
            continue
        node = step.node
        assert isinstance(node, ComponentNode)
        whole, inputs = network.components[node.component], Descriptor(step.parts)
        if step.vertex.name not in nodes or any(term.node not in nodes for term in inputs.terms()):
            return network  # These are copies at other x indexes.
        if sweep := whole.sweep():
            if graph.has_choices and (sweep.size - sweep.taps) % sweep.step:
                return network
            inputs = _taps(step, sweep.channels)
        # No name of the user's has a space.
        name, window = f"{node.name} slice", f"{node.name} window"
        components[name] = _for_one_slice(whole, len(step.window))
        nodes[step.value] = ComponentNode(step.value, node.place, inputs, name)
        if step.value != node.name:
            (part,) = Descriptor.of_node(step.value).parts
            components[window] = NoOpComponent(NoOpOptions(dim=whole.output_dim))
            slices = Descriptor(tuple(map(part.shifted, step.window)))
            nodes[node.name] = ComponentNode(node.name, node.place, slices, window)
    sliced = Network(Graph(nodes, components, "the network"), components).eval()
    sliced.provenance = network.provenance
    is_alike = all(sliced.graph.context(name) == graph.context(name) for name in graph.outputs)
    return sliced if is_alike else network


def _taps(step: Step, channels: int) -> Descriptor:
    """A filter's input: for each channel, its parts at each tap."""
    width = sum(step.dims) // channels
    channel_of = [(end - 1) // width for end in accumulate(step.dims)]
    return Descriptor(
        tuple(
            part.shifted(tap)
            for channel in range(channels)
            for tap in step.taps
            for part, own in zip(step.parts, channel_of, strict=True)
            if own == channel
        )
    )


def _for_one_slice(whole: Component[Any], count: int) -> Component[Any]:
    if sweep := whole.sweep():
        narrow = type(whole)(replace(whole.options, input_x_dim=sweep.taps))  # type: ignore[call-arg]
        narrow.fill(whole.state_dict())
        return narrow
    narrow = copy.copy(whole)  # It works on any number of slices.
    narrow.input_dim, narrow.output_dim = whole.input_dim // count, whole.output_dim // count
    return narrow
