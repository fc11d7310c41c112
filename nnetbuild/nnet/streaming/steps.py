"""Computing a block of new rows of one value, in one stream's buffers.

A block is the rows that some more output frames need. It always starts at the same row of the
buffer, after the history, so all that says where a step reads and writes is worked out once.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from nnetbuild.arrays import Array
from nnetbuild.native.packed_layer import PackedLayer, Rows, aligned_zeros, padded_width
from nnetbuild.nnet.components.base import Component, Overlap
from nnetbuild.nnet.components.batch_norm import BatchNormComponent
from nnetbuild.nnet.frames import Piece
from nnetbuild.nnet.graph.nodes import DimRangeNode
from nnetbuild.nnet.plan.lowering import Action
from nnetbuild.nnet.streaming.fusion import Layer
from nnetbuild.nnet.streaming.schedule import Addend, Schedule, Task

_SKEW = 16  # Floats. Rows that lie a power of two apart would compete for the cache.


def new_buffer(rows: int, dim: int) -> Array:
    """Return zeros, (rows, dim), with the padding after each row that a packed layer needs."""
    width = padded_width(dim) + _SKEW
    return aligned_zeros(rows * width).reshape(rows, width)[:, :dim]


class Workspace(NamedTuple):
    """One stream's values. A buffer has a value's history, and room for a block after it."""

    schedule: Schedule
    buffers: Mapping[str, Array]

    def block(self, value: str) -> Array:
        """Return the room for a value's block."""
        return self.buffers[value][self.schedule.grids[value].history :]

    def rows_read(self, reader: str, source: str, offset: int) -> Array:
        """Return a view whose row i is the one that row i of the reader's block reads."""
        grids = self.schedule.grids
        first = grids[source].history + self.schedule.first_row(reader, source, offset)
        return self.buffers[source][first :: grids[reader].step // grids[source].step]


class Step(ABC):
    """Computes one value from the parts of a task."""

    def __init__(self, task: Task, value: str, workspace: Workspace) -> None:
        self.grid = workspace.schedule.grids[value]
        self._block = workspace.block(value)
        self._dims = task.instruction.dims * len(task.instruction.taps)
        self._parts = [
            [
                (addend, workspace.rows_read(value, addend.source, addend.offset))
                if addend.source
                else (addend, None)
                for addend in part
            ]
            for part in task.parts
        ]

    @abstractmethod
    def run(self, start: int, stop: int, frame: int) -> None:
        """Compute the block's rows from `start` up to `stop`. Row `start` is frame `frame`."""

    def _gather(self, target: Array, start: int, frame: int) -> None:
        """Write the parts, side by side, for as many rows as `target` has."""
        column = 0
        for part, dim in zip(self._parts, self._dims, strict=True):
            self._add_up(part, target[:, column : column + dim], start, frame)
            column += dim

    def _add_up(
        self, part: Sequence[tuple[Addend, Array | None]], total: Array, start: int, frame: int
    ) -> None:
        match part:
            case [(only, np.ndarray() as source)] if only.is_plain and only.scale == 1:
                total[:] = source[start : start + len(total)]
                return
        total[:] = 0
        for addend, rows in part:
            first = max(0, -((frame - addend.start) // self.grid.step))
            end = min(len(total), -((frame - addend.stop) // self.grid.step))
            if first < end:
                values = 1.0 if rows is None else rows[start + first : start + end]
                total[first:end] += values if addend.scale == 1 else addend.scale * values


class ComponentStep(Step):
    """Any task, by its component's own code."""

    def __init__(self, task: Task, component: Component[Any] | None, workspace: Workspace) -> None:
        super().__init__(task, task.value, workspace)
        self._instruction = task.instruction
        self._component = component
        self._inputs = new_buffer(len(self._block), sum(self._dims))

    def run(self, start: int, stop: int, frame: int) -> None:
        node = self._instruction.node
        if self._instruction.action is Action.COPY:
            self._gather(self._block[start:stop], start, frame)
            return
        inputs = self._inputs[: stop - start]
        self._gather(inputs, start, frame)
        if isinstance(node, DimRangeNode):
            self._block[start:stop] = inputs[:, node.dim_offset : node.dim_offset + node.dim]
        else:
            output = self._forward(torch.from_numpy(inputs).contiguous(), frame)
            self._block[start:stop] = output.reshape(stop - start, -1).numpy()

    def _forward(self, inputs: torch.Tensor, frame: int) -> torch.Tensor:
        component = self._component
        assert component is not None
        rows = len(inputs)
        if self._instruction.action is Action.SWEEP:
            # Each row becomes a sequence that is as long as the filter.
            by_tap = inputs.view(rows, len(self._instruction.taps), -1).transpose(0, 1)
            return component.forward_sweep(by_tap.contiguous(), 1, 1)
        if self._instruction.action is Action.SHARED:
            return component.forward_shared(inputs[:, None], Overlap(torch.ones(1, rows), rows))
        parts = inputs[:, None].split_with_sizes(self._dims, 2) if component.splice() else None
        frames = range(frame, frame + rows * self.grid.step, self.grid.step)
        return component.forward_at([Piece(part) for part in parts or [inputs[:, None]]], frames)


def taps_in_place(task: Task) -> int:
    """Return how many parts a task has if they are one value at evenly spaced frames, or else 0."""
    addends = [addend for part in task.parts for addend in part]
    if not addends or any(len(part) != 1 for part in task.parts):
        return 0
    first = addends[0]
    spacing = addends[1].offset - first.offset if len(addends) > 1 else 0
    even = [Addend(first.source, first.offset + tap * spacing, 1.0) for tap in range(len(addends))]
    return len(addends) if first.is_plain and addends == even else 0


class LayerStep(Step):
    """A layer in one call, which reads its input where it lies if it can."""

    def __init__(self, layer: Layer, packed: PackedLayer, workspace: Workspace) -> None:
        super().__init__(layer.task, layer.value, workspace)
        self._packed = packed
        self._gathered: Array | None = None
        self._tap_stride = 0
        if taps_in_place(layer.task):
            taps = [rows for ((_, rows),) in self._parts if rows is not None]
            self._left = _rows_of(taps[0])
            if len(taps) > 1:
                self._tap_stride = (taps[1].ctypes.data - taps[0].ctypes.data) // taps[0].itemsize
        else:
            self._gathered = new_buffer(len(self._block), sum(self._dims))
            self._left = _rows_of(self._gathered)
        self._out = _rows_of(self._block)
        self._bypass = None
        if layer.bypass and layer.bypass.source:
            rows = workspace.rows_read(layer.value, layer.bypass.source, layer.bypass.offset)
            self._bypass = _rows_of(rows)

    def run(self, start: int, stop: int, frame: int) -> None:
        if self._gathered is not None:
            self._gather(self._gathered[start:stop], start, frame)
        left, bypass, out = self._left, self._bypass, self._out
        if start:
            left, out = left.after(start), out.after(start)
            bypass = bypass.after(start) if bypass else None
        self._packed.apply(left, self._tap_stride, bypass, out, stop - start)


class ConvolutionStep(Step):
    """A convolution over time and height as one layer, with a row for each frame and height.

    The patch of a height is one run of values at each time, in frames that are padded with zeros.
    Rows must be evenly spaced, so those that straddle two frames are computed too, and dropped.
    """

    def __init__(self, layer: Layer, packed: PackedLayer, workspace: Workspace) -> None:
        super().__init__(layer.task, layer.value, workspace)
        assert layer.convolution
        options = layer.convolution.options
        step, filters = options.height_subsample_out, options.num_filters_in
        below, above = layer.convolution.padding
        unread, below = max(0, -below), max(0, below)
        self._rows_per_frame = math.ceil((below + options.height_in + max(0, above)) / step)
        num_frames, num_times = len(self._block), len(options.times)

        self._packed = packed
        self._gathered = new_buffer(num_frames, sum(self._dims))
        # A spare frame is there for the last rows to straddle.
        shape = num_times, num_frames + 1, self._rows_per_frame * step * filters
        padded = np.zeros(shape, np.float32)
        columns = slice(below * filters, (below + options.height_in) * filters)
        self._by_time = padded[:, :, columns].swapaxes(0, 1)
        self._left = Rows(padded[0, 0, unread * filters :].ctypes.data, step * filters)
        self._tap_stride = padded[0].size
        products = new_buffer(num_frames * self._rows_per_frame, options.num_filters_out)
        self._out = _rows_of(products)
        by_frame = products.reshape(num_frames, self._rows_per_frame, -1)
        self._wanted = by_frame[:, : options.height_out]

    def run(self, start: int, stop: int, frame: int) -> None:
        count = stop - start
        gathered = self._gathered[:count]
        self._gather(gathered, start, frame)
        self._by_time[:count] = gathered.reshape(count, *self._by_time.shape[1:])
        rows = count * self._rows_per_frame
        self._packed.apply(self._left, self._tap_stride, None, self._out, rows)
        self._block[start:stop] = self._wanted[:count].reshape(count, -1)


class ScaleStep(Step):
    """A batch norm that no layer could take on, by its stored scale and offset."""

    def __init__(self, task: Task, component: BatchNormComponent, workspace: Workspace) -> None:
        super().__init__(task, task.value, workspace)
        self._scale, self._offset = (
            np.resize(block.numpy(), component.output_dim) for block in component.stored_transform()
        )

    def run(self, start: int, stop: int, frame: int) -> None:
        rows = self._block[start:stop]
        self._gather(rows, start, frame)
        rows *= self._scale
        rows += self._offset


def _rows_of(matrix: Array) -> Rows:
    return Rows(matrix.ctypes.data, matrix.strides[0] // matrix.itemsize)
