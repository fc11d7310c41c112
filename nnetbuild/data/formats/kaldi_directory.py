"""Kaldi's data directory: a folder of tables, each with a key at the start of every line."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from nnetbuild.data.formats.base import CorpusFormat
from nnetbuild.data.utterances import Audio, Utterance, transcript_of
from nnetbuild.errors import InputError, located, quoted, some_of
from nnetbuild.io.keys import Spellings, composed, respelled
from nnetbuild.io.script_checks import refuse_cut_offset, roots_for, warn_of_namesakes
from nnetbuild.io.streams import is_command, split_offset
from nnetbuild.io.tables import EntryResolver, entry_file_name
from nnetbuild.io.text import Place, read_keyed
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
_END_OF_RECORDING = -1  # As a segment's end.


class _Source(NamedTuple):
    """An utterance's audio or features, and the line that lists them."""

    place: Place
    audio: Audio | None = None
    features: str | None = None


class Segment(NamedTuple):
    """A line of `segments`. Its times are in seconds."""

    place: Place
    recording: str
    start: float
    end: float | None  # None for the recording's end.
    channel: int | None


class KaldiDirectoryFormat(CorpusFormat):
    """Reads a folder that has wav.scp or feats.scp. Every other table is optional."""

    @staticmethod
    def recognizes(path: Path) -> bool:
        return path.is_dir()

    def utterances(self, path: Path) -> Iterator[Utterance]:
        sources = self._read_sources(path)
        transcripts = _read_text_table(path / "text", sources)
        speakers = respelled(_read_speakers(path), sources)
        originals = respelled(_read_originals(path / "utt2uniq"), sources)
        spelling = Spellings(sources)
        for key, source in sources.items():
            if speakers and key not in speakers:
                raise InputError(f"utterance {quoted(key)} has no speaker in utt2spk", source.place)
            original = spelling(originals.get(key, key))
            yield Utterance(
                id=key,
                speaker=speakers.get(key, key),
                place=source.place,
                words=transcripts.get(key),
                audio=source.audio,
                features=source.features,
                copy_of=None if original == key else original,
            )

    def _read_sources(self, directory: Path) -> dict[str, _Source]:
        """Return each utterance's features, or else its audio."""
        has_audio = (directory / "wav.scp").exists()
        wants_audio = self.options.prefer_audio and has_audio
        if (directory / "feats.scp").exists() and not wants_audio:
            lines = self._read_script(directory / "feats.scp")
            return {key: _Source(place, features=entry) for place, key, entry in lines}
        if not has_audio:
            raise InputError("a data directory needs wav.scp or feats.scp", directory)
        recordings = dict(self._read_recordings(directory))
        if (directory / "segments").exists():
            return dict(_cut_segments(directory / "segments", recordings))
        return recordings

    def _read_recordings(self, directory: Path) -> Iterator[tuple[str, _Source]]:
        for place, key, entry in self._read_script(directory / "wav.scp"):
            if not entry:
                raise InputError(f"{quoted(key)} has no audio file", place)
            yield key, _Source(place, Audio(_audio_source(entry)))

    def _read_script(self, script: Path) -> Iterator[tuple[Place, str, str]]:
        """Yield the place, key and resolved entry of each line of an scp."""
        refuse_cut_offset(script)
        resolve = EntryResolver(script.parent, allow_pipes=self.options.allow_pipes)
        places: dict[str, Place] = {}
        for place, key, written in read_keyed(script):
            entry = _without_quotes(written)
            if not entry.startswith("/") and (file := entry_file_name(entry)):
                places.setdefault(file, place)
            with located(place):
                resolved = resolve(entry)
            yield place, key, resolved
        warn_of_namesakes(places, roots_for(script.parent))


def has_tables(path: Path) -> bool:
    """Say whether a path is a folder that lists its audio or features as Kaldi does."""
    return any((path / name).exists() for name in ("wav.scp", "feats.scp"))


def read_transcripts(path: Path) -> dict[str, tuple[str, ...]]:
    """Return each utterance's words, from a table such as `text`."""
    return {key: transcript_of(text) for _, key, text in read_keyed(path)}


