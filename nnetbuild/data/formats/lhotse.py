"""lhotse's manifests: cuts, or supervisions with their recordings in a file beside them."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnetbuild.data.formats.base import CorpusFormat
from nnetbuild.data.formats.kaldi_directory import has_tables
from nnetbuild.data.formats.listing import as_key
from nnetbuild.data.utterances import Audio, Corpus, Utterance
from nnetbuild.errors import InputError, located, quoted, some_of
from nnetbuild.io.script_checks import root_of_relative_path, roots_for
from nnetbuild.io.tables import EntryResolver
from nnetbuild.io.text import Place, read_lines, read_text, refuse_repeat, words_of

Record = dict[str, Any]

_OWN_KEYS = re.compile(r'"(supervisions|recording_id|sources)"\s*:')
_KIND_IN_NAME = re.compile(r"(recording|supervision)(?=s?(?!.*(recording|supervision)))")
_PATTERNS_IN_A_FOLDER = ("*supervisions*.json*", "*cuts*.json*")
_SAME_SECONDS = 1e-3


class LhotseFormat(CorpusFormat):
    """Reads each supervision as an utterance. The path is a manifest, or a folder with one set."""

    @staticmethod
    def recognizes(path: Path) -> bool:
        if path.is_dir():
            return not has_tables(path) and bool(_manifests_in(path))
        if not os.path.isfile(path):  # Looking into a pipe would use up its head.
            return False
        first = next((line for _, line in read_lines(path) if line.strip()), "")
        head = read_text(path) if first.strip() == "[" else first
        return bool(_OWN_KEYS.search(head)) and '"audio_filepath"' not in head

    def read(self, path: Path) -> Corpus:
        return replace(super().read(path), further_files=_files_of(path))

    def utterances(self, path: Path) -> Iterator[Utterance]:
        main, *others = _files_of(path)
        recordings = {}
        for place, record in _read_records(others[0]) if others else ():
            with _blaming(place):
                recordings[record["id"]] = record
        places: dict[str, Place] = {}
        for place, record in _read_records(main):
            with _blaming(place):
                found = list(self._utterances_of(record, recordings, place))
            for utterance in found:
                if first := places.get(utterance.id):
                    refuse_repeat(f"{utterance.subject} is repeated from line {first.line}", place)
                else:
                    places[utterance.id] = place
                    yield utterance

    def _utterances_of(
        self, record: Record, recordings: dict[str, Record], place: Place
    ) -> Iterator[Utterance]:
        if "tracks" in record or "sources" in record:
            raise InputError("expected a supervision, or a cut that is not mixed")
        if "supervisions" in record:
            offset, recording = record["start"], record["recording"]
            supervisions = record["supervisions"] or [record | {"start": 0}]
        elif record["recording_id"] in recordings:
            offset, recording, supervisions = 0, recordings[record["recording_id"]], [record]
        else:
            problem = f"no manifest of recordings beside this has {quoted(record['recording_id'])}"
            raise InputError(problem)
        for supervision in supervisions:
            start = round(offset + supervision["start"], 6)
            audio = self._audio(recording, supervision.get("channel", 0), Path(place.path).parent)
            end = round(start + supervision["duration"], 6)
            if not 0 <= start < end:
                raise InputError(f"a supervision cannot run from {start} to {end} seconds")
            if start or abs(end - recording["duration"]) > _SAME_SECONDS:
                audio = replace(audio, start=start, end=end)
            key, text = as_key(supervision["id"]), supervision.get("text")
            words = None if text is None else tuple(words_of(text))
            yield Utterance(key, as_key(supervision.get("speaker") or key), place, words, audio)

    def _audio(self, recording: Record, channels: int | list[int], folder: Path) -> Audio:
        """Return the whole of a recording's channel, or of the file with the first of several."""
        for transform in recording.get("transforms") or ():
            if transform["name"] != "Resample":
                raise InputError(f"the transform {quoted(transform['name'])} is not supported")
        first, *others = channels if isinstance(channels, list) else [channels]
        [source] = (source for source in recording["sources"] if first in source["channels"])
        is_chosen = len(source["channels"]) > 1 and not others
        channel = source["channels"].index(first) if is_chosen else None
        if source["type"] == "command":
            entry = f"{source['source']} |"
            command = EntryResolver(folder, allow_pipes=self.options.allow_pipes)(entry)
            return Audio(command, channel=channel)
        if source["type"] != "file":
            raise InputError(f"audio must come from a file, not from {quoted(source['type'])}")
        file = Path(source["source"].replace("\\", "/"))
        root = root_of_relative_path(file, roots_for(folder))
        return Audio(root / file if root else file, channel=channel)


def _manifests_in(folder: Path) -> list[Path]:
    found = (sorted(folder.glob(pattern)) for pattern in _PATTERNS_IN_A_FOLDER)
    return next(filter(None, found), [])


def _files_of(path: Path) -> tuple[Path, ...]:
    """Return the manifest of cuts, or those of supervisions and recordings."""
    if path.is_dir():
        path, *others = manifests = _manifests_in(path)
        if others:
            names = some_of([manifest.name for manifest in manifests])
            raise InputError(f"there are several sets; give one of {names}", path.parent)
    kinds = ("supervision", "recording")
    pair = tuple(path.with_name(_KIND_IN_NAME.sub(kind, path.name)) for kind in kinds)
    return pair if len(set(pair)) == 2 and all(map(Path.exists, pair)) else (path,)


def _read_records(path: Path) -> Iterator[tuple[Place, Record]]:
    """Yield the objects of a file that has one on each line, or is one list of them."""
    lines = [(place, line) for place, line in read_lines(path) if line.strip()]
    if lines and lines[0][1].lstrip().startswith("["):
        with _blaming(lines[0][0]):
            records = json.loads(read_text(path))
        yield from ((lines[0][0], record) for record in records)
        return
    for place, line in lines:
        with _blaming(place):
            record = json.loads(line)
        yield place, record


@contextmanager
def _blaming(place: Place) -> Iterator[None]:
    """Turn a failure to parse or use a record into an InputError that names its line."""
    with located(place):
        try:
            yield
        except InputError:
            raise
        except KeyError as error:
            raise InputError(f"this record of lhotse's has no {error}") from None
        except (TypeError, AttributeError, ValueError, RecursionError) as error:
            raise InputError(f"this is not a record of lhotse's ({error})") from None
