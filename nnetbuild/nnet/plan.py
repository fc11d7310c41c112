"""The plan: which frames each step computes for one request, and running it.

Exactly the frames that the outputs need are computed. That is a matter of correctness as well as
speed, because batch norm and the Fisher estimates see every row.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from nnetbuild.nnet.availability import Availability, pooled_rows
from nnetbuild.nnet.components.base import Component, Overlap
from nnetbuild.nnet.demand import needed_frames
from nnetbuild.nnet.frames import (
    Frames,
    Piece,
    Selection,
    as_array,
    as_tensor,
    at_offsets,
    join,
    shifted,
)
from nnetbuild.nnet.graph import Graph
from nnetbuild.nnet.lowering import Action, Step
from nnetbuild.nnet.lstm_cycle import LstmCycle, NotAnLstmError
from nnetbuild.nnet.nodes import ComponentNode, DimRangeNode, Node
from nnetbuild.nnet.reading import PartReader, summands_of
from nnetbuild.nnet.recurrence import Memory, Recurrence

Observer = Callable[[Node, Tensor], None]


class Plan:
    def __init__(
        self,
        graph: Graph,
        steps: Sequence[Step],
        outputs: Sequence[str],
        frames: range,
        offered: range,
        fusable: Mapping[str, Component[Any]] | None = None,
    ) -> None:
        """Compute `frames` of the outputs, where the input has the frames `offered`.

        Given the components as `fusable`, it runs each LSTM as one operation.
        """
        availability = graph.availability(offered) if graph.has_choices else None
        needed = needed_frames(graph, outputs, frames, availability)
        self.outputs = tuple(outputs)
        self.input_frames = {name: needed[name] for name in graph.inputs if name in needed}
        held = dict(self.input_frames)
        self.operations: list[Operation | Recurrence | LstmCycle] = []
        used = [step for step in steps if step.vertex.name in needed]
        for recurrence, group in groupby(used, lambda step: step.recurrence):
            if recurrence:
                members = list(group)
                cycle: Recurrence | LstmCycle | None = None
                if fusable:
                    others = (step for step in used if step.recurrence != recurrence)
                    read = {t.node for s in others for part in s.parts for t in part.all_terms()}
                    with suppress(NotAnLstmError):
                        cycle = LstmCycle(members, fusable, needed, held, availability, read)
                self.operations.append(cycle or Recurrence(members, needed, held, availability))
                held |= {step.value: needed[step.value] for step in members}
                continue
            for step in group:
                operation = Operation(step, needed[step.vertex.name], held, availability)
                self.operations.append(operation)
                held[step.value] = operation.frames

        last_readers = {name: op for op in self.operations for name in op.sources}
        self._releases: dict[object, list[str]] = {operation: [] for operation in self.operations}
        for name, reader in last_readers.items():
            self._releases[reader].append(name)
        for loop in self.operations:
            if isinstance(loop, Recurrence):
                loop.exported = set(last_readers)
        self._nodes = {step.value: step.node for step in steps if not step.vertex.is_gathered_input}

    def run(
        self,
        components: Mapping[str, Component[Any]],
        inputs: Mapping[str, Tensor],
        like: Tensor,
        observe: Observer | None = None,
        memory: Memory | None = None,
    ) -> dict[str, Tensor]:
        """All tensors are (frames, sequences, dim). Constants are made to match `like`."""
        values = dict(inputs)
        for operation in self.operations:
            if isinstance(operation, Recurrence):
                results = operation.run(components, values, like, memory)
            else:
                results = operation.run(components, values, like)
            values |= results
            for name, result in results.items():
                if observe and name in self._nodes:
                    observe(self._nodes[name], result)
            for name in self._releases[operation]:
                del values[name]
        return {name: values[name] for name in self.outputs}


class Operation:
    """A step outside any recurrence, with its frames fixed."""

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

    def run(
        self, components: Mapping[str, Component[Any]], values: Mapping[str, Tensor], like: Tensor
    ) -> dict[str, Tensor]:
        pieces = [reader.read(values, like) for reader in self._readers]
        pieces = pieces or [Piece(like.new_zeros(len(self.frames), like.shape[1], 0))]
        return {self.step.value: self._compute(components, pieces, like)}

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
