"""A corpus and its utterances, as every format gives them."""

from dataclasses import dataclass
from pathlib import Path

from nnetbuild.data.shards.sets import Member, ShardSet
from nnetbuild.errors import InputError, quoted
from nnetbuild.io.text import Place


@dataclass(frozen=True, slots=True)
class Audio:
    """A stretch of a recording, in seconds. With no `end`, it runs to the recording's end."""

    source: Path | str | Member  # A string is a command from wav.scp.
    start: float = 0.0
    end: float | None = None
    channel: int | None = None  # Counted from 0. With none, whoever reads the audio chooses.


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

    @property
    def has_features(self) -> bool:
        """Whether the utterances have stored features, as opposed to audio."""
        return self.utterances[0].features is not None

    @property
    def has_transcripts(self) -> bool:
        """Whether any utterance has a transcript, even an empty one."""
        return any(utterance.words is not None for utterance in self.utterances)
