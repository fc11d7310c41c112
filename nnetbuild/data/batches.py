"""What all sources of minibatches share: the order of an epoch, and its division among workers.

An epoch's order is a function of the seed and its number alone, so a position in the data is
just a count of chunks. Every worker derives the same order, and loads only its own part.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.masking import Masking

NO_LABEL = -1
BUFFER_FRAMES = 400_000

Chunk = TypeVar("Chunk")


class LoadedUtterance(NamedTuple):
    """What a minibatch needs of one utterance."""

    features: Array  # (input frames, dim)
    labels: Array  # (output frames,), or empty if there are no alignments.
    target: Array  # What an objective over sequences scores it against.
    ivector_at: Callable[[int], Array] | None = None  # Its i-vector, (dim,), by input frame.


Load = Callable[[int], LoadedUtterance]


@dataclass(frozen=True)
class UtterancePool:
    """The utterances that minibatches are cut from, each known by its index."""

    lengths: Sequence[int]  # In output frames.
    load: Load
    shards: Sequence[int] = ()  # Of each utterance, if the shards do not all fit in the cache.
    shards_at_once: int = 1

    def shuffled(self, random: np.random.Generator) -> Array:
        """Return the indexes in a random order that needs only a few shards at a time."""
        order = random.permutation(len(self.lengths))
        if not self.shards:
            return order
        turn_of_shard = random.permutation(max(self.shards) + 1) // self.shards_at_once
        turns = turn_of_shard[np.array(self.shards)[order]]
        return order[np.argsort(turns, kind="stable")]


@dataclass(frozen=True, kw_only=True)
class ChunkShape:
    """Which frames a chunk labels, and which it reads."""

    width: int  # In output frames. With 0, a chunk is a whole utterance.
    label_stride: int = 1  # Label every nth output frame, from a random first one.
    subsampling: int = 1  # Input frames for each output frame.
    context: tuple[int, int] = (0, 0)  # Input frames that the network needs, left and right.
    extra_context: tuple[int, int] = (0, 0)  # Further ones, for a recurrence to settle on.

    @property
    def input_stride(self) -> int:
        """The number of input frames from one labelled frame to the next."""
        return self.label_stride * self.subsampling

    def count_chunks(self, length: int) -> int:
        """Return how many chunks an utterance of `length` output frames is cut into."""
        return -(-length // (self.width or length))

    def input_offsets(self, last_labelled: int) -> Array:
        """Return the input frames, from a chunk's start, that its outputs up to this one need."""
        left, right = np.add(self.context, self.extra_context)
        return np.arange(-left, last_labelled * self.subsampling + 1 + right)


class Span(NamedTuple):
    """Output frames of an utterance, with the whole utterance's target."""

    target: Array
    start: int
    length: int


class Batch(NamedTuple):
    """One minibatch."""

    features: Array  # (chunks, frames with context, dim)
    labels: Array  # (chunks, labelled frames)
    frames: int  # The input frames that it stands for, without context or overlap.
    ivectors: Array | None = None  # (chunks, dim)
    spans: tuple[Span, ...] = ()  # For an objective over sequences.


class Division(NamedTuple):
    """A step's chunks are dealt into `parts` minibatches, of which a worker takes `local_parts`."""

    chunks: int
    parts: int = 1
    local_parts: range = range(1)


class Step(NamedTuple):
    """One worker's data for one update of the model."""

    batches: dict[int, Batch]  # By part. At the end of an epoch, a part may get no chunk.
    chunks: int  # Over all workers.


@dataclass(frozen=True)
class Batches(ABC, Generic[Chunk]):
    """A source of minibatches. A subclass says how to cut utterances and how to join chunks."""

    utterances: UtterancePool
    shape: ChunkShape
    batch_size: int
    masking: Masking = field(default_factory=Masking)

    @property
    def chunks_per_epoch(self) -> int:
        """The number of chunks in one pass over the utterances."""
        return sum(map(self.shape.count_chunks, self.utterances.lengths))

    def for_statistics(self) -> Self:
        """Return a source of the same data as decoding will see it."""
        return replace(self, masking=Masking())

    def epoch(self, seed: int, epoch: int) -> Iterator[Batch]:
        """Yield all the minibatches of an epoch, as a single worker takes them."""
        for step in self.steps(seed, epoch, 0, Division(self.batch_size)):
            yield step.batches[0]

    def steps(self, seed: int, epoch: int, taken: int, division: Division) -> Iterator[Step]:
        """Yield an epoch's steps, from the point where `taken` of its chunks are done."""
        order = self._order(np.random.default_rng([seed, epoch]), epoch)
        remaining = islice(order, taken, None)
        while chunks := list(islice(remaining, division.chunks)):
            batches = {}
            for part in division.local_parts:
                if part >= len(chunks):
                    break
                # Every part draws for all chunks, so the division changes no random number.
                random = np.random.default_rng([seed, epoch, taken + 1])
                rows = slice(part, None, division.parts)
                batches[part] = self._assemble(chunks, rows, random)
                self.masking.apply(batches[part].features, random, len(chunks), rows)
            taken += len(chunks)
            yield Step(batches, len(chunks))

    @property
    def _buffer_count(self) -> int:
        """Utterances are loaded a buffer at a time, and only that is in memory."""
        input_frames = sum(self.utterances.lengths) * self.shape.subsampling
        return -(-input_frames // BUFFER_FRAMES)

    @abstractmethod
    def _order(self, random: np.random.Generator, epoch: int) -> Iterator[Chunk]:
        """Yield all the chunks of an epoch, without loading any."""

    @abstractmethod
    def _assemble(self, chunks: list[Chunk], rows: slice, random: np.random.Generator) -> Batch:
        """Load `chunks[rows]`, and join them into a minibatch."""


def stacked_ivectors(ivectors: Sequence[Array]) -> Array | None:
    """Return the chunks' i-vectors as a matrix, (chunks, dim), or None if there are none."""
    return np.stack(ivectors).astype(np.float32) if ivectors else None
