"""A manifest: one JSON object on each line, as NeMo has them.

A line needs "audio_filepath", and may have "text", "id", "speaker", "offset" and "duration".
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from nnetbuild.data.formats.base import CorpusFormat, ReadOptions
from nnetbuild.data.utterances import Audio, Utterance
from nnetbuild.errors import InputError, located
from nnetbuild.io.script_checks import root_of_relative_path, roots_for, warn_of_namesakes
from nnetbuild.io.text import Place, read_lines, refuse_repeat, words_of
from nnetbuild.settings import parse_scalar

_SURROGATE = re.compile("[\ud800-\udfff]")


class _Line(NamedTuple):
    """A line's utterance, before its id has been told apart from those of other lines."""

    utterance: Utterance
    named_after: Path | None  # The audio file, if the line gives no id.
    has_speaker: bool


class ManifestFormat(CorpusFormat):
    """Reads manifests. An utterance with no id is named after its audio file.

    Where files have the same name, even in different manifests, their folders go before it.
    """

    def __init__(self, paths: Sequence[Path], options: ReadOptions) -> None:
        super().__init__(paths, options)
        self._lines = {path: list(_read_manifest(path)) for path in paths}
        self._prefixes = _id_prefixes(chain.from_iterable(self._lines.values()))

    @staticmethod
    def recognizes(path: Path) -> bool:
        return path.exists() and not path.is_dir()  # It may be a pipe.

    def utterances(self, path: Path) -> Iterator[Utterance]:
        line_numbers: dict[str, int] = {}
        for utterance in map(self._with_prefix, self._lines[path]):
            if utterance.id in line_numbers:
                refuse_repeat(
                    f"{utterance.subject} is repeated from line {line_numbers[utterance.id]}; "
                    'give each line its own "id"',
                    utterance.place,
                )
            else:
                line_numbers[utterance.id] = utterance.place.line
                yield utterance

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
            prefixes[file] = "".join(f"{_as_key(part)}-" for part in parts)
    return prefixes


def _read_manifest(path: Path) -> Iterator[_Line]:
    roots = roots_for(path.parent, own_folder_first=True)
    places: dict[Path, Place] = {}
    for place, text in read_lines(path):
        if text.strip():
            with located(place):
                fields = _parse_fields(text)
                written = Path(fields["audio_filepath"])
                line = _line_of(fields, place, _find_file(written, roots))
            places.setdefault(written, place)
            yield line
    warn_of_namesakes(places, roots)


def _parse_fields(text: str) -> dict[str, Any]:
    """Return the fields of a line, less those that are null."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"a manifest has one JSON object a line ({error})") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("audio_filepath"), str):
        raise InputError('each line needs "audio_filepath"')
    for name in ("id", "speaker", "text"):
        if isinstance(fields.get(name), list | dict | bool):
            raise InputError(f'"{name}" must be a string')
    return {name: value for name, value in fields.items() if value is not None}


def _line_of(fields: Mapping[str, Any], place: Place, file: Path) -> _Line:
    if "offset" in fields:
        start = _seconds(fields, "offset")
        end = start + _seconds(fields, "duration") if fields.get("duration") else None
        audio = Audio(file, start, end)
        default_id = f"{file.stem}-{round(start * 100):07d}"  # In hundredths of a second.
    else:
        audio = Audio(file)
        default_id = file.stem
    key = _as_key(fields.get("id", default_id))
    speaker = _as_key(fields.get("speaker", key))
    if not key or not speaker:
        raise InputError("the id and the speaker cannot be empty")
    text = fields.get("text")
    if _SURROGATE.search(f"{key}{speaker}{text}"):
        raise InputError("the id, speaker or text has half of a \\u surrogate pair")
    words = None if text is None else tuple(words_of(str(text)))
    return _Line(
        Utterance(key, speaker, place, words, audio),
        named_after=None if "id" in fields else file,
        has_speaker="speaker" in fields,
    )


def _find_file(file: Path, roots: Sequence[Path]) -> Path:
    """Return the file that a manifest names. It is only ever a file, never a command."""
    root = None if file.is_absolute() else root_of_relative_path(file, roots)
    return root / file if root else file


def _as_key(value: object) -> str:
    """Return a value as one word, so that it can be a key in Kaldi's tables."""
    return "_".join(str(value).split())


def _seconds(fields: Mapping[str, Any], name: str) -> float:
    seconds: float = parse_scalar(str(fields[name]), float, name)
    if seconds < 0:
        raise InputError(f"{name} cannot be {seconds}")
    return seconds
