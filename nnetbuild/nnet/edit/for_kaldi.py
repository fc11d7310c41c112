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
    """Return a network that computes the same with only the components of released Kaldi.

    It takes over the components of the given network. Errors name `source`.
    """
    draft = Draft(network)
    for name, component in network.components.items():
        with located(source, f"component {quoted(name)} has no equivalent in released Kaldi"):
            _check_has_equivalent(component)
            if _is_3d_convolution(component):
                _rewrite(draft, name)
    rewritten = draft.build(source)
    rewritten.transitions = network.transitions
    rewritten.priors = network.priors
    rewritten.provenance = network.provenance
    return rewritten


def _check_has_equivalent(component: Component[Any]) -> None:
    for module in component.modules():
        is_built_in = type(module).__module__.startswith("nnetbuild.")
        if isinstance(module, Component) and not is_built_in:
            raise InputError(f"{module.type_name} is not one of Kaldi's types")
        if module is not component and _is_3d_convolution(module):
            raise InputError(f"it is a {component.type_name} around a 3D convolution")


def _is_3d_convolution(module: torch.nn.Module) -> bool:
    options = getattr(module, "options", None)
    return isinstance(options, Convolution3DOptions) or (
        isinstance(options, ConvolutionOptions) and options.filt_z_dim != options.input_z_dim
    )


def _rewrite(draft: Draft, name: str) -> None:
    """Replace the named convolution by a planar one, behind a permutation if it needs one."""
    original = draft.components[name]
    pad_x, pad_y, _ = original.options.padding
    needs_permutation = original.options.channels > 1 or pad_x > 0 or pad_y > 0
    planar = _planar(original, is_permuted=needs_permutation)
    draft.components[name] = planar
    if needs_permutation:
        num_zeros = planar.input_dim - original.input_dim
        _permute_inputs(draft, name, _column_map(original.options), num_zeros)


def _permute_inputs(draft: Draft, component: str, column_map: Array, num_zeros: int) -> None:
    """Put a node before each that uses `component`, which appends zeros and then permutes."""
    permutation = draft.unused_name(f"{component}.permute")
    columns = ",".join(map(str, column_map))
    lines = [f"component name={permutation} type=PermuteComponent column-map={columns}"]
    for node in list(draft.nodes.values()):
        if isinstance(node, ComponentNode) and node.component == component:
            permuted = draft.unused_name(f"{node.name}.permute")
            padded = f"Append({node.input}, Const(0, {num_zeros}))" if num_zeros else node.input
            lines.append(f"component-node name={permuted} component={permutation} input={padded}")
            draft.nodes[node.name] = replace(node, input=Descriptor.of_node(permuted))
    place = next(iter(draft.nodes.values())).place
    draft.apply([parse_line(line, place) for line in lines], Path())


def _planar(original: Component[Any], *, is_permuted: bool) -> ConvolutionComponent:
    """Return the convolution along x and y that gives the same from the padded input."""
    options = original.options
    width, height, depth = along_axes(options, "input_{}_dim")
    pad_x, pad_y, pad_z = options.padding
    z_starts = range(0, depth + 2 * pad_z - options.filt_z_dim + 1, options.filt_z_step)
    values = {field.name: getattr(options, field.name) for field in fields(ConvolutionOptions)}
    values |= {
        "input_x_dim": width + 2 * pad_x,
        "input_y_dim": height + 2 * pad_y,
        "input_z_dim": options.channels * depth,
        "filt_z_dim": 0,  # As deep as the input.
        "filt_z_step": 1,
        "num_filters": len(z_starts) * options.num_filters,
        "input_vectorization_order": "zyx" if is_permuted else options.input_vectorization_order,
        "matrix": None,
    }
    planar = ConvolutionComponent(ConvolutionOptions(**values))
    if planar.weight.numel() > _MOST_WEIGHTS:
        raise InputError(f"its zero-filled filters would have {planar.weight.numel():,} weights")

    tensors = original.state_dict()
    weight = _full_depth_filters(tensors["weight"], options, z_starts).reshape(planar.weight.shape)
    planar.fill({"weight": weight, "bias": tensors["bias"].repeat(len(z_starts))})
    return planar


def _full_depth_filters(
    weight: torch.Tensor, options: ConvolutionOptions, z_starts: range
) -> torch.Tensor:
    """Return each filter at each z position, as (positions, filters, x, y, channels, input z)."""
    depth = options.input_z_dim
    _, _, pad_z = options.padding
    filters = torch.unflatten(weight, 1, (-1, *along_axes(options, "filt_{}_dim")))
    filters = filters.permute(0, 2, 3, 1, 4)  # (filters, x, y, channels, z)
    padded = filters.new_zeros(len(z_starts), *filters.shape[:-1], depth + 2 * pad_z)
    for position, start in enumerate(z_starts):
        padded[position, ..., start : start + options.filt_z_dim] = filters
    return padded[..., pad_z : pad_z + depth]


def _column_map(options: ConvolutionOptions) -> Array:
    """Return for each place in a padded (x, y, channels, z) row the column that goes there.

    The columns are those of the input, followed by a zero for each place in the padding.
    """
    width, height, depth = along_axes(options, "input_{}_dim")
    input_dim = options.channels * width * height * depth
    if options.input_vectorization_order == "zyx":
        volume = np.arange(input_dim).reshape(-1, width, height, depth).transpose(1, 2, 0, 3)
    else:
        volume = np.arange(input_dim).reshape(-1, width, depth, height).transpose(1, 3, 0, 2)
    pad_x, pad_y, _ = options.padding
    margins = [(pad_x, pad_x), (pad_y, pad_y), (0, 0), (0, 0)]
    columns: Array = np.pad(volume, margins, constant_values=-1).ravel()
    is_padding = columns < 0
    columns[is_padding] = np.arange(input_dim, len(columns))
    return columns
