"""Kaldi's data directory: a folder of tables, each with a key at the start of every line."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from nnetbuild.data.formats.base import CorpusFormat
from nnetbuild.data.utterances import Audio, Utterance
from nnetbuild.errors import InputError, located, quoted, some_of
from nnetbuild.io.streams import is_command
from nnetbuild.io.tables import resolve_entry
from nnetbuild.io.text import Place, read_keyed, words_of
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


class KaldiDirectoryFormat(CorpusFormat):
    """Reads a folder that has wav.scp or feats.scp. Every other table is optional."""

    @staticmethod
    def recognizes(path: Path) -> bool:
        return path.is_dir()

    def utterances(self, path: Path) -> Iterator[Utterance]:
        sources = self._read_sources(path)
        transcripts = _read_text_table(path / "text", sources)
        speakers = _read_speakers(path)
        originals = _read_pairs(path / "utt2uniq")
        for key, source in sources.items():
            if speakers and key not in speakers:
                raise InputError(f"utterance {quoted(key)} has no speaker in utt2spk", source.place)
            original = originals.get(key)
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
            return {
                key: _Source(place, features=self._resolve(entry, directory, place))
                for place, key, entry in read_keyed(directory / "feats.scp")
            }
        if not has_audio:
            raise InputError("a data directory needs wav.scp or feats.scp", directory)
        recordings = dict(self._read_recordings(directory))
        if (directory / "segments").exists():
            return dict(_read_segments(directory / "segments", recordings))
        return recordings

    def _read_recordings(self, directory: Path) -> Iterator[tuple[str, _Source]]:
        for place, key, entry in read_keyed(directory / "wav.scp"):
            if not entry:
                raise InputError(f"{quoted(key)} has no audio file", place)
            resolved = self._resolve(_without_quotes(entry), directory, place)
            yield key, _Source(place, Audio(resolved if is_command(resolved) else Path(resolved)))

    def _resolve(self, entry: str, directory: Path, place: Place) -> str:
        with located(place):
            return resolve_entry(entry, directory, allow_pipes=self.options.allow_pipes)


def read_transcripts(path: Path) -> dict[str, tuple[str, ...]]:
    """Return each utterance's words, from a table such as `text`."""
    return {key: tuple(words_of(text)) for _, key, text in read_keyed(path)}


def _without_quotes(entry: str) -> str:
    is_quoted = entry[0] == entry[-1] and entry[0] in "'\""
    return entry[1:-1] if is_quoted else entry


def _read_segments(path: Path, recordings: Mapping[str, _Source]) -> Iterator[tuple[str, _Source]]:
    for place, key, value in read_keyed(path):
        with located(place, f"utterance {quoted(key)}"):
            audio = _parse_segment(value.split(), recordings)
        yield key, _Source(place, audio)


def _parse_segment(fields: list[str], recordings: Mapping[str, _Source]) -> Audio:
    """Return the audio that the fields after the key in a line of `segments` mean."""
    if len(fields) != 3:
        raise InputError("expected: utterance recording start end")
    recording, *times = fields
    whole = recordings[recording].audio if recording in recordings else None
    if whole is None:
        raise InputError(f"the recording {quoted(recording)} is not in wav.scp")
    start, end = (parse_scalar(time, float, "a time") for time in times)
    if start < 0 or (end <= start and end != _END_OF_RECORDING):
        raise InputError(f"a segment cannot run from {start} to {end} seconds")
    return Audio(whole.source, start, None if end == _END_OF_RECORDING else end)


def _read_text_table(path: Path, sources: Mapping[str, _Source]) -> dict[str, tuple[str, ...]]:
    """Return the transcripts, if there are any, and warn of those that belong to no utterance."""
    transcripts = read_transcripts(path) if path.exists() else {}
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
    if (directory / "utt2spk").exists() or not (directory / "spk2utt").exists():
        return _read_pairs(directory / "utt2spk")
    lines = read_keyed(directory / "spk2utt")
    return {key: speaker for _, speaker, keys in lines for key in keys.split()}


def _read_pairs(path: Path) -> dict[str, str]:
    """Return a table that has two fields on each line, or nothing if there is no such file."""
    if not path.exists():
        return {}
    pairs = {}
    for place, key, value in read_keyed(path):
        field_count = 1 + len(value.split())
        if field_count != 2:
            raise InputError(f"expected two fields, found {field_count}", place)
        pairs[key] = value
    return pairs
