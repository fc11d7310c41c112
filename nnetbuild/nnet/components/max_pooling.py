"""Max pooling over a row seen as (x, y, z)."""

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


@dataclass(kw_only=True)
class MaxpoolingOptions:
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
    """The largest value of each box. In rows, z varies fastest and x slowest."""

    options_type = MaxpoolingOptions
    layout = (*axis_fields("Input{}Dim"), *axis_fields("Pool{}Size"), *axis_fields("Pool{}Step"))
    examples = (
        "input-x-dim=3 input-y-dim=6 input-z-dim=4 pool-x-size=1 pool-y-size=3 pool-z-size=1 "
        "pool-x-step=1 pool-y-step=3 pool-z-step=1",
        "input-x-dim=4 input-y-dim=5 input-z-dim=4 pool-x-size=2 pool-y-size=3 pool-z-size=2 "
        "pool-x-step=1 pool-y-step=2 pool-z-step=2",
    )

    def __init__(self, options: MaxpoolingOptions) -> None:
        size, extent, step = (
            along_axes(options, name) for name in ("input_{}_dim", "pool_{}_size", "pool_{}_step")
        )
        for axis, length, pool in zip("xyz", size, extent, strict=True):
            if pool > length:
                raise InputError(
                    f"pool-{axis}-size={pool} is larger than input-{axis}-dim={length}"
                )
        positions = [1 + (size[axis] - extent[axis]) // step[axis] for axis in range(3)]
        super().__init__(options, math.prod(size), math.prod(positions))
        self._size, self._extent, self._step, self._positions = size, extent, step, positions

    def shapes(self) -> tuple[Mapping[str, int], Mapping[str, int]]:
        return (
            dict(zip("xyz", self._size, strict=True)),
            dict(zip("xyz", self._positions, strict=True)),
        )

    def _pool_planes(self, volume: Tensor) -> Tensor:
        for axis in (-2, -1):
            volume = _pool(volume, volume.ndim + axis, self._extent[axis], self._step[axis])
        return volume

    def forward(self, rows: Tensor) -> Tensor:
        volume = self._pool_planes(rows.reshape(-1, *self._size))
        volume = _pool(volume, 1, self._extent[0], self._step[0])
        return volume.reshape(*rows.shape[:-1], self.output_dim)

    def sweep(self) -> Sweep:
        return Sweep(1, self._size[0], self._extent[0], self._step[0])

    def forward_sweep(self, slices: Tensor, stride: int, dilation: int) -> Tensor:
        volume = self._pool_planes(torch.unflatten(slices, 2, self._size[1:]))
        return _pool(volume, 0, self._extent[0], stride, dilation).flatten(2)


def _pool(values: Tensor, axis: int, extent: int, step: int, dilation: int = 1) -> Tensor:
    """Pool along one axis. Three of these are ten times as fast as `max_pool3d` on a CPU."""
    if extent == 1 and step == 1:
        return values
    if not values.requires_grad:
        boxes = values.unfold(axis, (extent - 1) * dilation + 1, step)[..., ::dilation]
        return reduce(torch.maximum, boxes.unbind(-1))
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    channels_last = values.reshape(math.prod(before), 1, -1, math.prod(after)).movedim(3, 1)
    pooled = functional.max_pool2d(channels_last, (1, extent), (1, step), dilation=(1, dilation))
    return pooled.movedim(1, 3).reshape(*before, -1, *after)
