"""The pieces that join each frame to its neighbours, and project the result."""

from dataclasses import dataclass

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.features.pieces import NOTHING, Piece
from nnetbuild.settings import setting


@dataclass(frozen=True, kw_only=True)
class SpliceOptions:
    """The options of splice_opts and splice.conf."""

    left_context: int = setting(4, "Earlier frames", at_least=0, at_most=1000)
    right_context: int = setting(4, "Later frames", at_least=0, at_most=1000)

    @property
    def width(self) -> int:
        """The number of frames that are joined."""
        return self.left_context + 1 + self.right_context


class Splice(Piece):
    """Turns (frames, dim) into (frames, width * dim). The first and last frames pad the ends."""

    def __init__(self, options: SpliceOptions) -> None:
        self._options = options
        self._context: Array | None = None  # The frames that later output still needs.

    def accept(self, block: Array) -> Array:
        if not len(block):
            return NOTHING
        if self._context is None:
            self._context = np.repeat(block[:1], self._options.left_context, axis=0)
        frames = np.concatenate([self._context, block])
        width = self._options.width
        num_complete = max(len(frames) - width + 1, 0)
        self._context = frames[num_complete:].copy()
        return np.hstack([frames[offset : offset + num_complete] for offset in range(width)])

    def finish(self) -> Array:
        if self._context is None:
            return NOTHING
        return self.accept(np.repeat(self._context[-1:], self._options.right_context, axis=0))


class Transform(Piece):
    """Multiplies frames by one of Kaldi's matrices, such as an LDA or a PCA, in its precision.

    The matrix is (output dim, dim), or has one more column, which is added.
    """

    def __init__(self, matrix: Array) -> None:
        self._matrix = matrix

    def accept(self, block: Array) -> Array:
        dim = block.shape[1]
        transformed: Array = block @ self._matrix[:, :dim].T
        if self._matrix.shape[1] > dim:
            transformed += self._matrix[:, dim]
        return transformed
