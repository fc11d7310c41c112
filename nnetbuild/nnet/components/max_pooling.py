"""Max pooling over a row that holds a volume, with axes x, y and z."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.axes import along_axes, axis_fields
from nnetbuild.nnet.components.base import Component, Sweep, register

_X, _Y, _Z = range(3)


@dataclass(kw_only=True)
class MaxpoolingOptions:
    """The options of `MaxpoolingComponent`."""

    input_x_dim: int = dimension()
    input_y_dim: int = dimension()
    input_z_dim: int = dimension(doc="After a convolution: its z positions times its filters")
    pool_x_size: int = dimension()
    pool_y_size: int = dimension()
    pool_z_size: int = dimension()
    pool_x_step: int = dimension()
    pool_y_step: int = dimension()
    pool_z_step: int = dimension()


@register
class MaxpoolingComponent(Component[MaxpoolingOptions]):
    """Gives the largest value in each position of a box that moves through a volume.

    An input row holds a volume of `input-x-dim` by `input-y-dim` by `input-z-dim` values, with z
    varying fastest and x slowest. The output is laid out in the same way. Along each axis it has
    `1 + (dim - size) // step` positions, so values that fill no whole box are left out.
    """

    options_type = MaxpoolingOptions
    layout = (*axis_fields("Input{}Dim"), *axis_fields("Pool{}Size"), *axis_fields("Pool{}Step"))
    examples = (
        "input-x-dim=3 input-y-dim=6 input-z-dim=4 pool-x-size=1 pool-y-size=3 pool-z-size=1 "
        "pool-x-step=1 pool-y-step=3 pool-z-step=1",
        "input-x-dim=4 input-y-dim=5 input-z-dim=4 pool-x-size=2 pool-y-size=3 pool-z-size=2 "
        "pool-x-step=1 pool-y-step=2 pool-z-step=2",
    )

    def __init__(self, options: MaxpoolingOptions) -> None:
        input_size = along_axes(options, "input_{}_dim")
        pool_size = along_axes(options, "pool_{}_size")
        pool_step = along_axes(options, "pool_{}_step")
        positions = []
        for axis, length, extent, step in zip("xyz", input_size, pool_size, pool_step, strict=True):
            if extent > length:
                raise InputError(
                    f"pool-{axis}-size={extent} is larger than input-{axis}-dim={length}"
                )
            positions.append(1 + (length - extent) // step)
        super().__init__(options, math.prod(input_size), math.prod(positions))
        self._size = input_size
        self._extent = pool_size
        self._step = pool_step
        self._positions = positions

    def shapes(self) -> tuple[Mapping[str, int], Mapping[str, int]]:
        return (
            dict(zip("xyz", self._size, strict=True)),
            dict(zip("xyz", self._positions, strict=True)),
        )

    def forward(self, rows: Tensor) -> Tensor:
        volumes = self._pool_y_and_z(rows.reshape(-1, *self._size))
        volumes = _pool_along(volumes, axis=1, extent=self._extent[_X], step=self._step[_X])
        return volumes.reshape(*rows.shape[:-1], self.output_dim)

    def sweep(self) -> Sweep:
        return Sweep(channels=1, size=self._size[_X], taps=self._extent[_X], step=self._step[_X])

    def forward_sweep(self, slices: Tensor, stride: int, dilation: int) -> Tensor:
        planes = self._pool_y_and_z(torch.unflatten(slices, 2, self._size[_Y:]))
        planes = _pool_along(
            planes, axis=0, extent=self._extent[_X], step=stride, dilation=dilation
        )
        return planes.flatten(2)

    def _pool_y_and_z(self, values: Tensor) -> Tensor:
        """Pool the last two axes of `values`, (..., y, z)."""
        values = _pool_along(values, values.ndim - 2, self._extent[_Y], self._step[_Y])
        return _pool_along(values, values.ndim - 1, self._extent[_Z], self._step[_Z])


def _pool_along(values: Tensor, axis: int, extent: int, step: int, dilation: int = 1) -> Tensor:
    """Pool along one axis. Three of these are ten times as fast as `max_pool3d` on a CPU."""
    if extent == 1 and step == 1:
        return values
    if not values.requires_grad:  # There is no need to remember where each maximum was.
        span = (extent - 1) * dilation + 1
        boxes = values.unfold(axis, span, step)[..., ::dilation]
        return reduce(torch.maximum, boxes.unbind(-1))
    # As images that are one pixel high, with the later axes as their channels.
    before = values.shape[:axis]
    after = values.shape[axis + 1 :]
    images = values.reshape(math.prod(before), 1, -1, math.prod(after)).movedim(3, 1)
    pooled = functional.max_pool2d(images, (1, extent), (1, step), dilation=(1, dilation))
    return pooled.movedim(1, 3).reshape(*before, -1, *after)
