"""Carrying the state of recurrences from one piece of a long input to the next."""

import torch
from torch import Tensor

from nnetbuild.nnet.frames import Frames, as_array


class Memory:
    """What the recurrences of one piece of a long input hand on to those of the next.

    Each piece starts `piece_frames` after the last, and numbers its frames from there. It also
    recomputes some frames before 0. There, its values are replaced by the true ones.
    """

    def __init__(self, piece_frames: int) -> None:
        self._piece_frames = piece_frames
        # Rows of shape (sequences, dim), by the name of their value and their frame.
        self._inherited: dict[tuple[str, int], Tensor] = {}
        self._for_next_piece: dict[tuple[str, int], Tensor] = {}

    def exchange(self, name: str, frames: Frames, rows: Tensor) -> Tensor:
        """Return `rows`, (frames, sequences, dim), with any that the last piece had replaced.

        Those in the second half of this piece are kept for the next.
        """
        times = as_array(frames).tolist()
        if any((name, t) in self._inherited for t in times):
            computed = zip(times, rows, strict=True)
            rows = torch.stack([self._inherited.get((name, t), row) for t, row in computed])
        for index, t in enumerate(times):
            if 2 * t >= self._piece_frames:
                self._for_next_piece[name, t - self._piece_frames] = rows[index]
        return rows

    def advance(self) -> None:
        """Move on to the next piece."""
        self._inherited = self._for_next_piece
        self._for_next_piece = {}
