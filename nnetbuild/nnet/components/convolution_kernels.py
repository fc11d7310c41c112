"""Three-dimensional cross-correlation, lowered to whichever torch operation is fastest.

A volume has the axes (A, B, C, Y, Z). One of A and B is x and the other is the batch, and C is the
input channels. Filters have the axes (F, C, fx, fy, fz), and the result has (A', B', Y', Z', F).
"""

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
    """How filters move over a volume."""

    step: Triple
    padding: Triple  # Zeros on both sides of x, y and z.
    x_dilation: int = 1  # The distance between a filter's taps along x.
    x_axis: int = 1  # Which of the volume's first two axes is x.


def convolve(volume: Tensor, filters: Tensor, bias: Tensor, motion: Motion) -> Tensor:
    """Correlate (A, B, C, Y, Z) with filters (F, C, fx, fy, fz), giving (A', B', Y', Z', F)."""
    num_filters, channels, width, height, depth = filters.shape
    _, _, z_step = motion.step
    _, _, z_padding = motion.padding
    z_positions = 1 + (volume.shape[4] - depth) // z_step
    # Stretches of z that do not overlap can be treated as more channels of a filter one deep.
    folds_z = z_padding == 0 and (z_positions == 1 or z_step == depth)

    has_few_channels = (channels * depth if folds_z else channels) < _FEWEST_CHANNELS
    has_small_patches = channels * width * height * depth <= _LARGEST_PATCH_GROWTH * num_filters
    if volume.is_cpu and has_few_channels and has_small_patches:
        return _convolve_patches(volume, filters, bias, motion)

    has_few_filters = num_filters * width * height <= depth
    if folds_z and channels == 1 and has_few_filters and not any(motion.padding):
        return _convolve_taps(
            volume[:, :, 0, :, : z_positions * depth], filters[:, 0], bias, motion
        )

    # Torch takes (batch, C, X, Y, Z), and gives (batch, F, X', Y', Z').
    if motion.x_axis == 0:
        volume = volume.transpose(0, 1)
    volume = volume.transpose(1, 2)
    if folds_z:
        output = _convolve_folded(volume, filters, bias, motion, z_positions)
    else:
        output = _conv3d(volume, filters, bias, motion)
    output = output.movedim(1, 4)
    return output.transpose(0, 1) if motion.x_axis == 0 else output


def _convolve_folded(
    volume: Tensor, filters: Tensor, bias: Tensor, motion: Motion, z_positions: int
) -> Tensor:
    """Correlate (batch, C, X, Y, Z), with each filter's stretch of z moved into the channels."""
    depth = filters.shape[4]
    x_step, y_step, _ = motion.step
    volume = torch.unflatten(volume[..., : z_positions * depth], 4, (z_positions, depth))
    volume = volume.movedim(5, 2).flatten(1, 2)  # (batch, C * fz, X, Y, Z')
    filters = filters.movedim(4, 2).flatten(1, 2)[..., None]  # (F, C * fz, fx, fy, 1)
    if z_positions != 1:
        return _conv3d(volume, filters, bias, motion._replace(step=(x_step, y_step, 1)))
    planes = functional.conv2d(
        volume[..., 0].contiguous(memory_format=torch.channels_last),
        filters[..., 0].clone(memory_format=torch.contiguous_format),
        bias,
        stride=(x_step, y_step),
        padding=motion.padding[:2],
        dilation=(motion.x_dilation, 1),
    )
    return planes[..., None]


def _conv3d(volume: Tensor, filters: Tensor, bias: Tensor, motion: Motion) -> Tensor:
    """Correlate (batch, C, X, Y, Z) by torch's own operation, in its fastest memory format."""
    return functional.conv3d(
        volume.contiguous(memory_format=torch.channels_last_3d),
        filters,
        bias,
        stride=motion.step,
        padding=motion.padding,
        dilation=(motion.x_dilation, 1, 1),
    )


def _convolve_taps(volume: Tensor, filters: Tensor, bias: Tensor, motion: Motion) -> Tensor:
    """Correlate (A, B, Y, Z' * fz) with filters (F, fx, fy, fz), one (x, y) tap at a time.

    This suits filters so few that they leave a convolution's vector lanes empty. One product meets
    each stretch of z with every tap, and the taps' results are then shifted and added.
    """
    num_filters, width, height, depth = filters.shape
    x_step, y_step, _ = motion.step
    x_starts = volume.shape[motion.x_axis] - (width - 1) * motion.x_dilation
    y_starts = volume.shape[2] - (height - 1)

    products = filters.flatten(0, 2) @ volume.reshape(-1, depth).T
    by_tap = products.view(num_filters, width * height, *volume.shape[:3], -1).unbind(1)
    terms = []
    for tap, term in enumerate(by_tap):  # Each is (F, A, B, Y, Z').
        x = tap // height * motion.x_dilation
        y = tap % height
        along_x = slice(x, x + x_starts, x_step)
        along_y = slice(y, y + y_starts, y_step)
        if motion.x_axis == 0:
            terms.append(term[:, along_x, :, along_y])
        else:
            terms.append(term[:, :, along_x, along_y])
    return sum(terms[1:], start=terms[0]).movedim(0, -1) + bias


def _convolve_patches(volume: Tensor, filters: Tensor, bias: Tensor, motion: Motion) -> Tensor:
    """Correlate (A, B, C, Y, Z) by copying each patch into a row, and taking one matrix product."""
    _, channels, width, height, depth = filters.shape
    x_step, y_step, z_step = motion.step
    if any(motion.padding):
        volume = _padded(volume, motion)
    x_span = (width - 1) * motion.x_dilation + 1
    patches = volume.unfold(motion.x_axis, x_span, x_step)[..., :: motion.x_dilation]
    patches = patches.unfold(3, height, y_step).unfold(4, depth, z_step)
    patches = patches.movedim(2, 4)  # (A', B', Y', Z', C, fx, fy, fz)
    if volume.stride(3) < volume.stride(4):  # Copy along whichever of y and z is contiguous.
        patches = patches.transpose(6, 7)
        filters = filters.transpose(3, 4)
    rows = patches.reshape(-1, channels * width * height * depth)
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        output = functional.linear(rows, filters.flatten(1), bias)
    else:
        output = product(rows, filters.flatten(1).T, bias)
    return output.view(*patches.shape[:4], -1)


def _padded(volume: Tensor, motion: Motion) -> Tensor:
    """Return (A, B, C, Y, Z) with zeros on both sides of x, y and z."""
    x, y, z = motion.padding
    if motion.x_axis == 0:  # Torch lists the two sides of each axis, from the last axis back.
        return functional.pad(volume, (z, z, y, y, 0, 0, 0, 0, x, x))
    return functional.pad(volume, (z, z, y, y, 0, 0, x, x))
