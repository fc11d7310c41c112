"""Minibatches of whole utterances, or of long pieces, with about the same length in each.

As with chunks, an epoch is a function of the seed and its number, and only a buffer of
utterances is in memory.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import pairwise
from typing import ClassVar

import numpy as np

from nnetbuild.data.chunks import NO_LABEL, Batch, Load, Span
from nnetbuild.data.ivectors import Track
from nnetbuild.data.masking import Masking
from nnetbuild.io.reader import Array

_BUFFER_FRAMES = 400_000
_LENGTH_NOISE = 0.05  # So that an utterance has other neighbours in each epoch.
_GROWTH = 1.05  # Between padded lengths. Each length needs a plan, so there must be few.


@dataclass(frozen=True)
class Bucketer:
    """Lengths and widths count output frames, of which there is one for `subsampling` frames."""

    lengths: Sequence[int]
    load: Load
    target: Callable[[int], Array]
    width: int  # A longer utterance is cut into equal pieces; 0 for never.
    context: tuple[int, int]
    batch_size: int
    masking: Masking = field(default_factory=Masking)
    subsampling: int = 1
    ivectors: Callable[[int], Track] | None = None
    extra_context: tuple[int, int] = (0, 0)
    shortest_first: bool = False  # In the first epoch.
    stride: ClassVar[int] = 1

    @cached_property
    def _pieces(self) -> Array:
        """Rows of (utterance, start, length)."""
        rows = []
        for index, length in enumerate(self.lengths):
            count = -(-length // (self.width or length))
            bounds = (length * number // count for number in range(count + 1))
            rows += [(index, start, end - start) for start, end in pairwise(bounds)]
        return np.array(rows)

    @property
    def batches_per_epoch(self) -> int:
        return -(-len(self._pieces) // self.batch_size)

    def epoch(self, seed: int, number: int, skip: int = 0) -> Iterator[Batch]:
        position = 0
        in_order = self.shortest_first and not number
        for buffer in self._buffers(np.random.default_rng([seed, number]), in_order):
            load = cache(self.load) if self.width else self.load
            for pieces in buffer:
                position += 1
                if position > skip:
                    random = np.random.default_rng([seed, number, position])
                    yield self._assemble(load, pieces.tolist(), random)

    def _buffers(self, random: np.random.Generator, in_order: bool) -> Iterator[list[Array]]:
        ranks = random.permutation(len(self.lengths))[self._pieces[:, 0]]
        pieces = self._pieces[np.argsort(ranks, kind="stable")]
        count = 1 if in_order else -(-sum(self.lengths) * self.subsampling // _BUFFER_FRAMES)
        size = -(-self.batches_per_epoch // count) * self.batch_size
        for own in np.split(pieces, range(size, len(pieces), size)):
            noisy = own[:, 2] * np.exp(_LENGTH_NOISE * random.standard_normal(len(own)))
            bounds = range(self.batch_size, len(own), self.batch_size)
            batches = np.split(own[np.argsort(noisy, kind="stable")], bounds)
            yield batches if in_order else [batches[n] for n in random.permutation(len(batches))]

    def _assemble(self, load: Load, pieces: list[list[int]], random: np.random.Generator) -> Batch:
        factor, longest = self.subsampling, max(length for *_, length in pieces)
        width = max(longest, math.ceil(_GROWTH ** math.ceil(math.log(longest, _GROWTH))))
        left, right = np.add(self.context, self.extra_context)
        read = np.arange(-left, (width - 1) * factor + 1 + right)
        # Each pass sees an utterance at another of its frame shifts.
        shifts = random.integers(factor, size=len(pieces)) - (factor - 1) // 2
        features, ivectors, total = [], [], 0
        labels = np.full((len(pieces), width), NO_LABEL)
        for row, (index, start, length) in enumerate(pieces):
            frames, own_labels = load(index)
            features.append(frames.take(start * factor + shifts[row] + read, axis=0, mode="clip"))
            if len(own_labels):
                labels[row, :length] = own_labels[start : start + length]
            end = min((start + length) * factor, len(frames))
            total += end - start * factor
            if self.ivectors:
                ivectors.append(self.ivectors(index).at((start * factor + end) // 2))
        vectors = np.stack(ivectors).astype(np.float32) if ivectors else None
        spans = tuple(Span(self.target(index), start, length) for index, start, length in pieces)
        batch = Batch(np.stack(features), labels, total, vectors, spans)
        self.masking.apply(batch.features, random)
        return batch
