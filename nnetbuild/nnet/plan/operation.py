"""One instruction outside any recurrence, with its frames fixed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from nnetbuild.nnet.components.base import Component, Overlap
from nnetbuild.nnet.frames import (
    Frames,
    Piece,
    as_array,
    as_tensor,
    at_offsets,
    join,
    shifted,
)
from nnetbuild.nnet.graph.availability import Availability, pooled_rows
from nnetbuild.nnet.graph.nodes import ComponentNode, ComponentsByName, DimRangeNode
from nnetbuild.nnet.plan.lowering import Action, Instruction
from nnetbuild.nnet.plan.reading import PartReader, sources_of, summands_of
from nnetbuild.nnet.plan.selection import Selection


class Runnable(Protocol):
    """What a plan is a list of: an operation, or several instructions that run as one."""

    sources: list[str]  # The values that it reads, once for each time that it does.

    def run(
        self, components: ComponentsByName, values: Mapping[str, Tensor], like: Tensor
    ) -> dict[str, Tensor]:
        """Return the values that it computes, by name. Each is (frames, sequences, dim)."""


class _Strides(NamedTuple):
    """How a filter moves over the frames that were read for it."""

    stride: int
    dilation: int


class Operation:
    """Computes an instruction's value at `frames`: those that make up `node_frames` of its node."""

    def __init__(
        self,
        instruction: Instruction,
        node_frames: Frames,
        held: Mapping[str, Frames],
        availability: Availability | None,
    ) -> None:
        self.instruction = instruction
        self.frames = at_offsets(node_frames, instruction.window)
        input_frames = self.frames
        if instruction.action is Action.SWEEP:
            input_frames, self._strides = _sweep_input(self.frames, instruction.taps)
        elif instruction.action is Action.SHARED:
            self._num_windows = len(node_frames)
            self._window_slices = [
                Selection(self.frames, shifted(node_frames, offset))
                for offset in instruction.window
            ]
        elif pooling := instruction.vertex.pooling:
            input_frames = held[instruction.vertex.pooled_source]
            self._pooled_rows = pooled_rows(pooling, as_array(self.frames), as_array(input_frames))
        self._readers = [
            PartReader(summands_of(part, input_frames, availability), dim, input_frames, held)
            for part, dim in zip(instruction.parts, instruction.dims, strict=True)
        ]
        self.sources = sources_of(self._readers)

    def read(self, values: Mapping[str, Tensor], like: Tensor) -> list[Piece]:
        """Return the input, a piece for each part. With no parts, it is one piece of no columns."""
        pieces = [reader.read(values, like) for reader in self._readers]
        return pieces or [Piece(like.new_zeros(len(self.frames), like.shape[1], 0))]

    def run(
        self, components: ComponentsByName, values: Mapping[str, Tensor], like: Tensor
    ) -> dict[str, Tensor]:
        """Return the instruction's one value, (frames, sequences, dim), under its name."""
        return {self.instruction.value: self._compute(components, self.read(values, like), like)}

    def _compute(self, components: ComponentsByName, pieces: list[Piece], like: Tensor) -> Tensor:
        action = self.instruction.action
        node = self.instruction.node
        if action is Action.COPY:
            return join(pieces)
        if isinstance(node, DimRangeNode):
            return join(pieces).narrow(2, node.dim_offset, node.dim)
        component = components[cast(ComponentNode, node).component]
        if action is Action.ROWS:
            return component.forward_at(pieces, self.frames)
        inputs = join(pieces)
        if action is Action.POOL:
            starts, ends = (as_tensor(rows, like.device) for rows in self._pooled_rows)
            return cast(Tensor, component(inputs, starts, ends))
        if action is Action.SHARED:
            uses = torch.stack([selection.mask(like) for selection in self._window_slices])
            return component.forward_shared(inputs, Overlap(uses, self._num_windows))
        return self._sweep(component, inputs)

    def _sweep(self, component: Component[Any], slices: Tensor) -> Tensor:
        if self._strides:
            return component.forward_sweep(slices, self._strides.stride, self._strides.dilation)
        # Each frame of each sequence becomes a sequence as long as the filter.
        _, num_sequences, dim = slices.shape
        by_tap = slices.reshape(len(self.instruction.taps), -1, dim)
        return component.forward_sweep(by_tap, 1, 1).reshape(len(self.frames), num_sequences, -1)


def _sweep_input(frames: Frames, taps: Sequence[int]) -> tuple[Frames, _Strides | None]:
    """Return the frames that a filter reads to compute `frames`, and how it moves over them.

    Where no stride fits, each tap gets a copy of the frames, one tap after another.
    """
    input_frames = at_offsets(frames, taps)
    if isinstance(input_frames, range) and isinstance(frames, range) and taps[-1] >= 0:
        stride = frames.step // input_frames.step if len(frames) > 1 else 1
        dilation = taps[1] // input_frames.step if len(taps) > 1 else 1
        return input_frames, _Strides(stride, dilation)
    return np.concatenate([as_array(frames) + tap for tap in taps]), None
