"""Which frames of each node can be computed from the input frames on offer.

This decides IfDefined and Failover, where a recurrence starts, and a network's context.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.config.descriptors import Part, Term
from nnetbuild.nnet.components.base import Pooling
from nnetbuild.nnet.graph.frames import Frames, as_array, simplified
from nnetbuild.nnet.graph.wiring import Block, Vertex


class Summand(NamedTuple):
    """A term or a constant of a part, with the frames at which it counts; None stands for all."""

    value: Term | float
    where: Array | None = None


class Availability:
    def __init__(
        self, blocks: Sequence[Block], timed_inputs: Sequence[str], offered: range, margin: int
    ) -> None:
        """Other inputs exist at every frame. Nothing changes beyond `margin` frames outside."""
        self.window = range(offered.start - margin, offered.stop + margin)
        frames = as_array(self.window)
        self.masks = dict.fromkeys(
            timed_inputs, (frames >= offered.start) & (frames < offered.stop)
        )
        for block in blocks:
            vertices = [vertex for vertex in block.vertices if vertex.name not in timed_inputs]
            self.masks |= {vertex.name: np.zeros(len(frames), bool) for vertex in vertices}
            changed = True
            while changed:  # Only Failover in a recurrence takes more than one round.
                changed = False
                for vertex in vertices:
                    mask = self._vertex(vertex, frames)
                    changed |= block.is_recurrent and bool((mask != self.masks[vertex.name]).any())
                    self.masks[vertex.name] = mask

    def of(self, name: str, frames: Array) -> Array:
        found: Array = self.masks[name].take(frames - self.window.start, mode="clip")
        return found

    def _vertex(self, vertex: Vertex, frames: Array) -> Array:
        if pooling := vertex.pooling:
            starts, ends = pooled_rows(pooling, frames, self._poolable(vertex, pooling))
            found: Array = (ends > starts) & ((frames % pooling.period == 0) | (not pooling.strict))
            return found
        mask = np.ones(len(frames), bool)
        for part in vertex.parts:
            mask &= self._part(part, frames)
        return mask

    def _part(self, part: Part, frames: Array) -> Array:
        mask = np.ones(len(frames), bool)
        for term in part.terms:
            if not term.pinned:  # A missing pinned frame is an error when the plan runs.
                mask &= self.of(term.node, term.frame(frames))
        for choice in part.choices:
            if choice.kind != "IfDefined":
                options = np.stack([self._part(option, frames) for option in choice.options])
                if choice.kind == "Switch":
                    mask &= options[frames % len(options), np.arange(len(frames))]
                else:
                    mask &= options.any(axis=0)
        return mask

    def summands(self, part: Part, frames: Array, where: Array | None = None) -> Iterator[Summand]:
        yield from plain_summands(part, where)
        for choice in part.choices:
            if choice.kind == "Switch":
                count = len(choice.options)
                chosen = [frames % count == index for index in range(count)]
            else:
                first = self._part(choice.options[0], frames)
                chosen = [first, ~first]
            for option, mask in zip(choice.options, chosen, strict=False):
                mask = mask if where is None else mask & where
                if mask.any():
                    yield from self.summands(option, frames, None if mask.all() else mask)

    def _poolable(self, vertex: Vertex, pooling: Pooling) -> Array:
        frames = as_array(self.window)
        on_grid = (frames - pooling.offsets.start) % pooling.offsets.step == 0
        poolable: Array = frames[self.masks[next(vertex.terms()).node] & on_grid]
        return poolable

    def pooled_frames(self, vertex: Vertex, pooling: Pooling, frames: Frames) -> Frames:
        """The input frames that a pooling vertex reads for `frames`."""
        poolable = self._poolable(vertex, pooling)
        starts, ends = pooled_rows(pooling, as_array(frames), poolable)
        size = len(poolable) + 1
        open_ranges = np.cumsum(
            np.bincount(starts, minlength=size) - np.bincount(ends, minlength=size)
        )
        return simplified(poolable[open_ranges[:-1] > 0])


def plain_summands(part: Part, where: Array | None = None) -> list[Summand]:
    values: list[Term | float] = [*part.terms, *([part.constant] if part.constant else [])]
    return [Summand(value, where) for value in values]


def pooled_rows(pooling: Pooling, frames: Array, held: Array) -> tuple[Array, Array]:
    """For each of `frames`, the start and end among the sorted frames `held` of what it pools."""
    anchors = frames // pooling.period * pooling.period
    first, last = pooling.offsets[0], pooling.offsets[-1]
    return np.searchsorted(held, anchors + first), np.searchsorted(held, anchors + last, "right")
