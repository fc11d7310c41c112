"""Lists of frame numbers, and pieces of the time-major tensors that hold those frames.

A time-major tensor is (frames, sequences, dim). Evenly spaced frames, which nearly all are, stay
a `range`. That keeps planning cheap enough to do for every utterance.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnetbuild.arrays import Array
from nnetbuild.parallel.devices import uploaded
from nnetbuild.released import forwarder

__getattr__ = forwarder(__name__)  # Released pickles look for a retired class here.

Frames = range | Array


class Piece(NamedTuple):
    """Some frames of a time-major tensor. A component's input is pieces side by side."""

    source: Tensor
    frames: slice = slice(None)


def join(pieces: Sequence[Piece]) -> Tensor:
    """Return the pieces side by side, as one time-major tensor. A single piece is not copied."""
    whole = slice(None)
    views = [source if frames == whole else source[frames] for source, frames in pieces]
    return views[0] if len(views) == 1 else torch.cat(views, dim=-1)


class Taps(NamedTuple):
    """How a filter moves along `frames`: tap k of output t reads t * stride + k * dilation."""

    frames: Tensor
    stride: int
    dilation: int


def as_taps(pieces: Sequence[Piece]) -> Taps | None:
    """Return the pieces as the taps of a filter, if they are evenly spaced in one tensor."""
    source = pieces[0].source
    if len(pieces) < 2 or any(piece.source is not source for piece in pieces):
        return None
    runs = [range(len(source))[piece.frames] for piece in pieces]
    first, last = runs[0], runs[-1]
    dilation = runs[1].start - first.start
    is_even = all(run == shifted(first, tap * dilation) for tap, run in enumerate(runs))
    if not (first and is_even and dilation > 0 and first.step > 0):
        return None
    is_whole = first.start == 0 and last[-1] == len(source) - 1  # A slice's gradient is a copy.
    return Taps(source if is_whole else source[first.start : last[-1] + 1], first.step, dilation)


def zeros_outside(frames: range, shape: Sequence[int], like: Tensor) -> Tensor:
    """Return a new tensor that is zero except at `frames`, which the caller must fill."""
    if frames.step != 1:
        return like.new_zeros(shape)
    result = like.new_empty(shape)
    result[: frames.start].zero_()
    result[frames.stop :].zero_()
    return result


def as_array(frames: Frames) -> Array:
    """Return the frame numbers as an array of integers."""
    if isinstance(frames, range):
        return np.arange(frames.start, frames.stop, frames.step)
    return frames


def as_tensor(frames: Frames, device: torch.device) -> Tensor:
    """Return the frame numbers as an int64 tensor on `device`."""
    if isinstance(frames, range):
        return torch.arange(frames.start, frames.stop, frames.step, device=device)
    return uploaded(frames.astype(np.int64), device)


def simplified(frames: Array) -> Frames:
    """Return the frames as a range if they rise evenly, and otherwise as they are."""
    if not len(frames):
        return frames
    spacing = int(frames[1] - frames[0]) if len(frames) > 1 else 1
    if spacing > 0 and (len(frames) < 3 or (np.diff(frames) == spacing).all()):
        return range(int(frames[0]), int(frames[-1]) + 1, spacing)
    return frames


def shifted(frames: Frames, offset: int) -> Frames:
    """Return each frame plus `offset`."""
    if isinstance(frames, range):
        return range(frames.start + offset, frames.stop + offset, frames.step)
    return frames + offset


def union(lists: Sequence[Frames]) -> Frames:
    """Return the frames that are in any of the lists, sorted and each once."""
    runs = [frames for frames in lists if isinstance(frames, range)]
    runs.sort(key=lambda run: run.start)
    if len(runs) == len(lists) and all(_continues(run, later) for run, later in pairwise(runs)):
        return range(runs[0].start, max(run[-1] for run in runs) + 1, runs[0].step)
    return simplified(np.unique(np.concatenate([as_array(frames) for frames in lists])))


def _continues(run: range, later: range) -> bool:
    """Whether `later` lies on the grid of `run`, and leaves no gap after it."""
    with_next_frame = range(run.start, run[-1] + run.step + 1, run.step)
    return later.step == run.step and later.start in with_next_frame


def at_offsets(frames: Frames, offsets: Iterable[int]) -> Frames:
    """Return every sum of a frame and an offset, sorted and each once."""
    return union([shifted(frames, offset) for offset in offsets])
