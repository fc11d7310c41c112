"""Lists of frames, and how to pick one out of another.

Evenly spaced frames, which nearly all are, stay a `range`. That keeps planning cheap enough to
do for every utterance.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnetbuild.arrays import Array
from nnetbuild.config.descriptors import Term

Frames = range | Array


class Piece(NamedTuple):
    """Some frames of a time-major tensor. A component's input is pieces side by side."""

    source: Tensor
    frames: slice = slice(None)


def join(pieces: Sequence[Piece]) -> Tensor:
    whole = slice(None)
    views = [source if frames == whole else source[frames] for source, frames in pieces]
    return views[0] if len(views) == 1 else torch.cat(views, dim=-1)


def zeros_outside(frames: range, shape: Sequence[int], like: Tensor) -> Tensor:
    """A new tensor, whose `frames` the caller must fill."""
    if frames.step != 1:
        return like.new_zeros(shape)
    result = like.new_empty(shape)
    for edge in (result[: frames.start], result[frames.stop :]):
        edge.zero_()
    return result


def as_array(frames: Frames) -> Array:
    return (
        np.arange(frames.start, frames.stop, frames.step) if isinstance(frames, range) else frames
    )


def as_tensor(frames: Frames, device: torch.device) -> Tensor:
    if isinstance(frames, range):
        return torch.arange(frames.start, frames.stop, frames.step, device=device)
    return torch.tensor(frames, dtype=torch.int64, device=device)


def simplified(frames: Array) -> Frames:
    """A range, if the frames rise evenly."""
    step = int(frames[1] - frames[0]) if len(frames) > 1 else 1
    if len(frames) and step > 0 and (len(frames) < 3 or (np.diff(frames) == step).all()):
        return range(int(frames[0]), int(frames[-1]) + 1, step)
    return frames


def shifted(frames: Frames, offset: int) -> Frames:
    if isinstance(frames, range):
        return range(frames.start + offset, frames.stop + offset, frames.step)
    return frames + offset


def read_by(term: Term, frames: Frames) -> Frames:
    """The frame of the term's node for each of `frames`."""
    if term.pinned or term.rounds:
        return simplified(term.frame(as_array(frames)))
    return shifted(frames, term.offset)


def union(lists: Sequence[Frames]) -> Frames:
    """Sorted, with each frame once."""
    runs = sorted((run for run in lists if isinstance(run, range)), key=lambda run: run.start)
    if len(runs) == len(lists) and all(
        run.step == later.step and later.start in range(run.start, run[-1] + run.step + 1, run.step)
        for run, later in pairwise(runs)
    ):
        return range(runs[0].start, max(run[-1] for run in runs) + 1, runs[0].step)
    return simplified(np.unique(np.concatenate([as_array(frames) for frames in lists])))


def at_offsets(frames: Frames, offsets: Iterable[int]) -> Frames:
    return union([shifted(frames, offset) for offset in offsets])


class Selection:
    """Picks `wanted` from a tensor that holds `available`, which is sorted: as a view if it can."""

    def __init__(self, available: Frames, wanted: Frames) -> None:
        self._available = len(available)
        if isinstance(available, range) and isinstance(wanted, range):
            first, last = available.index(wanted[0]), available.index(wanted[-1])
            positions: Frames = range(first, last + 1, max(1, wanted.step // available.step))
        else:
            positions = simplified(np.searchsorted(as_array(available), as_array(wanted)))
        self._repeats = 1
        if not isinstance(positions, range) and (positions == positions[0]).all():
            self._repeats, positions = len(positions), range(positions[0], positions[0] + 1)
        self._positions = positions
        self._slice = None
        if isinstance(positions, range):
            is_whole = len(positions) == len(available)
            self._slice = (
                slice(None) if is_whole else slice(positions.start, positions.stop, positions.step)
            )
        self._uploaded: dict[torch.device, Tensor] = {}

    def _index(self, device: torch.device) -> Tensor:
        if device not in self._uploaded:
            with torch.inference_mode(False):  # A later training step may reuse it.
                self._uploaded[device] = as_tensor(self._positions, device)
        return self._uploaded[device]

    def pick(self, source: Tensor) -> Piece:
        if self._slice is None:
            return Piece(source.index_select(0, self._index(source.device)))
        if self._repeats > 1:
            return Piece(source[self._slice].expand(self._repeats, -1, -1))
        return Piece(source, self._slice)

    def spread(self, picked: Tensor) -> Tensor:
        """The reverse: the wanted frames in their places, and zeros in the others."""
        whole = picked.new_zeros(self._available, *picked.shape[1:])
        if self._slice is None:
            return whole.index_copy_(0, self._index(picked.device), picked)
        whole[self._slice] = picked
        return whole

    def mask(self, like: Tensor) -> Tensor:
        return self.spread(like.new_ones(len(self._positions)))
