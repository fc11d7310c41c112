"""The pieces that a feature pipeline is made of, and how they are joined."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from nnetbuild.arrays import Array

NOTHING = np.zeros(0, np.float32)


class Piece(ABC):
    """A computation along time, for one utterance, that is given its input a block at a time.

    Time is the first axis: a block is (samples,) or (frames, dim). A piece keeps whatever it needs
    of earlier blocks, so that its output is the same however the input is cut up. It never changes
    a block. When it has no output yet, it returns an array of length 0, of any shape.
    """

    @abstractmethod
    def accept(self, block: Array) -> Array:
        """Take the next block of input, and return the output that it completes."""

    def finish(self) -> Array:
        """Return the output that was waiting for more input, of which there will be none."""
        return NOTHING

    def run(self, values: Array) -> Array:
        """Return the whole output, when `values` is the whole input."""
        return joined([self.accept(values), self.finish()])


class Series(Piece):
    """Pieces that each feed the next. None of them is given an empty block."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces

    def accept(self, block: Array) -> Array:
        for piece in self._pieces:
            if len(block):
                block = piece.accept(block)
        return block

    def finish(self) -> Array:
        remainder = NOTHING
        for piece in self._pieces:
            remainder = piece.run(remainder) if len(remainder) else piece.finish()
        return remainder


class SideBySide(Piece):
    """Pieces that take the same input, and whose frames are joined. The fewest frames count."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        self._waiting = [NOTHING] * len(pieces)

    def accept(self, block: Array) -> Array:
        return self._whole_frames([piece.accept(block) for piece in self._pieces])

    def finish(self) -> Array:
        return self._whole_frames([piece.finish() for piece in self._pieces])

    def _whole_frames(self, outputs: Sequence[Array]) -> Array:
        columns = [joined(pair) for pair in zip(self._waiting, outputs, strict=True)]
        count = min(map(len, columns))
        self._waiting = [frames[count:] for frames in columns]
        return np.hstack([frames[:count] for frames in columns]) if count else NOTHING


def joined(blocks: Iterable[Array]) -> Array:
    """Join blocks along time. A single one that is not empty is returned without a copy."""
    filled = [block for block in blocks if len(block)]
    if len(filled) > 1:
        return np.concatenate(filled)
    return filled[0] if filled else NOTHING
