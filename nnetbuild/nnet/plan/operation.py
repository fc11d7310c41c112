"""One step outside any recurrence, with its frames fixed."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from nnetbuild.nnet.components.base import Component, Overlap
from nnetbuild.nnet.graph.availability import Availability, pooled_rows
from nnetbuild.nnet.graph.frames import (
    Frames,
    Piece,
    Selection,
    as_array,
    as_tensor,
    at_offsets,
    join,
    shifted,
)
from nnetbuild.nnet.graph.nodes import ComponentNode, DimRangeNode
from nnetbuild.nnet.plan.lowering import Action, Step
from nnetbuild.nnet.plan.reading import PartReader, summands_of


class Operation:
    def __init__(
        self,
        step: Step,
        node_frames: Frames,
        held: Mapping[str, Frames],
        availability: Availability | None,
    ) -> None:
        self.step = step
        self.frames = at_offsets(node_frames, step.window)
        read_frames = self.frames
        if step.action is Action.SWEEP:
            read_frames, self._sweep = _sweep_frames(self.frames, step.taps)
        elif step.action is Action.SHARED:
            self._slices = [Selection(self.frames, shifted(node_frames, k)) for k in step.window]
            self._windows = len(node_frames)
        elif pooling := step.vertex.pooling:
            read_frames = held[next(step.vertex.terms()).node]
            self._ranges = pooled_rows(pooling, as_array(self.frames), as_array(read_frames))
        self._readers = [
            PartReader(summands_of(part, read_frames, availability), dim, read_frames, held)
            for part, dim in zip(step.parts, step.dims, strict=True)
        ]
        self.sources = [source for reader in self._readers for source in reader.sources]

    def read(self, values: Mapping[str, Tensor], like: Tensor) -> list[Piece]:
        pieces = [reader.read(values, like) for reader in self._readers]
        return pieces or [Piece(like.new_zeros(len(self.frames), like.shape[1], 0))]

    def run(
        self, components: Mapping[str, Component[Any]], values: Mapping[str, Tensor], like: Tensor
    ) -> dict[str, Tensor]:
        return {self.step.value: self._compute(components, self.read(values, like), like)}

    def _compute(
        self, components: Mapping[str, Component[Any]], pieces: list[Piece], like: Tensor
    ) -> Tensor:
        action, node = self.step.action, self.step.node
        if action is Action.COPY:
            return join(pieces)
        if isinstance(node, DimRangeNode):
            return join(pieces).narrow(2, node.dim_offset, node.dim)
        component = components[cast(ComponentNode, node).component]
        if action is Action.ROWS:
            return component.forward_at(pieces, self.frames)
        slices = join(pieces)
        if action is Action.POOL:
            starts, ends = (as_tensor(rows, like.device) for rows in self._ranges)
            return component.forward_pooled(slices, starts, ends)
        if action is Action.SHARED:
            uses = torch.stack([selection.mask(like) for selection in self._slices])
            return component.forward_shared(slices, Overlap(uses, self._windows))
        if self._sweep:
            return component.forward_sweep(slices, *self._sweep)
        by_tap = slices.reshape(len(self.step.taps), -1, slices.shape[2])
        return component.forward_sweep(by_tap, 1, 1).reshape(len(self.frames), like.shape[1], -1)


def _sweep_frames(frames: Frames, taps: Sequence[int]) -> tuple[Frames, tuple[int, int] | None]:
    """The frames that a sweep reads, with its stride and dilation over them.

    Where no stride fits, each tap gets its own copy of the frames, one tap after another.
    """
    read = at_offsets(frames, taps)
    if isinstance(read, range) and isinstance(frames, range) and taps[-1] >= 0:
        stride = frames.step // read.step if len(frames) > 1 else 1
        return read, (stride, taps[1] // read.step if len(taps) > 1 else 1)
    return np.concatenate([as_array(frames) + tap for tap in taps]), None
