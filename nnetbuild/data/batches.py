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

Load = Callable[[int], tuple[Array, Array]]  # An utterance's features and labels, by its index.
IvectorAt = Callable[[int], Array]  # An utterance's i-vector, (dim,), by input frame.
Chunk = TypeVar("Chunk")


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


class Division(NamedTuple):
    """A step's chunks are dealt into `parts` minibatches, and this worker takes those in `own`."""

    chunks: int
    parts: int = 1
    own: range = range(1)


class Step(NamedTuple):
    batches: dict[int, Batch]  # By part. At the end of an epoch, a part may get no chunk.
    chunks: int  # Over all workers.


@dataclass(frozen=True)
class Batches(ABC, Generic[Chunk]):
    """Lengths, widths and strides count labels, of which there is one for `subsampling` frames."""

    lengths: Sequence[int]
    load: Load
    width: int
    stride: int  # Label every nth frame of a chunk, from a random first one.
    context: tuple[int, int]
    batch_size: int
    masking: Masking = field(default_factory=Masking)
    subsampling: int = 1
    ivectors: Callable[[int], IvectorAt] | None = None
    extra_context: tuple[int, int] = (0, 0)
    shards: Sequence[int] = ()  # Of each utterance, if they do not all fit in the cache.
    shards_at_once: int = 1

    @property
    def chunks_per_epoch(self) -> int:
        return sum(-(-length // (self.width or length)) for length in self.lengths)

    def for_statistics(self) -> Self:
        """The data as decoding will see it."""
        return replace(self, masking=Masking())

    def epoch(self, seed: int, number: int) -> Iterator[Batch]:
        return (step.batches[0] for step in self.steps(seed, number, 0, Division(self.batch_size)))

    def steps(self, seed: int, number: int, taken: int, division: Division) -> Iterator[Step]:
        """From the point where `taken` chunks of the epoch are done."""
        order = islice(self._order(np.random.default_rng([seed, number]), number), taken, None)
        while chunks := list(islice(order, division.chunks)):
            batches = {}
            for part in (part for part in division.own if part < len(chunks)):
                # Every part draws for all chunks, so the division changes no random number.
                random = np.random.default_rng([seed, number, taken + 1])
                rows = slice(part, None, division.parts)
                batches[part] = self._assemble(chunks, rows, random)
                self.masking.apply(batches[part].features, random, len(chunks), rows)
            taken += len(chunks)
            yield Step(batches, len(chunks))

    def _shuffled_utterances(self, random: np.random.Generator) -> Array:
        order = random.permutation(len(self.lengths))
        if not self.shards:
            return order
        turns = random.permutation(max(self.shards) + 1) // self.shards_at_once
        return order[np.argsort(turns[np.array(self.shards)[order]], kind="stable")]

    @property
    def _buffer_count(self) -> int:
        """Utterances are loaded a buffer at a time, and only that is in memory."""
        return -(-sum(self.lengths) * self.subsampling // BUFFER_FRAMES)

    @abstractmethod
    def _order(self, random: np.random.Generator, number: int) -> Iterator[Chunk]: ...

    @abstractmethod
    def _assemble(self, chunks: list[Chunk], rows: slice, random: np.random.Generator) -> Batch: ...
