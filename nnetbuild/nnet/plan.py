"""The plan: which frames each step computes for one request, and running it.

Exactly the frames that the outputs need are computed. That is a matter of correctness as well as
speed, because batch norm and the Fisher estimates see every row.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from nnetbuild.config.descriptors import Part, Term
from nnetbuild.nnet.components.base import Component, Overlap, Piece, join
from nnetbuild.nnet.frames import Frames, Selection, at_offsets, spacing_of, union
from nnetbuild.nnet.graph import Graph
from nnetbuild.nnet.lowering import Action, Step
from nnetbuild.nnet.nodes import ComponentNode, DimRangeNode, Node

Observer = Callable[[Node, Tensor], None]


def needed_frames(graph: Graph, outputs: Sequence[str], frames: Frames) -> dict[str, Frames]:
    """By node. Those that no output depends on are left out."""
    requests: dict[str, list[Frames]] = defaultdict(list, {name: [frames] for name in outputs})
    needed = {}
    for node in reversed(graph.order):
        if node.name in requests:
            needed[node.name] = own = union(requests[node.name])
            for term in node.input.terms():
                requests[term.node].append(_source_frames(term, own[:1] if term.pinned else own))
    return needed


def _source_frames(term: Term, frames: Frames) -> Frames:
    return np.full_like(frames, term.offset) if term.pinned else frames + term.offset


class Plan:
    def __init__(
        self, graph: Graph, steps: Sequence[Step], outputs: Sequence[str], frames: Frames
    ) -> None:
        needed = needed_frames(graph, outputs, frames)
        self.outputs = tuple(outputs)
        self.input_frames = {name: needed[name] for name in graph.inputs if name in needed}
        held = dict(self.input_frames)
        self.operations = []
        for step in steps:
            if step.node.name in needed:
                operation = _Operation(step, needed[step.node.name], held)
                held[step.value] = operation.frames
                self.operations.append(operation)
        last_readers = {
            term.node: operation
            for operation in self.operations
            for part in operation.step.parts
            for term in part.terms
        }
        for value, operation in last_readers.items():
            operation.releases.append(value)

    def run(
        self,
        components: Mapping[str, Component[Any]],
        inputs: Mapping[str, Tensor],
        like: Tensor,
        observe: Observer | None = None,
    ) -> dict[str, Tensor]:
        """All tensors are (frames, sequences, dim). Constants are made to match `like`."""
        values = dict(inputs)
        for operation in self.operations:
            step = operation.step
            values[step.value] = operation.run(components, values, like)
            if observe:
                observe(step.node, values[step.value])
            for name in operation.releases:
                del values[name]
        return {name: values[name] for name in self.outputs}


class _PartReader:
    def __init__(self, part: Part, frames: Frames, held: Mapping[str, Frames]) -> None:
        self._part = part
        self._length = len(frames)
        self._selections = [
            Selection(held[term.node], _source_frames(term, frames)) for term in part.terms
        ]

    def read(self, values: Mapping[str, Tensor], like: Tensor) -> Piece:
        part = self._part
        pieces = [
            selection.pick(values[term.node])
            for term, selection in zip(part.terms, self._selections, strict=True)
        ]
        if not pieces:
            shape = (self._length, like.shape[1], part.constant_dim)
            return Piece(like.new_full(shape, part.constant), slice(None))
        if len(pieces) == 1 and part.terms[0].scale == 1 and not part.constant:
            return pieces[0]
        total = join(pieces[:1])
        if part.terms[0].scale != 1:
            total = total * part.terms[0].scale
        for term, piece in zip(part.terms[1:], pieces[1:], strict=True):
            total = torch.add(total, join([piece]), alpha=term.scale)
        return Piece(total + part.constant if part.constant else total, slice(None))


class _Operation:
    """A step, with its frames fixed."""

    def __init__(self, step: Step, node_frames: Frames, held: Mapping[str, Frames]) -> None:
        self.step = step
        self.releases: list[str] = []
        self.frames = at_offsets(node_frames, step.window)
        read_frames = self.frames
        if step.action is Action.SWEEP:
            read_frames, self._sweep = _sweep_frames(self.frames, step.taps)
        elif step.action is Action.SHARED:
            self._slices = [Selection(self.frames, node_frames + offset) for offset in step.window]
            self._windows = len(node_frames)
        self._readers = [_PartReader(part, read_frames, held) for part in step.parts]

    def run(
        self, components: Mapping[str, Component[Any]], values: Mapping[str, Tensor], like: Tensor
    ) -> Tensor:
        action, node = self.step.action, self.step.node
        pieces = [reader.read(values, like) for reader in self._readers]
        if action is Action.COPY:
            return join(pieces)
        if isinstance(node, DimRangeNode):
            return join(pieces).narrow(2, node.dim_offset, node.dim)
        component = components[cast(ComponentNode, node).component]
        if action is Action.ROWS:
            return component.forward_pieces(pieces)
        slices = join(pieces)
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
    grid, step = spacing_of(read), spacing_of(frames)
    if grid and step and taps[-1] >= 0:
        stride = step // grid if len(frames) > 1 else 1
        return read, (stride, taps[1] // grid if len(taps) > 1 else 1)
    return np.concatenate([frames + tap for tap in taps]), None
