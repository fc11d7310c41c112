"""Minibatches of chunks, cut straight from the features.

An epoch is a function of the seed and its number alone, so a position in the data is just a count
of minibatches. Utterances are shuffled, then taken a buffer at a time, and each buffer's chunks
are shuffled. Only the buffer is in memory.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from nnetbuild.data.ivectors import Track
from nnetbuild.data.masking import Masking
from nnetbuild.io.reader import Array

NO_LABEL = -1
_BUFFER_FRAMES = 400_000

Load = Callable[[int], tuple[Array, Array]]  # An utterance's features and labels, by its index.
_LoadAll = Callable[[int], tuple[Array, Array, Track | None]]


class Span(NamedTuple):
    """Output frames of an utterance, with the whole utterance's target."""

    target: Array
    start: int
    length: int


class Batch(NamedTuple):
    features: Array  # (chunks, frames with context, dim)
    labels: Array  # (chunks, labelled frames)
    frames: int
    ivectors: Array | None = None  # (chunks, dim)
    spans: tuple[Span, ...] = ()  # For an objective over sequences.


class _Chunk(NamedTuple):
    load: _LoadAll
    utterance: int
    start: int
    owned: range  # The frames that it answers for. Where chunks overlap, only one does.


@dataclass(frozen=True)
class Chunker:
    """Lengths, widths and strides count labels, of which there is one for `subsampling` frames."""

    lengths: Sequence[int]
    load: Load
    width: int
    stride: int  # Label every nth frame of a chunk, from a random first one.
    context: tuple[int, int]
    batch_size: int
    masking: Masking = field(default_factory=Masking)
    subsampling: int = 1
    ivectors: Callable[[int], Track] | None = None
    extra_context: tuple[int, int] = (0, 0)

    @property
    def batches_per_epoch(self) -> int:
        chunks = sum(-(-length // self.width) for length in self.lengths)
        return -(-chunks // self.batch_size)

    def epoch(self, seed: int, number: int, skip: int = 0) -> Iterator[Batch]:
        chunks = self._chunks(np.random.default_rng([seed, number]))
        chunks = islice(chunks, skip * self.batch_size, None)
        for position in range(skip, self.batches_per_epoch):
            batch = self._assemble(list(islice(chunks, self.batch_size)))
            self.masking.apply(batch.features, np.random.default_rng([seed, number, position + 1]))
            yield batch

    def _chunks(self, random: np.random.Generator) -> Iterator[_Chunk]:
        for buffer in self._buffers(random.permutation(len(self.lengths)).tolist()):
            load = cache(self._load)  # Freed with the buffer's last chunk.
            chunks = [chunk for index in buffer for chunk in self._cut(load, index, random)]
            yield from (chunks[position] for position in random.permutation(len(chunks)))

    def _load(self, index: int) -> tuple[Array, Array, Track | None]:
        return *self.load(index), self.ivectors(index) if self.ivectors else None

    def _buffers(self, order: list[int]) -> Iterator[list[int]]:
        """Of equal size, so that the last is not too small to be well mixed."""
        ends = np.cumsum([self.lengths[index] for index in order])
        count = -(-int(ends[-1]) * self.subsampling // _BUFFER_FRAMES)
        bounds = np.searchsorted(ends, np.arange(1, count) * ends[-1] / count)
        return (buffer.tolist() for buffer in np.split(np.array(order), bounds))

    def _cut(self, load: _LoadAll, index: int, random: np.random.Generator) -> Iterator[_Chunk]:
        length, width = self.lengths[index], self.width
        shift = int(random.integers(-length % width + 1))
        for start in range(-shift, length, width):
            owned = range(max(start, 0), min(start + width, length))
            inside = max(0, min(start, length - width))
            yield _Chunk(load, index, inside + int(random.integers(self.stride)), owned)

    def _assemble(self, chunks: list[_Chunk]) -> Batch:
        labelled = np.arange(0, self.width, self.stride)
        factor = self.subsampling
        left, right = np.add(self.context, self.extra_context)
        read = np.arange(-left, labelled[-1] * factor + 1 + right)
        features, labels, ivectors, total = [], [], [], 0
        for load, index, start, owned in chunks:
            all_features, all_labels, track = load(index)
            features.append(all_features.take(start * factor + read, axis=0, mode="clip"))
            frames = start + labelled
            is_owned = (frames >= owned.start) & (frames < owned.stop)
            labels.append(np.where(is_owned, all_labels.take(frames, mode="clip"), NO_LABEL))
            total += min(owned.stop * factor, len(all_features)) - owned.start * factor
            if track:
                end = min((start + self.width) * factor, len(all_features))
                ivectors.append(track.at((start * factor + end) // 2))
        vectors = np.stack(ivectors).astype(np.float32) if ivectors else None
        return Batch(np.stack(features), np.stack(labels).astype(np.int64), total, vectors)
