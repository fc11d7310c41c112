"""DATA: a Kaldi data directory, a JSON Lines manifest or a shard set, as a list of utterances."""

import json
import logging
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from nnetbuild.data.shards.sets import Member, ShardSet, is_shard_set
from nnetbuild.errors import InputError, located, quoted, some_of
from nnetbuild.io.locations import as_location
from nnetbuild.io.tables import resolve_entry
from nnetbuild.io.text import Place, read_keyed, read_lines, refuse_repeat, words_of
from nnetbuild.settings import parse_scalar

log = logging.getLogger(__name__)

TABLE_FILES = (
    "wav.scp",
    "feats.scp",
    "cmvn.scp",
    "segments",
    "text",
    "utt2spk",
    "spk2utt",
    "utt2uniq",
)
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Audio:
    source: Path | str | Member  # A string is a command from wav.scp.
    start: float = 0.0
    end: float | None = None


@dataclass(frozen=True, slots=True)
class Utterance:
    id: str
    speaker: str
    place: Place
    words: tuple[str, ...] | None = None
    audio: Audio | None = None
    features: str | None = None  # An scp entry.
    copy_of: str | None = None  # The utterance that this one is a perturbed copy of.
    shard: int = 0  # In a shard set. It never falls as the ids rise.
    member: Member | None = None  # In a shard set, the features, with their checksum.

    @property
    def subject(self) -> str:
        return f"utterance {quoted(self.id)}"

    @property
    def transcript(self) -> tuple[str, ...]:
        if self.words is None:
            raise InputError("it has no transcript")
        return self.words


@dataclass(frozen=True)
class Corpus:
    path: Path
    utterances: tuple[Utterance, ...]  # Sorted by id.
    shards: ShardSet | None = None
    allow_pipes: bool = False  # Whether its scp files may name commands.

    @property
    def has_features(self) -> bool:
        return self.utterances[0].features is not None

    @property
    def has_transcripts(self) -> bool:
        return any(utterance.words is not None for utterance in self.utterances)


def read_corpus(path: Path, *, prefer_audio: bool = False, allow_pipes: bool = False) -> Corpus:
    """Where a directory has both, feats.scp is used unless `prefer_audio` is set."""
    return read_corpora([path], prefer_audio=prefer_audio, allow_pipes=allow_pipes)[0]


def read_corpora(
    paths: Sequence[Path], *, prefer_audio: bool = False, allow_pipes: bool = False
) -> list[Corpus]:
    """Manifests that are read together do not give one id to two files of the same name."""
    paths = [as_location(path) for path in paths]
    manifests = {path: list(_read_manifest(path)) for path in paths if _is_manifest(path)}
    prefixes = _prefixes(line for lines in manifests.values() for line in lines)
    corpora = []
    for path in paths:
        shards = None
        if path in manifests:
            utterances = _with_unique_ids(manifests[path], prefixes)
        elif is_shard_set(path):
            utterances = _read_shards(shards := ShardSet.open(path))
        elif path.exists():
            utterances = _read_directory(path, prefer_audio, allow_pipes)
        else:
            raise InputError("there is no such data directory or manifest", path)
        ordered = tuple(sorted(utterances, key=lambda utterance: utterance.id))
        if not ordered:
            raise InputError("there are no utterances", path)
        corpora.append(Corpus(path, ordered, shards, allow_pipes))
    return corpora


def read_transcripts(path: Path) -> dict[str, tuple[str, ...]]:
    return {key: tuple(words_of(text)) for _, key, text in read_keyed(path)}


def _read_shards(shards: ShardSet) -> Iterator[Utterance]:
    for place, record in shards.records():
        member = Member(shards, record.shard, record.offset, record.size, record.crc32)
        words = None if record.text is None else tuple(map(sys.intern, words_of(record.text)))
        is_audio = shards.index.kind == "audio"
        yield Utterance(
            *(record.id, sys.intern(record.speaker), place, words),
            audio=Audio(member) if is_audio else None,
            features=None if is_audio else f"{member}:{member.offset}",
            copy_of=record.copy_of,
            shard=record.shard,
            member=None if is_audio else member,
        )


def _read_directory(directory: Path, prefer_audio: bool, allow_pipes: bool) -> Iterator[Utterance]:
    has_features, has_audio = (directory / "feats.scp").exists(), (directory / "wav.scp").exists()
    sources: dict[str, tuple[Place, Audio | None, str | None]]
    if has_features and not (prefer_audio and has_audio):
        sources = {}
        for place, key, entry in read_keyed(directory / "feats.scp"):
            with located(place):
                sources[key] = (
                    place,
                    None,
                    resolve_entry(entry, directory, allow_pipes=allow_pipes),
                )
    elif has_audio:
        sources = {
            key: (place, audio, None)
            for place, key, audio in _read_audio_list(directory, allow_pipes)
        }
    else:
        raise InputError("a data directory needs wav.scp or feats.scp", directory)

    transcripts = read_transcripts(directory / "text") if (directory / "text").exists() else {}
    if unheard := [key for key in transcripts if key not in sources]:
        log.warning(
            "%s: %d transcripts have no audio or features, and are left out: %s",
            *(directory / "text", len(unheard), some_of(unheard)),
        )
    speakers = _read_speakers(directory)
    originals = _read_pairs(directory / "utt2uniq")
    for key, (place, audio, features) in sources.items():
        if speakers and key not in speakers:
            raise InputError(f"utterance {quoted(key)} has no speaker in utt2spk", place)
        copy_of = originals[key] if originals.get(key, key) != key else None
        speaker = speakers.get(key, key)
        yield Utterance(key, speaker, place, transcripts.get(key), audio, features, copy_of)


