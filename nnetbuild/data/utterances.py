"""A corpus and its utterances, as every format gives them."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import numpy as np

from nnetbuild.data.shards.sets import Member, ShardSet
from nnetbuild.errors import InputError, quoted
from nnetbuild.io.text import Place, words_of


@dataclass(frozen=True, slots=True)
class Audio:
    """A stretch of a recording, in seconds. With no `end`, it runs to the recording's end."""

    stored: Path | bytes | str | Member  # The `source`.
    start: float = 0.0
    end: float | None = None
    channel: int | None = None  # Counted from 0. With none, whoever reads the audio chooses.

    def __post_init__(self) -> None:
        if isinstance(self.stored, Path):  # It would take half of a large corpus's memory.
            object.__setattr__(self, "stored", str(self.stored).encode(errors="surrogatepass"))

    @property
    def source(self) -> Path | str | Member:
        """The recording. A string is a command from wav.scp, or a place in an archive."""
        return Path(self.file_name or "") if isinstance(self.stored, bytes) else self.stored

    @property
    def file_name(self) -> str | None:
        """The source, if it is a plain file."""
        stored = self.stored
        return stored.decode(errors="surrogatepass") if isinstance(stored, bytes) else None


@dataclass(frozen=True, slots=True)
class Utterance:
    """What a corpus says about one utterance, which has either `audio` or `features`."""

    id: str
    speaker: str
    place: Place  # The line that lists it.
    words: tuple[str, ...] | None = None
    audio: Audio | None = None
    features: str | None = None  # An scp entry.
    copy_of: str | None = None  # The utterance that this one is a perturbed copy of.
    shard: int = 0  # In a shard set. It never falls as the ids rise.
    member: Member | None = None  # In a shard set, the features, with their checksum.

    @property
    def subject(self) -> str:
        """The words by which a message names this utterance."""
        return f"utterance {quoted(self.id)}"

    @property
    def shard_member(self) -> Member | None:
        """Where a shard set has the audio or the features."""
        source = self.audio.stored if self.audio else self.member
        return source if isinstance(source, Member) else None

    @property
    def transcript(self) -> tuple[str, ...]:
        """The words, for a caller that cannot do without them. Their lack is an InputError."""
        if self.words is None:
            raise InputError("it has no transcript")
        return self.words


@dataclass(frozen=True)
class Corpus:
    """One or more utterances, sorted by id. Either all have features or all have audio."""

    path: Path
    utterances: tuple[Utterance, ...]
    shards: ShardSet | None = None
    allow_pipes: bool = False  # Whether its scp files may name commands.
    further_files: tuple[Path, ...] = ()  # Those besides `path` that say what it holds.

    def position_of(self, utterance_id: str) -> int | None:
        """Return where an utterance is in `utterances`, or None if it is not there."""
        position = bisect_left(self.utterances, utterance_id, key=attrgetter("id"))
        found = self.utterances[position : position + 1]
        return position if found and found[0].id == utterance_id else None

    @property
    def has_features(self) -> bool:
        """Whether the utterances have stored features, as opposed to audio."""
        return self.utterances[0].features is not None

    @property
    def has_transcripts(self) -> bool:
        """Whether any utterance has a transcript, even an empty one."""
        return any(utterance.words is not None for utterance in self.utterances)


def evenly_picked(utterances: Sequence[Utterance], limit: int) -> list[Utterance]:
    """Return up to `limit` utterances, from all over the list."""
    positions = np.linspace(0, len(utterances) - 1, min(limit, len(utterances)))
    return [utterances[index] for index in positions.round().astype(int)]


def transcript_of(text: str) -> tuple[str, ...]:
    """Return the words of a text. A corpus can be very large, so each is in memory only once."""
    return tuple(map(sys.intern, words_of(text)))
