"""Three-dimensional cross-correlation, lowered to whichever torch operation is fastest."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nnetbuild.native.product import product
from nnetbuild.nnet.components.axes import Triple

# oneDNN vectorises over channels, and runs at a tenth of its speed with fewer than these.
_FEWEST_CHANNELS = 8
# Patches are copied only while they take at most this many times the output's memory.
_LARGEST_PATCH_GROWTH = 8


class Motion(NamedTuple):
    step: Triple
    padding: Triple
    x_dilation: int = 1
    x_axis: int = 1


def convolve(volume: Tensor, filters: Tensor, bias: Tensor, motion: Motion) -> Tensor:
    """Correlate (A, B, C, Y, Z) with filters (F, C, fx, fy, fz), giving (A', B', Y', Z', F).

    One of A and B is x, as `motion.x_axis` says, and the other is the batch.
    """
    depth = filters.shape[4]
    z_steps = 1 + (volume.shape[4] - depth) // motion.step[2]
    folds_z = motion.padding[2] == 0 and (z_steps == 1 or motion.step[2] == depth)
    channels = filters.shape[1] * (depth if folds_z else 1)
    if (
        volume.is_cpu
        and channels < _FEWEST_CHANNELS
        and filters[0].numel() <= _LARGEST_PATCH_GROWTH * len(filters)
    ):
        return _convolve_patches(volume, filters, bias, motion)

    taps = filters.shape[2] * filters.shape[3]
    if (
        folds_z
        and filters.shape[1] == 1
        and len(filters) * taps <= depth
        and not any(motion.padding)
    ):
        return _convolve_taps(volume[:, :, 0, :, : z_steps * depth], filters[:, 0], bias, motion)

    if motion.x_axis == 0:
        volume = volume.transpose(0, 1)
    volume = volume.transpose(1, 2)  # (N, C, X, Y, Z)
    step = motion.step
    if folds_z:
        # Stretches of z that do not overlap are channels of a filter one deep.
        volume = torch.unflatten(volume[..., : z_steps * depth], 4, (z_steps, depth))
        volume = volume.movedim(5, 2).flatten(1, 2)
        filters = filters.movedim(4, 2).flatten(1, 2)[..., None]
        step = (step[0], step[1], 1)
    if folds_z and z_steps == 1:
        planes = volume[..., 0].contiguous(memory_format=torch.channels_last)
        dilation = (motion.x_dilation, 1)
        output = functional.conv2d(
            planes,
            filters[..., 0].clone(memory_format=torch.contiguous_format),
            bias,
            step[:2],
            motion.padding[:2],
            dilation,
        )[..., None]
    else:
        volume = volume.contiguous(memory_format=torch.channels_last_3d)
        output = functional.conv3d(
            volume, filters, bias, step, motion.padding, (motion.x_dilation, 1, 1)
        )
    output = output.movedim(1, 4)
    return output.transpose(0, 1) if motion.x_axis == 0 else output


def _convolve_taps(volume: Tensor, filters: Tensor, bias: Tensor, motion: Motion) -> Tensor:
    """For few filters, which leave a convolution's vector lanes empty.

    One product meets each stretch of z with every tap, and the taps are then shifted and added.
    """
    count, width, height, depth = filters.shape
    products = filters.flatten(0, 2) @ volume.reshape(-1, depth).T
    by_tap = products.view(count, width * height, *volume.shape[:3], -1).unbind(1)
    x_reach, terms = (width - 1) * motion.x_dilation, []
    for tap, term in enumerate(by_tap):
        x, y = tap // height * motion.x_dilation, tap % height
        along_x = slice(x, volume.shape[motion.x_axis] - x_reach + x, motion.step[0])
        first, second = (slice(None), along_x) if motion.x_axis else (along_x, slice(None))
        terms.append(term[:, first, second, y : volume.shape[2] - height + 1 + y : motion.step[1]])
    return sum(terms[1:], terms[0]).movedim(0, -1) + bias


def _convolve_patches(volume: Tensor, filters: Tensor, bias: Tensor, motion: Motion) -> Tensor:
    """One matrix product over copied patches."""
    pad_x, pad_y, pad_z = motion.padding
    if any(motion.padding):
        x_sides = (0, 0, pad_x, pad_x) if motion.x_axis == 0 else (pad_x, pad_x)
        volume = functional.pad(volume, (pad_z, pad_z, pad_y, pad_y, 0, 0, *x_sides))
    _, _, width, height, depth = filters.shape
    span = (width - 1) * motion.x_dilation + 1
    patches = volume.unfold(motion.x_axis, span, motion.step[0])[..., :: motion.x_dilation]
    patches = patches.unfold(3, height, motion.step[1]).unfold(4, depth, motion.step[2])
    patches = patches.movedim(2, 4)  # (A', B', Y', Z', C, fx, fy, fz)
    if volume.stride(3) < volume.stride(4):  # Copy along whichever axis is contiguous.
        patches, filters = patches.transpose(6, 7), filters.transpose(3, 4)
    rows = patches.reshape(-1, filters[0].numel())
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        output = functional.linear(rows, filters.flatten(1), bias)
    else:
        output = product(rows, filters.flatten(1).T, bias)
    return output.view(*patches.shape[:4], -1)
