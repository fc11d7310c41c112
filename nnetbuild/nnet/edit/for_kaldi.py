"""Rewriting the convolutions that released Kaldi lacks as one that it has.

Its ConvolutionComponent moves along x and y only, without padding or channels. So channels join
the z axis, padding becomes constant zeros that a permutation puts in place, and a filter at each
of its z positions becomes a filter of its own, as deep as the input and zero elsewhere.
"""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnetbuild.arrays import Array
from nnetbuild.config.descriptors import Descriptor
from nnetbuild.config.lines import parse_line
from nnetbuild.errors import InputError, located, quoted
from nnetbuild.nnet.components.axes import along_axes
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.components.convolution import (
    Convolution3DOptions,
    ConvolutionComponent,
    ConvolutionOptions,
)
from nnetbuild.nnet.edit.draft import Draft
from nnetbuild.nnet.graph.nodes import ComponentNode
from nnetbuild.nnet.network import Network

_MOST_WEIGHTS = 100_000_000  # Of one rewritten convolution.


def for_kaldi(network: Network, source: str) -> Network:
    """The same function. It takes over the components of the given network."""
    draft = Draft(network)
    for name, component in network.components.items():
        with located(source, f"component {quoted(name)} has no equivalent in released Kaldi"):
            for part in component.modules():
                is_ours = type(part).__module__.startswith("nnetbuild.")
                if isinstance(part, Component) and not is_ours:
                    raise InputError(f"{part.type_name} is not one of Kaldi's types")
                if part is not component and _is_unreleased(part):
                    raise InputError(f"it is a {component.type_name} around a 3D convolution")
            if _is_unreleased(component):
                _rewrite(draft, name)
    rewritten = draft.build(source)
    rewritten.transitions, rewritten.priors = network.transitions, network.priors
    rewritten.provenance = network.provenance
    return rewritten


def _is_unreleased(module: torch.nn.Module) -> bool:
    options = getattr(module, "options", None)
    return isinstance(options, Convolution3DOptions) or (
        isinstance(options, ConvolutionOptions) and options.filt_z_dim != options.input_z_dim
    )


def _rewrite(draft: Draft, name: str) -> None:
    old = draft.components[name]
    needs_permutation = old.options.channels > 1 or any(old.options.padding[:2])
    draft.components[name] = new = _planar(old, reordered=needs_permutation)
    if not needs_permutation:
        return
    permutation, zeros = draft.unused_name(f"{name}.permute"), new.input_dim - old.input_dim
    columns = ",".join(map(str, _column_map(old.options)))
    lines = [f"component name={permutation} type=PermuteComponent column-map={columns}"]
    for node in list(draft.nodes.values()):
        if isinstance(node, ComponentNode) and node.component == name:
            before = draft.unused_name(f"{node.name}.permute")
            padded = f"Append({node.input}, Const(0, {zeros}))" if zeros else node.input
            lines.append(f"component-node name={before} component={permutation} input={padded}")
            draft.nodes[node.name] = replace(node, input=Descriptor.of_node(before))
    place = next(iter(draft.nodes.values())).place
    draft.apply([parse_line(line, place) for line in lines], Path())


def _planar(old: Component[Any], *, reordered: bool) -> ConvolutionComponent:
    options = old.options
    width, height, depth = along_axes(options, "input_{}_dim")
    pad_x, pad_y, pad_z = options.padding
    starts = range(0, depth + 2 * pad_z - options.filt_z_dim + 1, options.filt_z_step)
    values = {field.name: getattr(options, field.name) for field in fields(ConvolutionOptions)}
    values |= {
        "input_x_dim": width + 2 * pad_x,
        "input_y_dim": height + 2 * pad_y,
        "input_z_dim": options.channels * depth,
        "filt_z_dim": 0,
        "filt_z_step": 1,
        "num_filters": len(starts) * options.num_filters,
        "input_vectorization_order": "zyx" if reordered else options.input_vectorization_order,
        "matrix": None,
    }
    new = ConvolutionComponent(ConvolutionOptions(**values))
    if new.weight.numel() > _MOST_WEIGHTS:
        raise InputError(f"its zero-filled filters would have {new.weight.numel():,} weights")

    tensors = old.state_dict()
    filters = tensors["weight"].unflatten(1, (-1, *along_axes(options, "filt_{}_dim")))
    filters = filters.permute(0, 2, 3, 1, 4)  # (filters, x, y, channels, z)
    deep = filters.new_zeros(len(starts), *filters.shape[:-1], depth + 2 * pad_z)
    for position, start in enumerate(starts):
        deep[position, ..., start : start + options.filt_z_dim] = filters
    weight = deep[..., pad_z : pad_z + depth].reshape(new.weight.shape)
    new.fill({"weight": weight, "bias": tensors["bias"].repeat(len(starts))})
    return new


def _column_map(options: ConvolutionOptions) -> Array:
    """For each place in a padded (x, y, channels, z) row, its column among the input and zeros."""
    width, height, depth = along_axes(options, "input_{}_dim")
    size = options.channels * width * height * depth
    if options.input_vectorization_order == "zyx":
        volume = np.arange(size).reshape(-1, width, height, depth).transpose(1, 2, 0, 3)
    else:
        volume = np.arange(size).reshape(-1, width, depth, height).transpose(1, 3, 0, 2)
    margins = [(pad, pad) for pad in (*options.padding[:2], 0, 0)]
    columns: Array = np.pad(volume, margins, constant_values=-1).ravel()
    columns[columns < 0] = np.arange(size, len(columns))
    return columns
