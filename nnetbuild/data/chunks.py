"""Minibatches of chunks of one width, cut straight from the features.

Utterances are shuffled, then taken a buffer at a time, and each buffer's chunks are shuffled.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.batches import NO_LABEL, Batch, Batches, IvectorAt

_LoadAll = Callable[[int], tuple[Array, Array, IvectorAt | None]]


class _Chunk(NamedTuple):
    load: _LoadAll
    utterance: int
    start: int
    owned: range  # The frames that it answers for. Where chunks overlap, only one does.


class Chunker(Batches[_Chunk]):
    def _order(self, random: np.random.Generator, number: int) -> Iterator[_Chunk]:
        for buffer in self._buffers(self._shuffled_utterances(random).tolist()):
            load = cache(self._load)  # Freed with the buffer's last chunk.
            chunks = [chunk for index in buffer for chunk in self._cut(load, index, random)]
            yield from (chunks[position] for position in random.permutation(len(chunks)))

    def _load(self, index: int) -> tuple[Array, Array, IvectorAt | None]:
        return *self.load(index), self.ivectors(index) if self.ivectors else None

    def _buffers(self, order: list[int]) -> Iterator[list[int]]:
        """Of equal size, so that the last is not too small to be well mixed."""
        ends = np.cumsum([self.lengths[index] for index in order])
        count = self._buffer_count
        bounds = np.searchsorted(ends, np.arange(1, count) * ends[-1] / count)
        return (buffer.tolist() for buffer in np.split(np.array(order), bounds))

    def _cut(self, load: _LoadAll, index: int, random: np.random.Generator) -> Iterator[_Chunk]:
        length, width = self.lengths[index], self.width
        shift = int(random.integers(-length % width + 1))
        for start in range(-shift, length, width):
            owned = range(max(start, 0), min(start + width, length))
            inside = max(0, min(start, length - width))
            yield _Chunk(load, index, inside + int(random.integers(self.stride)), owned)

    def _assemble(self, chunks: list[_Chunk], rows: slice, random: np.random.Generator) -> Batch:
        labelled = np.arange(0, self.width, self.stride)
        factor = self.subsampling
        left, right = np.add(self.context, self.extra_context)
        read = np.arange(-left, labelled[-1] * factor + 1 + right)
        features, labels, ivectors, total = [], [], [], 0
        for load, index, start, owned in chunks[rows]:
            all_features, all_labels, ivector_at = load(index)
            features.append(all_features.take(start * factor + read, axis=0, mode="clip"))
            frames = start + labelled
            is_owned = (frames >= owned.start) & (frames < owned.stop)
            labels.append(np.where(is_owned, all_labels.take(frames, mode="clip"), NO_LABEL))
            total += min(owned.stop * factor, len(all_features)) - owned.start * factor
            if ivector_at:
                end = min((start + self.width) * factor, len(all_features))
                ivectors.append(ivector_at((start * factor + end) // 2))
        vectors = np.stack(ivectors).astype(np.float32) if ivectors else None
        return Batch(np.stack(features), np.stack(labels).astype(np.int64), total, vectors)
