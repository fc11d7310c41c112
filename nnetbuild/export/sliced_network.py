"""An equal network whose convolutions compute each slice once, as `nnet.plan.lowering` plans them.

A node whose row is a window of slices becomes two: one computes a single slice for each frame,
and the other appends the slices of a window.
"""

import copy
from dataclasses import replace
from itertools import accumulate
from typing import Any

from nnetbuild.config.descriptors import Descriptor, Part
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.components.no_op import NoOpComponent, NoOpOptions
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.graph.nodes import ComponentNode
from nnetbuild.nnet.network import Network
from nnetbuild.nnet.plan.lowering import Action, Instruction, lower


def sliced_network(network: Network) -> Network:
    """Return the sliced network, or `network` itself if slicing might change the result."""
    graph = network.graph
    components = dict(network.components)
    nodes = dict(graph.nodes)
    for instruction in lower(graph, network.components, share=True):
        if instruction.action not in (Action.SWEEP, Action.SHARED):
            continue
        node = instruction.node
        assert isinstance(node, ComponentNode)
        component = network.components[node.component]
        inputs = Descriptor(instruction.parts)
        if instruction.vertex.name not in nodes or any(
            term.node not in nodes for term in inputs.terms()
        ):
            return network  # These are copies at other x indexes.
        if sweep := component.sweep():
            skips_last_frames = (sweep.size - sweep.taps) % sweep.step != 0
            if skips_last_frames and graph.has_choices:
                return network  # A choice could tell that the slices need fewer frames.
            inputs = _filter_input(instruction, sweep.channels)

        slice_name = f"{node.name} slice"  # No name of the user's has a space.
        components[slice_name] = _for_one_slice(component, num_slices=len(instruction.window))
        nodes[instruction.value] = ComponentNode(instruction.value, node.place, inputs, slice_name)
        if instruction.value != node.name:
            window_name = f"{node.name} window"
            components[window_name] = NoOpComponent(NoOpOptions(dim=component.output_dim))
            nodes[node.name] = ComponentNode(
                node.name, node.place, _window(instruction), window_name
            )

    sliced = Network(Graph(nodes, components, "the network"), components).eval()
    sliced.provenance = network.provenance
    keeps_context = all(sliced.graph.context(name) == graph.context(name) for name in graph.outputs)
    return sliced if keeps_context else network


def _filter_input(instruction: Instruction, channels: int) -> Descriptor:
    """Return what a filter reads for one slice: for each channel, its parts at each tap."""
    channel_dim = sum(instruction.dims) // channels
    parts_by_channel: list[list[Part]] = [[] for _ in range(channels)]
    for part, end in zip(instruction.parts, accumulate(instruction.dims), strict=True):
        parts_by_channel[(end - 1) // channel_dim].append(part)
    return Descriptor(
        tuple(
            part.shifted(tap)
            for parts in parts_by_channel
            for tap in instruction.taps
            for part in parts
        )
    )


def _window(instruction: Instruction) -> Descriptor:
    """Return the Append of slices that gives the whole row of the instruction's node."""
    (one_slice,) = Descriptor.of_node(instruction.value).parts
    return Descriptor(tuple(one_slice.shifted(offset) for offset in instruction.window))


def _for_one_slice(component: Component[Any], num_slices: int) -> Component[Any]:
    """Return a component that computes one of the `num_slices` slices in this one's output."""
    if sweep := component.sweep():
        options = replace(component.options, input_x_dim=sweep.taps)
        narrow = type(component)(options)  # type: ignore[call-arg]
        narrow.fill(component.state_dict())
        return narrow
    narrow = copy.copy(component)  # It works on any number of slices.
    narrow.input_dim = component.input_dim // num_slices
    narrow.output_dim = component.output_dim // num_slices
    return narrow
