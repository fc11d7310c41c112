"""Minibatches of whole utterances, or of long pieces, with about the same length in each."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.batches import NO_LABEL, Batch, Batches, Load, Span
from nnetbuild.data.masking import Masking

_LENGTH_NOISE = 0.01  # So that an utterance has other neighbours in each epoch. It costs padding.
_GROWTH = 1.02  # Between padded lengths. Each length needs a plan, so there must be few.


class _Piece(NamedTuple):
    load: Load
    utterance: int
    start: int
    length: int


@dataclass(frozen=True, kw_only=True)
class Bucketer(Batches[_Piece]):
    """An utterance longer than `width` is cut into equal pieces, unless that is 0."""

    target: Callable[[int], Array]
    shortest_first: bool = False  # In the first epoch.
    is_cropped: bool = False  # To a minibatch's shortest, in place of padding to its longest.

    def for_statistics(self) -> Self:
        """Padding repeats an utterance's last frame, and would count as so much more silence."""
        return replace(self, masking=Masking(), is_cropped=True)

    @cached_property
    def _pieces(self) -> Array:
        """Rows of (utterance, start, length)."""
        rows = []
        for index, length in enumerate(self.lengths):
            count = -(-length // (self.width or length))
            bounds = (length * number // count for number in range(count + 1))
            rows += [(index, start, end - start) for start, end in pairwise(bounds)]
        return np.array(rows)

    def _order(self, random: np.random.Generator, number: int) -> Iterator[_Piece]:
        ranks = np.argsort(self._shuffled_utterances(random))[self._pieces[:, 0]]
        pieces, size = self._pieces[np.argsort(ranks, kind="stable")], self.batch_size
        whole = len(pieces) // size
        in_order = self.shortest_first and not number
        count = 1 if in_order and not self.shards else self._buffer_count
        for numbers in np.array_split(np.arange(whole * size).reshape(whole, size), count):
            own = pieces[numbers.ravel()]
            noisy = own[:, 2] * np.exp(_LENGTH_NOISE * random.standard_normal(len(own)))
            batches = own[np.argsort(noisy, kind="stable")].reshape(len(numbers), size, 3)
            batches = batches if in_order else random.permutation(batches)
            load = cache(self.load) if self.width and not in_order else self.load
            yield from (_Piece(load, *row) for row in batches.reshape(-1, 3).tolist())
        yield from (_Piece(self.load, *row) for row in pieces[whole * size :].tolist())

    def _assemble(self, chunks: list[_Piece], rows: slice, random: np.random.Generator) -> Batch:
        factor, longest = self.subsampling, max(piece.length for piece in chunks)
        width = max(longest, math.ceil(_GROWTH ** math.ceil(math.log(longest, _GROWTH))))
        if self.is_cropped:
            width = min(piece.length for piece in chunks)
            starts = [p.start + int(random.integers(p.length - width + 1)) for p in chunks]
            chunks = [
                p._replace(start=s, length=width) for p, s in zip(chunks, starts, strict=True)
            ]
        left, right = np.add(self.context, self.extra_context)
        read = np.arange(-left, (width - 1) * factor + 1 + right)
        # Each pass sees an utterance at another of its frame shifts.
        shifts = random.integers(factor, size=len(chunks))[rows] - (factor - 1) // 2
        features, ivectors, spans, total = [], [], [], 0
        labels = np.full((len(shifts), width), NO_LABEL)
        for row, (load, index, start, length) in enumerate(chunks[rows]):
            frames, own_labels = load(index)
            features.append(frames.take(start * factor + shifts[row] + read, axis=0, mode="clip"))
            if len(own_labels):
                labels[row, :length] = own_labels[start : start + length]
            spans.append(Span(self.target(index), start, length))
            end = min((start + length) * factor, len(frames))
            total += end - start * factor
            if self.ivectors:
                ivectors.append(self.ivectors(index)((start * factor + end) // 2))
        vectors = np.stack(ivectors).astype(np.float32) if ivectors else None
        return Batch(np.stack(features), labels, total, vectors, tuple(spans))
