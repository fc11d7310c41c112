"""Minibatches of chunks of one width, cut straight from the features.

Utterances are shuffled, then taken a buffer at a time, and each buffer's chunks are shuffled.
"""

from collections.abc import Iterator
from functools import cache
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.batches import NO_LABEL, Batch, Batches, Load, stacked_ivectors


class _Chunk(NamedTuple):
    load: Load
    utterance: int
    start: int
    owned: range  # The frames that it answers for. Where chunks overlap, only one does.


class Chunker(Batches[_Chunk]):
    """Minibatches for an objective over single frames. An epoch covers each frame once."""

    def _order(self, random: np.random.Generator, epoch: int) -> Iterator[_Chunk]:
        order = self._shuffled(random)
        lanes = self._lane_of[order]
        by_lane = [self._order_of_lane(order[lanes == lane], random) for lane in np.unique(lanes)]
        return filter(None, chain.from_iterable(zip_longest(*by_lane)))

    def _order_of_lane(self, order: Array, random: np.random.Generator) -> Iterator[_Chunk]:
        for buffer in self._buffers(order):
            load = cache(self.utterances.load)  # Freed with the buffer's last chunk.
            chunks = [chunk for index in buffer for chunk in self._cut(load, index, random)]
            for position in random.permutation(len(chunks)).tolist():
                yield chunks[position]

    def _buffers(self, order: Array) -> Iterator[list[int]]:
        """Split utterances into buffers of equal size, so that the last is well mixed too."""
        ends = np.cumsum([self.utterances.lengths[index] for index in order.tolist()])
        count = self._count_buffers(ends[-1])
        bounds = np.searchsorted(ends, np.arange(1, count) * ends[-1] / count)
        return (buffer.tolist() for buffer in np.split(order, bounds))

    def _cut(self, load: Load, index: int, random: np.random.Generator) -> Iterator[_Chunk]:
        """Tile an utterance from a random offset. A chunk that sticks out is moved inside."""
        length = self.utterances.lengths[index]
        width = self.shape.width
        slack = -length % width
        shift = int(random.integers(slack + 1))
        starts = range(-shift, length, width)
        phases = random.integers(self.shape.label_stride, size=len(starts)).tolist()
        for start, phase in zip(starts, phases, strict=True):
            owned = range(max(start, 0), min(start + width, length))
            start_inside = max(0, min(start, length - width))
            yield _Chunk(load, index, start_inside + phase, owned)

    def _assemble(self, chunks: list[_Chunk], rows: slice, random: np.random.Generator) -> Batch:
        shape = self.shape
        label_offsets = np.arange(0, shape.width, shape.label_stride)
        input_offsets = shape.input_offsets(label_offsets[-1])
        features = []
        labels = []
        ivectors = []
        frames = 0
        for load, index, start, owned in chunks[rows]:
            utterance = load(index)
            first_input = start * shape.subsampling
            features.append(
                utterance.features.take(first_input + input_offsets, axis=0, mode="clip")
            )

            labelled = start + label_offsets
            is_owned = (labelled >= owned.start) & (labelled < owned.stop)
            pdfs = utterance.labels.take(labelled, mode="clip")
            labels.append(np.where(is_owned, pdfs, NO_LABEL))

            owned_end = min(owned.stop * shape.subsampling, len(utterance.features))
            frames += owned_end - owned.start * shape.subsampling
            if utterance.ivector_at:
                end = min((start + shape.width) * shape.subsampling, len(utterance.features))
                ivectors.append(utterance.ivector_at((first_input + end) // 2))
        return Batch(
            features=np.stack(features),
            labels=np.stack(labels).astype(np.int64),
            frames=frames,
            ivectors=stacked_ivectors(ivectors),
        )
