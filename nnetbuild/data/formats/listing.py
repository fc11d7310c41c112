"""What the formats share that list audio files: finding the files, and naming the utterances."""

import os
import re
import sys
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from nnetbuild.data.formats.base import CorpusFormat, ReadOptions
from nnetbuild.data.utterances import Audio, Utterance, transcript_of
from nnetbuild.errors import InputError, located
from nnetbuild.io.script_checks import root_of_relative_path, roots_for, warn_of_namesakes
from nnetbuild.io.text import Place, refuse_repeat
from nnetbuild.settings import parse_scalar

_SURROGATE = re.compile("[\ud800-\udfff]")
_CLOCK_TIME = re.compile(r"(?:([0-9]+):)?([0-9]+):([0-9]+(?:\.[0-9]+)?)")


class Row(NamedTuple):
    """What a listing says of one utterance. Times are in seconds."""

    place: Place
    file: Path  # As it is written.
    text: str | None = None
    id: str | None = None
    speaker: str | None = None
    start: float | None = None  # With none, the utterance is the whole file.
    end: float | None = None


class _Line(NamedTuple):
    """A line's utterance, before its id has been told apart from those of other lines."""

    utterance: Utterance
    named_after: Path | None  # The audio file, if the line gives no id.
    has_speaker: bool


class ListingFormat(CorpusFormat):
    """A subclass needs `recognizes` and `rows`. An utterance with no id is named after its file.

    Where files have the same name, even in different listings, their folders go before it.
    """

    def __init__(self, paths: Sequence[Path], options: ReadOptions) -> None:
        super().__init__(paths, options)
        self._lines = {path: list(self._read_lines(path)) for path in paths}
        self._prefixes = _id_prefixes(chain.from_iterable(self._lines.values()))

    @abstractmethod
    def rows(self, path: Path) -> Iterable[Row]:
        """Return the rows of one of `paths`."""

    def roots(self, path: Path) -> list[Path]:
        """Return the folders from which a listing's relative paths may start, in order."""
        return roots_for(path.parent, own_folder_first=True)

    def utterances(self, path: Path) -> Iterator[Utterance]:
        places: dict[str, Place] = {}
        for utterance in map(self._with_prefix, self._lines[path]):
            if first := places.get(utterance.id):
                source = f"line {first.line}" if first.path == utterance.place.path else first
                refuse_repeat(
                    f'{utterance.subject} is repeated from {source}; give each line its own "id"',
                    utterance.place,
                )
            else:
                places[utterance.id] = utterance.place
                yield utterance

    def _read_lines(self, path: Path) -> Iterator[_Line]:
        roots = self.roots(path)
        places: dict[str, Place] = {}
        for row in self.rows(path):
            with located(row.place):
                line = _line_of(row, _find_file(row.file, roots))
            if not row.file.is_absolute():
                places.setdefault(str(row.file), row.place)
            yield line
        warn_of_namesakes(places, roots)

    def _with_prefix(self, line: _Line) -> Utterance:
        utterance = line.utterance
        if line.named_after not in self._prefixes:
            return utterance
        key = self._prefixes[line.named_after] + utterance.id
        return replace(utterance, id=key, speaker=utterance.speaker if line.has_speaker else key)


def _id_prefixes(lines: Iterable[_Line]) -> dict[Path, str]:
    """Return a prefix for each file that would give the same id as another: `folder-folder-`."""
    files_by_id = defaultdict(list)
    for line in lines:
        if line.named_after:
            files_by_id[line.utterance.id].append(line.named_after)
    prefixes = {}
    for namesakes in files_by_id.values():
        if len(namesakes) == 1:
            continue
        folders = {file: os.path.dirname(os.path.abspath(file)) for file in namesakes}
        common_folder = os.path.commonpath(list(folders.values()))
        for file, folder in folders.items():
            parts = Path(folder).relative_to(common_folder).parts
            prefixes[file] = "".join(f"{as_key(part)}-" for part in parts)
    return prefixes


def _line_of(row: Row, file: Path) -> _Line:
    default_id = file.stem if row.start is None else segment_id(file, row.start)
    key = as_key(default_id if row.id is None else row.id)
    speaker = as_key(key if row.speaker is None else row.speaker)
    if not key or not speaker:
        raise InputError("the id and the speaker cannot be empty")
    if _SURROGATE.search(f"{key}{speaker}{row.text}"):
        raise InputError("the id, speaker or text has half of a \\u surrogate pair")
    start = row.start or 0.0
    if row.end is not None and row.end < start:
        raise InputError(f"an utterance cannot run from {start} to {row.end} seconds")
    words = None if row.text is None else transcript_of(row.text)
    return _Line(
        Utterance(key, sys.intern(speaker), row.place, words, Audio(file, start, row.end)),
        named_after=file if row.id is None else None,
        has_speaker=row.speaker is not None,
    )


def segment_id(file: Path, start: float) -> str:
    """Return the id of a part of a file, which has its start in hundredths of a second."""
    return f"{file.stem}-{round(start * 100):07d}"


def _find_file(file: Path, roots: Sequence[Path]) -> Path:
    """Return the file that a listing names. It is only ever a file, never a command."""
    root = None if file.is_absolute() else root_of_relative_path(file, roots)
    return root / file if root else file


def as_key(value: object) -> str:
    """Return a value as one word, so that it can be a key in Kaldi's tables."""
    return "_".join(str(value).split())


def parse_seconds(text: str, name: str) -> float:
    """Return a time that is given in seconds or as [hours:]minutes:seconds, with either point."""
    text = text.strip().replace(",", ".")
    if clock := _CLOCK_TIME.fullmatch(text):
        return round(3600 * float(clock[1] or 0) + 60 * float(clock[2]) + float(clock[3]), 6)
    seconds: float = parse_scalar(text, float, name)
    if seconds < 0:
        raise InputError(f"{name} cannot be {seconds}")
    return seconds
