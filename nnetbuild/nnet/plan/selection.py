"""Picking some frames out of a time-major tensor."""

import numpy as np
import torch
from torch import Tensor

from nnetbuild.nnet.frames import Frames, Piece, as_array, as_tensor, simplified


class Selection:
    """Picks the frames `wanted` from a tensor that holds the sorted frames `available`.

    The result is a view if they are evenly spaced in the tensor, or all the same frame.
    """

    def __init__(self, available: Frames, wanted: Frames) -> None:
        self._num_available = len(available)
        self._positions = _positions_among(available, wanted)
        self._repeats = 1
        if not isinstance(self._positions, range):
            first = self._positions[0]
            if (self._positions == first).all():
                self._repeats = len(self._positions)
                self._positions = range(first, first + 1)
        self._slice = _as_slice(self._positions, len(available))
        self._index_by_device: dict[torch.device, Tensor] = {}

    def pick(self, source: Tensor) -> Piece:
        """Return the wanted frames of `source`, which is (available frames, sequences, dim)."""
        if self._slice is None:
            return Piece(source.index_select(0, self._index(source.device)))
        if self._repeats > 1:
            return Piece(source[self._slice].expand(self._repeats, -1, -1))
        return Piece(source, self._slice)

    def spread(self, picked: Tensor) -> Tensor:
        """Undo `pick`: return the wanted frames in their places, and zeros in the others."""
        whole = picked.new_zeros(self._num_available, *picked.shape[1:])
        if self._slice is None:
            return whole.index_copy_(0, self._index(picked.device), picked)
        whole[self._slice] = picked
        return whole

    def mask(self, like: Tensor) -> Tensor:
        """Return a vector over the available frames, with 1 for those wanted and 0 elsewhere."""
        return self.spread(like.new_ones(len(self._positions)))

    def _index(self, device: torch.device) -> Tensor:
        if device not in self._index_by_device:
            with torch.inference_mode(False):  # A later training step may reuse it.
                self._index_by_device[device] = as_tensor(self._positions, device)
        return self._index_by_device[device]


def _positions_among(available: Frames, wanted: Frames) -> Frames:
    if isinstance(available, range) and isinstance(wanted, range):
        first = available.index(wanted[0])
        last = available.index(wanted[-1])
        return range(first, last + 1, max(1, wanted.step // available.step))
    return simplified(np.searchsorted(as_array(available), as_array(wanted)))


def _as_slice(positions: Frames, length: int) -> slice | None:
    """Return the slice that takes `positions` out of `length` frames, if there is one."""
    if not isinstance(positions, range):
        return None
    if len(positions) == length:
        return slice(None)
    return slice(positions.start, positions.stop, positions.step)