def _without_quotes(entry: str) -> str:
    is_quoted = entry.startswith(("'", '"')) and entry[0] == entry[-1]
    return entry[1:-1] if is_quoted else entry


def _audio_source(entry: str) -> Path | str:
    """Return a path, or the entry itself if it is a command or an offset in an archive."""
    is_in_archive = split_offset(entry)[0] != entry and not os.path.exists(entry)
    return entry if is_in_archive or is_command(entry) else Path(entry)


def read_segments(path: Path) -> dict[str, Segment]:
    """Return the segment of each utterance."""
    segments = {}
    for place, key, value in read_keyed(path):
        with located(place, f"utterance {quoted(key)}"):
            segments[key] = _parse_segment(value.split(), place)
    return segments


def _parse_segment(fields: list[str], place: Place) -> Segment:
    """Return what the fields after the key in a line of `segments` mean."""
    if len(fields) not in (3, 4):
        raise InputError("expected: utterance recording start end, and perhaps a channel")
    start, end = (parse_scalar(time, float, "a time") for time in fields[1:3])
    if start < 0 or (end <= start and end != _END_OF_RECORDING):
        raise InputError(f"a segment cannot run from {start} to {end} seconds")
    channel = parse_scalar(fields[3], int, "the channel") if fields[3:] else None
    if (channel or 0) < 0:
        raise InputError(f"there is no channel {channel}; they are counted from 0")
    return Segment(place, fields[0], start, None if end == _END_OF_RECORDING else end, channel)


def _cut_segments(path: Path, recordings: Mapping[str, _Source]) -> Iterator[tuple[str, _Source]]:
    spelling = Spellings(recordings)
    for key, (place, name, start, end, channel) in read_segments(path).items():
        recording = recordings.get(spelling(name))
        if not recording or not recording.audio:
            problem = f"the recording {quoted(name)} is not in wav.scp"
            raise InputError(f"utterance {quoted(key)}: {problem}", place)
        yield key, _Source(place, Audio(recording.audio.source, start, end, channel))


def _read_text_table(path: Path, sources: Mapping[str, _Source]) -> dict[str, tuple[str, ...]]:
    """Return the transcripts, if there are any, and warn of those that belong to no utterance."""
    if not path.exists():
        return {}
    transcripts = respelled(read_transcripts(path), sources)
    if not transcripts:
        log.warning("%s is empty, so no utterance has a transcript", path)
    unheard = [key for key in transcripts if key not in sources]
    if unheard:
        log.warning(
            "%s: %d transcripts have no audio or features, and are left out: %s",
            path,
            len(unheard),
            some_of(unheard),
        )
    return transcripts


def _read_speakers(directory: Path) -> dict[str, str]:
    """Return each utterance's speaker, from utt2spk or else spk2utt, or nothing without them."""
    if (directory / "utt2spk").exists():
        return read_utt2spk(directory / "utt2spk")
    path = directory / "spk2utt"
    if not path.exists():
        return {}
    return _checked(
        ((key, name) for _, name, keys in read_keyed(path) for key in keys.split()), path
    )


def read_utt2spk(path: Path) -> dict[str, str]:
    """Return each utterance's speaker. There must be at least one."""
    return _checked(_read_pairs(path), path)


def _checked(pairs: Iterable[tuple[str, str]], path: Path) -> dict[str, str]:
    """Return a table of speakers that is not empty, with one spelling of each."""
    first_spellings: dict[str, str] = {}
    speakers = {key: first_spellings.setdefault(composed(name), name) for key, name in pairs}
    if not speakers:
        raise InputError("it is empty; fill it in, or do without it", path)
    return speakers


def _read_originals(path: Path) -> dict[str, str]:
    """Return the utterance that each copy is of, if there is such a table."""
    return {key: value for key, value in _read_pairs(path) if key != value} if path.exists() else {}


def _read_pairs(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the lines of a table that has two fields on each."""
    for place, key, value in read_keyed(path):
        field_count = 1 + len(value.split())
        if field_count != 2:
            raise InputError(f"expected two fields, found {field_count}", place)
        yield key, value
