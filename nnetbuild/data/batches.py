"""What all sources of minibatches share: the order of an epoch, and its division among workers.

An epoch's order is a function of the seed and its number alone, so a position in the data is
just a count of chunks. Every worker derives the same order, and loads only its own part.

On several nodes, the utterances of a shard set are divided into a lane for each, and the order
takes a chunk from each lane in turn. So a node needs only the shards of its own lane.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.masking import Masking
from nnetbuild.data.ownership import owners_of
from nnetbuild.data.shards.fetching import fetched_ahead
from nnetbuild.data.shards.sets import Member

NO_LABEL = -1
BUFFER_FRAMES = 400_000
_CHUNKS_AHEAD = 20_000  # For which shards are fetched.


class _OfUtterance(Protocol):
    @property
    def utterance(self) -> int: ...


Chunk = TypeVar("Chunk", bound=_OfUtterance)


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
    members: Sequence[Member] = ()  # Of each utterance, if they are in a shard set.


class Mixing(NamedTuple):
    """How freely an epoch's order may mix the utterances of a shard set."""

    lanes: int = 1
    shards_at_once: float = 0  # In each lane, or 0 for all. With lanes, it may be one part in N.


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
    lane: int | None = None  # That those come from, if from only one.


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
    mixing: Mixing = field(default_factory=Mixing)

    @property
    def chunks_per_epoch(self) -> int:
        """The number of chunks in one pass over the utterances."""
        return sum(map(self.shape.count_chunks, self.utterances.lengths))

    def for_statistics(self) -> Self:
        """Return a source of the same data as decoding will see it."""
        return replace(self, masking=Masking())

    def epoch(self, seed: int, epoch: int) -> Iterator[Batch]:
        """Yield the minibatches of an epoch as a single worker takes them, of the first lane."""
        if self.mixing.lanes > 1:
            yield from self._first_lane().epoch(seed, epoch)
            return
        for step in self.steps(seed, epoch, 0, Division(self.batch_size)):
            yield step.batches[0]

    def steps(self, seed: int, epoch: int, taken: int, division: Division) -> Iterator[Step]:
        """Yield an epoch's steps, from the point where `taken` of its chunks are done."""
        order = self._order(np.random.default_rng([seed, epoch]), epoch)
        remaining = islice(order, taken, None)
        groups = iter(lambda: list(islice(remaining, division.chunks)), [])
        if self.utterances.members:
            steps_ahead = 2 + _CHUNKS_AHEAD // division.chunks
            groups = fetched_ahead(groups, partial(self._members_of, division), steps_ahead)
        for chunks in groups:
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

    def _members_of(self, division: Division, chunks: list[Chunk]) -> Iterator[Member]:
        """Yield what a worker should fetch for a step.

        Lanes are not quite equally long, so the last steps have a few chunks from other lanes.
        Those are not worth a place in the cache.
        """
        for part in division.local_parts:
            for chunk in chunks[part :: division.parts]:
                if division.lane in (None, self._lane_of[chunk.utterance]):
                    yield self.utterances.members[chunk.utterance]

    @cached_property
    def _shard_of(self) -> Array:
        return np.array([member.shard for member in self.utterances.members])

    @cached_property
    def _lane_of(self) -> Array:
        """The lane of each utterance. All lanes have about the same number of chunks."""
        lengths = self.utterances.lengths
        if self.mixing.lanes == 1:
            return np.zeros(len(lengths), int)
        chunks = list(map(self.shape.count_chunks, lengths))
        return owners_of(self._shard_of, chunks, [1] * self.mixing.lanes)

    def _first_lane(self) -> Self:
        whole = self.utterances
        chosen = np.flatnonzero(self._lane_of == self._lane_of.min()).tolist()
        pool = UtterancePool(
            lengths=[whole.lengths[index] for index in chosen],
            load=lambda index: whole.load(chosen[index]),
            members=[whole.members[index] for index in chosen],
        )
        return replace(self, utterances=pool, mixing=self.mixing._replace(lanes=1))

    def _shuffled(self, random: np.random.Generator) -> Array:
        """Return the utterances in a random order, in which a lane needs few shards at a time."""
        order = random.permutation(len(self.utterances.lengths))
        if not self.mixing.shards_at_once:
            return order
        unit_of, lane_of_unit = self._units()
        line = np.argsort(random.permutation(len(lane_of_unit)))
        turn_of_unit = np.empty_like(line)
        at_once = math.ceil(self.mixing.shards_at_once)
        turn_of_unit[line] = places_in_lanes(lane_of_unit[line]) // at_once
        return order[np.argsort(turn_of_unit[unit_of[order]], kind="stable")]

    def _units(self) -> tuple[Array, Array]:
        """Return each utterance's unit, a shard or a part of one, and each unit's lane."""
        lanes, shards_at_once = self.mixing
        if lanes == 1 and shards_at_once >= 1:
            return self._shard_of, np.zeros(self._shard_of.max() + 1, int)
        parts = math.ceil(1 / shards_at_once)
        part_of = np.array([member.part_among(parts) for member in self.utterances.members])
        keys = [self._lane_of, self._shard_of, part_of]
        units, unit_of = np.unique(np.column_stack(keys), axis=0, return_inverse=True)
        return unit_of.ravel(), units[:, 0]

    def _count_buffers(self, output_frames: int) -> int:
        """Return how many buffers a lane has. One at a time is in memory, and in the cache."""
        count = -(-output_frames * self.shape.subsampling // BUFFER_FRAMES)
        lanes, shards_at_once = self.mixing
        # Checkpoints of format 1 rest on the order of one lane and whole shards, as it is.
        if not shards_at_once or (lanes == 1 and shards_at_once >= 1):
            return count
        return max(count, math.ceil(len(np.unique(self._shard_of)) / lanes / shards_at_once))

    @abstractmethod
    def _order(self, random: np.random.Generator, epoch: int) -> Iterator[Chunk]:
        """Yield all the chunks of an epoch, without loading any."""

    @abstractmethod
    def _assemble(self, chunks: list[Chunk], rows: slice, random: np.random.Generator) -> Batch:
        """Load `chunks[rows]`, and join them into a minibatch."""


def stacked_ivectors(ivectors: Sequence[Array]) -> Array | None:
    """Return the chunks' i-vectors as a matrix, (chunks, dim), or None if there are none."""
    return np.stack(ivectors).astype(np.float32) if ivectors else None


def places_in_lanes(lanes: Array) -> Array:
    """Return, for each item of a line, how many before it are in the same lane."""
    places = np.empty_like(lanes)
    for lane in np.unique(lanes):
        is_in_lane = lanes == lane
        places[is_in_lane] = np.arange(is_in_lane.sum())
    return places
