"""What a corpus format must provide."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from nnetbuild.data.utterances import Corpus, Utterance
from nnetbuild.errors import InputError


class ReadOptions(NamedTuple):
    """How a caller wants its corpora read."""

    prefer_audio: bool  # Whether to take the audio of a corpus that also has features.
    allow_pipes: bool  # Whether scp files may name commands.


class CorpusFormat(ABC):
    """A reader of corpora in one format. A subclass needs `recognizes` and `utterances`.

    `paths` are all the corpora in this format that are read together, and may be none. A format
    that makes up ids needs them, to keep those ids apart.
    """

    def __init__(self, paths: Sequence[Path], options: ReadOptions) -> None:
        self.paths = paths
        self.options = options

    @staticmethod
    @abstractmethod
    def recognizes(path: Path) -> bool:
        """Say whether a path, which need not exist and may be a URL, has this format."""

    @abstractmethod
    def utterances(self, path: Path) -> Iterable[Utterance]:
        """Return the utterances at one of `paths`, in any order, each with a different id."""

    def read(self, path: Path) -> Corpus:
        """Return the corpus at one of `paths`, which must have an utterance."""
        utterances = tuple(sorted(self.utterances(path), key=attrgetter("id")))
        if not utterances:
            raise InputError("there are no utterances", path)
        return Corpus(path, utterances, allow_pipes=self.options.allow_pipes)
