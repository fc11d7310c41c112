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


class DeviceArray:
    """A small constant, copied to each device once."""

    def __init__(self, values: NDArray[np.generic]) -> None:
        self._values = values
        self._copies: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def on(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        if (device, dtype) not in self._copies:
            with torch.inference_mode(False):  # A later training step may reuse it.
                self._copies[device, dtype] = torch.tensor(self._values, dtype=dtype, device=device)
        return self._copies[device, dtype]


class Selection:
    """Picks `wanted` from a tensor that holds `available`: as a view wherever it can."""

    def __init__(self, available: Frames, wanted: Frames) -> None:
        positions = np.searchsorted(available, wanted)
        first, last, step = int(positions[0]), int(positions[-1]), spacing_of(positions)
        self._repeats = len(wanted) if (positions == first).all() else 1
        self._index: slice | DeviceArray
        if step == 1 and len(wanted) == len(available):
            self._index = slice(None)
        elif step or self._repeats > 1:
            self._index = slice(first, last + 1, step)
        else:
            self._index = DeviceArray(positions)

    def pick(self, source: Tensor) -> Piece:
        if isinstance(self._index, DeviceArray):
            picked = source.index_select(0, self._index.on(source.device, torch.int64))
            return Piece(picked, slice(None))
        if self._repeats > 1:
            return Piece(source[self._index].expand(self._repeats, -1, -1), slice(None))
        return Piece(source, self._index)