def _read_pairs(path: Path) -> dict[str, str]:
    pairs = {}
    for place, key, value in read_keyed(path) if path.exists() else ():
        if len(value.split()) != 1:
            raise InputError(f"expected two fields, found {1 + len(value.split())}", place)
        pairs[key] = value
    return pairs


def _read_speakers(directory: Path) -> dict[str, str]:
    if (directory / "utt2spk").exists() or not (directory / "spk2utt").exists():
        return _read_pairs(directory / "utt2spk")
    lines = read_keyed(directory / "spk2utt")
    return {key: speaker for _, speaker, keys in lines for key in keys.split()}


def _read_audio_list(directory: Path, allow_pipes: bool) -> Iterator[tuple[Place, str, Audio]]:
    recordings = {}
    for place, key, entry in read_keyed(directory / "wav.scp"):
        if not entry:
            raise InputError(f"{quoted(key)} has no audio file", place)
        if entry[0] == entry[-1] and entry[0] in "'\"":
            entry = entry[1:-1]
        with located(place):
            entry = resolve_entry(entry, directory, allow_pipes=allow_pipes)
        recordings[key] = place, entry if entry.endswith("|") else Path(entry)
    if not (directory / "segments").exists():
        yield from ((place, key, Audio(source)) for key, (place, source) in recordings.items())
        return
    for place, key, rest in read_keyed(directory / "segments"):
        with located(place, f"utterance {quoted(key)}"):
            if len(rest.split()) != 3:
                raise InputError("expected: utterance recording start end")
            recording, *times = rest.split()
            if recording not in recordings:
                raise InputError(f"the recording {quoted(recording)} is not in wav.scp")
            start, end = (parse_scalar(time, float, "a time") for time in times)
            if start < 0 or (end <= start and end != -1):
                raise InputError(f"a segment cannot run from {start} to {end} seconds")
        yield place, key, Audio(recordings[recording][1], start, None if end == -1 else end)


class _Line(NamedTuple):
    utterance: Utterance
    named_after: Path | None  # The file, if the line gives no id.
    has_speaker: bool


def _is_manifest(path: Path) -> bool:
    return path.exists() and not path.is_dir()


def _read_manifest(path: Path) -> Iterator[_Line]:
    for place, line in read_lines(path):
        if not line.strip():
            continue
        with located(place):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(f"a manifest has one JSON object a line ({error})") from None
            utterance = _manifest_utterance(record, place, path.parent)
        file = utterance.audio.source if utterance.audio and record.get("id") is None else None
        named_after = file if isinstance(file, Path) else None
        yield _Line(utterance, named_after, record.get("speaker") is not None)


def _prefixes(lines: Iterable[_Line]) -> dict[Path, str]:
    """For files of the same name, the folders that tell them apart."""
    namesakes = defaultdict(list)
    for utterance, file, _ in lines:
        if file:
            namesakes[utterance.id].append(file)
    prefixes = {}
    for files in (files for files in namesakes.values() if len(files) > 1):
        folders = {file: os.path.dirname(os.path.abspath(file)) for file in files}
        common = os.path.commonpath(list(folders.values()))
        for file, folder in folders.items():
            parts = Path(folder).relative_to(common).parts
            prefixes[file] = "".join(f"{'_'.join(part.split())}-" for part in parts)
    return prefixes


def _with_unique_ids(lines: Iterable[_Line], prefixes: Mapping[Path, str]) -> Iterator[Utterance]:
    first_lines: dict[str, int] = {}
    for utterance, file, has_speaker in lines:
        if file and file in prefixes:
            key = prefixes[file] + utterance.id
            utterance = replace(
                utterance, id=key, speaker=utterance.speaker if has_speaker else key
            )
        if first_lines.setdefault(utterance.id, utterance.place.line) != utterance.place.line:
            refuse_repeat(
                f"{utterance.subject} is repeated from line {first_lines[utterance.id]}; "
                'give each line its own "id"',
                utterance.place,
            )
        else:
            yield utterance


def _manifest_utterance(record: Any, place: Place, directory: Path) -> Utterance:
    if not isinstance(record, dict) or not isinstance(record.get("audio_filepath"), str):
        raise InputError('each line needs "audio_filepath"')
    record = {key: value for key, value in record.items() if value is not None}
    for key in ("id", "speaker", "text"):
        if isinstance(record.get(key), list | dict | bool):
            raise InputError(f'"{key}" must be a string')
    file = Path(record["audio_filepath"])  # Never a command, whatever it ends in.
    if not file.is_absolute():
        file = Path(resolve_entry(str(file), directory, allow_pipes=True))
    audio, name = Audio(file), file.stem
    if record.get("offset") is not None:
        start = _seconds(record, "offset")
        end = start + _seconds(record, "duration") if record.get("duration") else None
        audio, name = Audio(file, start, end), f"{name}-{round(start * 100):07d}"
    key = "_".join(str(record.get("id", name)).split())
    speaker = "_".join(str(record.get("speaker", key)).split())
    if not key or not speaker:
        raise InputError("the id and the speaker cannot be empty")
    text = record.get("text")
    if _SURROGATE.search(f"{key}{speaker}{text}"):
        raise InputError("the id, speaker or text has half of a \\u surrogate pair")
    return Utterance(
        key, speaker, place, None if text is None else tuple(words_of(str(text))), audio
    )


def _seconds(record: Mapping[str, Any], key: str) -> float:
    seconds: float = parse_scalar(str(record[key]), float, key)
    if seconds < 0:
        raise InputError(f"{key} cannot be {seconds}")
    return seconds
