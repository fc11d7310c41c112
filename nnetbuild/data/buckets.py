"""Minibatches of whole utterances, or of long pieces, with about the same length in each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.batches import (
    NO_LABEL,
    Batch,
    Batches,
    Load,
    Span,
    places_in_lanes,
    stacked_ivectors,
)
from nnetbuild.data.masking import Masking

_LENGTH_NOISE = 0.01  # So that an utterance has other neighbours in each epoch. It costs padding.
_GROWTH = 1.02  # Between padded lengths. Each length needs a plan, so there must be few.

_PIECE_RECORD = np.dtype([("utterance", int), ("start", int), ("length", int)])


class _Piece(NamedTuple):
    load: Load
    utterance: int
    start: int
    length: int


@dataclass(frozen=True, kw_only=True)
class Bucketer(Batches[_Piece]):
    """Minibatches for an objective over sequences.

    An utterance longer than the shape's width is cut into equal pieces, unless that is 0.
    """

    shortest_first: bool = False  # In the first epoch.
    is_cropped: bool = False  # To a minibatch's shortest, in place of padding to its longest.

    def for_statistics(self) -> Self:
        # Padding repeats an utterance's last frame, and would count as so much more silence.
        return replace(self, masking=Masking(), is_cropped=True)

    @cached_property
    def _pieces(self) -> Array:
        """A record for each piece, in the order of the utterances."""
        records = []
        for index, length in enumerate(self.utterances.lengths):
            count = self.shape.count_chunks(length)
            bounds = (length * number // count for number in range(count + 1))
            records += [(index, start, end - start) for start, end in pairwise(bounds)]
        return np.array(records, _PIECE_RECORD)

    def _order(self, random: np.random.Generator, epoch: int) -> Iterator[_Piece]:
        rank_of_utterance = np.argsort(self._shuffled(random))
        ranks = rank_of_utterance[self._pieces["utterance"]]
        pieces = self._pieces[np.argsort(ranks, kind="stable")]
        lanes = self._lane_of[pieces["utterance"]]
        pieces = pieces[np.lexsort([lanes, places_in_lanes(lanes)])]
        leftover_start = len(pieces) - len(pieces) % self.batch_size
        full_batches = pieces[:leftover_start].reshape(-1, self.batch_size)

        by_length = self.shortest_first and epoch == 0
        buffer_count = self._count_buffers(-(-sum(self.utterances.lengths) // self.mixing.lanes))
        if by_length and not self.mixing.shards_at_once:
            buffer_count = 1
        for buffer in np.array_split(full_batches, buffer_count):
            batches = _regrouped_by_length(buffer, self.mixing.lanes, random)
            load = self.utterances.load
            if not by_length:
                batches = batches[random.permutation(len(batches))]
                if self.shape.width:  # An utterance may have several pieces in the buffer.
                    load = cache(load)
            for record in batches.ravel().tolist():
                yield _Piece(load, *record)
        for record in pieces[leftover_start:].tolist():
            yield _Piece(self.utterances.load, *record)

    def _assemble(self, chunks: list[_Piece], rows: slice, random: np.random.Generator) -> Batch:
        if self.is_cropped:
            width = min(piece.length for piece in chunks)
            chunks = [_cropped(piece, width, random) for piece in chunks]
        else:
            width = _padded_length(max(piece.length for piece in chunks))
        subsampling = self.shape.subsampling
        input_offsets = self.shape.input_offsets(width - 1)
        # Each pass sees an utterance at another of its frame shifts.
        shifts = random.integers(subsampling, size=len(chunks))[rows] - (subsampling - 1) // 2

        features = []
        labels = np.full((len(shifts), width), NO_LABEL)
        ivectors = []
        spans = []
        frames = 0
        for row, (load, index, start, length) in enumerate(chunks[rows]):
            utterance = load(index)
            first_input = start * subsampling
            inputs = first_input + shifts[row] + input_offsets
            features.append(utterance.features.take(inputs, axis=0, mode="clip"))
            if len(utterance.labels):
                labels[row, :length] = utterance.labels[start : start + length]
            spans.append(Span(utterance.target, start, length))
            end = min((start + length) * subsampling, len(utterance.features))
            frames += end - first_input
            if utterance.ivector_at:
                ivectors.append(utterance.ivector_at((first_input + end) // 2))
        return Batch(
            features=np.stack(features),
            labels=labels,
            frames=frames,
            ivectors=stacked_ivectors(ivectors),
            spans=tuple(spans),
        )


def _regrouped_by_length(batches: Array, lanes: int, random: np.random.Generator) -> Array:
    """Deal pieces, (minibatches, batch size), out again from about the shortest to the longest.

    Each lane's pieces keep that lane's places.
    """
    pieces = batches.reshape(-1, lanes)
    noisy_lengths = pieces["length"] * np.exp(_LENGTH_NOISE * random.standard_normal(pieces.shape))
    order = np.argsort(noisy_lengths, axis=0, kind="stable")
    return np.take_along_axis(pieces, order, axis=0).reshape(batches.shape)


def _padded_length(length: int) -> int:
    """Round a length up to the next power of _GROWTH."""
    exponent = math.ceil(math.log(length, _GROWTH))
    return max(length, math.ceil(_GROWTH**exponent))


def _cropped(piece: _Piece, length: int, random: np.random.Generator) -> _Piece:
    offset = int(random.integers(piece.length - length + 1))
    return piece._replace(start=piece.start + offset, length=length)
