"""Which frames of each vertex can be computed from the input frames on offer.

This decides IfDefined and Failover, where a recurrence starts, and a network's context.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.config.descriptors import Choice, Part, Term
from nnetbuild.nnet.components.base import Pooling
from nnetbuild.nnet.frames import Frames, as_array, simplified
from nnetbuild.nnet.graph.wiring import Block, Vertex


class Summand(NamedTuple):
    """A term or a constant of a part, with a mask of the frames at which it counts.

    A mask of None stands for all frames.
    """

    value: Term | float
    where: Array | None = None


class Availability:
    """The frames that can be computed when the `timed_inputs` have only the frames `offered`.

    Other inputs exist at every frame. Frames are worked out over `window`, which reaches `margin`
    frames beyond those offered. Nothing changes further out.
    """

    def __init__(
        self, blocks: Sequence[Block], timed_inputs: Sequence[str], offered: range, margin: int
    ) -> None:
        self.window = range(offered.start - margin, offered.stop + margin)
        frames = as_array(self.window)
        is_offered = (frames >= offered.start) & (frames < offered.stop)
        self._masks: dict[str, Array] = dict.fromkeys(timed_inputs, is_offered)
        for block in blocks:
            vertices = [vertex for vertex in block.vertices if vertex.name not in timed_inputs]
            self._settle(vertices, frames, is_recurrent=block.is_recurrent)

    def _settle(self, vertices: Sequence[Vertex], frames: Array, *, is_recurrent: bool) -> None:
        """Find the masks of one block. In a recurrence, repeat until they stop growing."""
        for vertex in vertices:
            self._masks[vertex.name] = np.zeros(len(frames), bool)
        has_grown = True
        while has_grown:
            has_grown = False
            for vertex in vertices:
                mask = self._vertex_mask(vertex, frames)
                if is_recurrent and (mask != self._masks[vertex.name]).any():
                    has_grown = True
                self._masks[vertex.name] = mask

    def can_compute(self, name: str, frames: Array) -> Array:
        """Return, for each of `frames`, whether the named vertex can be computed there."""
        mask: Array = self._masks[name].take(frames - self.window.start, mode="clip")
        return mask

    def _vertex_mask(self, vertex: Vertex, frames: Array) -> Array:
        mask: Array
        if pooling := vertex.pooling:
            starts, ends = pooled_rows(pooling, frames, self._poolable_frames(vertex, pooling))
            mask = ends > starts
            if pooling.strict:
                mask &= frames % pooling.period == 0
            return mask
        mask = np.ones(len(frames), bool)
        for part in vertex.parts:
            mask &= self._part_mask(part, frames)
        return mask

    def _part_mask(self, part: Part, frames: Array) -> Array:
        mask = np.ones(len(frames), bool)
        for term in part.terms:
            if not term.pinned:  # A missing pinned frame is an error when the plan runs.
                mask &= self.can_compute(term.node, term.frame(frames))
        for choice in part.choices:
            if choice.kind == "IfDefined":
                continue
            by_option = np.stack([self._part_mask(option, frames) for option in choice.options])
            if choice.kind == "Switch":
                mask &= by_option[frames % len(by_option), np.arange(len(frames))]
            else:
                mask &= by_option.any(axis=0)
        return mask

    def summands(self, part: Part, frames: Array, where: Array | None = None) -> Iterator[Summand]:
        """Yield what a part adds up at `frames`, with each of its choices made.

        `where` masks the frames at which the part itself counts.
        """
        yield from plain_summands(part, where)
        for choice in part.choices:
            for option, is_chosen in zip(choice.options, self._chosen(choice, frames), strict=True):
                mask = is_chosen if where is None else is_chosen & where
                if mask.any():
                    yield from self.summands(option, frames, None if mask.all() else mask)

    def _chosen(self, choice: Choice, frames: Array) -> list[Array]:
        """Return for each option a mask of the frames at which it is the one taken."""
        if choice.kind == "Switch":
            count = len(choice.options)
            return [frames % count == index for index in range(count)]
        has_first = self._part_mask(choice.options[0], frames)
        return [has_first] if choice.kind == "IfDefined" else [has_first, ~has_first]

    def _poolable_frames(self, vertex: Vertex, pooling: Pooling) -> Array:
        """Return the frames of a pooling vertex's input that exist and lie on its grid."""
        frames = as_array(self.window)
        on_grid = (frames - pooling.offsets.start) % pooling.offsets.step == 0
        poolable: Array = frames[self._masks[vertex.pooled_source] & on_grid]
        return poolable

    def pooled_frames(self, vertex: Vertex, pooling: Pooling, frames: Frames) -> Frames:
        """Return the input frames that a pooling vertex reads to compute `frames`."""
        poolable = self._poolable_frames(vertex, pooling)
        starts, ends = pooled_rows(pooling, as_array(frames), poolable)
        # A row is read if more ranges have started by then than have ended.
        started = np.bincount(starts, minlength=len(poolable) + 1)
        ended = np.bincount(ends, minlength=len(poolable) + 1)
        open_ranges = np.cumsum(started - ended)[:-1]
        return simplified(poolable[open_ranges > 0])


def plain_summands(part: Part, where: Array | None = None) -> list[Summand]:
    """Return the terms of a part and its constant, if that is not zero, but not its choices."""
    summands = [Summand(term, where) for term in part.terms]
    if part.constant:
        summands.append(Summand(part.constant, where))
    return summands


def pooled_rows(pooling: Pooling, frames: Array, held: Array) -> tuple[Array, Array]:
    """Return `starts` and `ends` such that `frames[i]` pools `held[starts[i]:ends[i]]`.

    `held` is the sorted frames of the input.
    """
    anchors = frames // pooling.period * pooling.period
    starts = np.searchsorted(held, anchors + pooling.offsets[0])
    ends = np.searchsorted(held, anchors + pooling.offsets[-1], side="right")
    return starts, ends
