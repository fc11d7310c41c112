"""Sets of frames, as sorted arrays, and how to pick one set out of another."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnetbuild.nnet.components.base import Piece

Frames = NDArray[np.int64]


def union(sets: Sequence[Frames]) -> Frames:
    return sets[0] if len(sets) == 1 else np.unique(np.concatenate(sets))


def at_offsets(frames: Frames, offsets: Iterable[int]) -> Frames:
    return union([frames + offset for offset in offsets])


def spacing_of(frames: Frames) -> int | None:
    """The step of a rising, evenly spaced set. A single frame has step 1."""
    if len(frames) == 1:
        return 1
    steps = np.diff(frames)
    return int(steps[0]) if steps[0] > 0 and (steps == steps[0]).all() else None


class Selection:
    """Picks `wanted` from a tensor that holds `available`: as a view wherever it can."""

    def __init__(self, available: Frames, wanted: Frames) -> None:
        positions = np.searchsorted(available, wanted)
        first, last, step = int(positions[0]), int(positions[-1]), spacing_of(positions)
        self._repeats = len(wanted) if (positions == first).all() else 1
        self._available = len(available)
        self._uploaded: dict[torch.device, Tensor] = {}
        self._index: slice | Frames
        if step == 1 and len(wanted) == len(available):
            self._index = slice(None)
        elif step or self._repeats > 1:
            self._index = slice(first, last + 1, step)
        else:
            self._index = positions

    def mask(self, like: Tensor) -> Tensor:
        """1 for each available frame that is wanted, and 0 for the others."""
        mask = like.new_zeros(self._available)
        if isinstance(self._index, slice):
            mask[self._index].fill_(1)
            return mask
        return mask.index_fill_(0, self._positions_on(like.device), 1)

    def _positions_on(self, device: torch.device) -> Tensor:
        if device not in self._uploaded:
            with torch.inference_mode(False):  # A later training step may reuse it.
                self._uploaded[device] = torch.tensor(self._index, device=device)
        return self._uploaded[device]

    def pick(self, source: Tensor) -> Piece:
        if not isinstance(self._index, slice):
            return Piece(source.index_select(0, self._positions_on(source.device)), slice(None))
        if self._repeats > 1:
            return Piece(source[self._index].expand(self._repeats, -1, -1), slice(None))
        return Piece(source, self._index)
