"""A folder of recordings, each with its transcript beside it in a file of the same name."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from nnetbuild.data.formats.kaldi_directory import TABLE_FILES
from nnetbuild.data.formats.listing import ListingFormat, Row, segment_id
from nnetbuild.data.formats.transcript_files import READERS
from nnetbuild.errors import InputError, some_of
from nnetbuild.io.keys import composed
from nnetbuild.io.text import Place

log = logging.getLogger(__name__)

# Of several recordings with one name, the first in this order is used.
_AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".aiff", ".aif", ".sph", ".au", ".caf", ".opus", ".ogg", ".oga", ".mp3"),
    *(".m4a", ".m4b", ".aac", ".wma", ".amr", ".mka"),
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".3gp", ".mpg"),
)
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")

Name = tuple[Path, str]  # A folder, and what the files of one recording begin with.


class AudioFolderFormat(ListingFormat):
    """Reads a folder and all below it. Each folder in it is a speaker."""

    @staticmethod
    def recognizes(path: Path) -> bool:
        if not path.is_dir() or any((path / name).is_file() for name in TABLE_FILES):
            return False
        return any(file.suffix.lower() in _AUDIO_SUFFIXES for file in _walk(path))

    def rows(self, path: Path) -> Iterator[Row]:
        root = path.absolute()
        files = list(_walk(root))
        recordings = _recordings(files)
        transcripts = _transcripts(files, recordings)
        tables = [str(file) for file in files if file.suffix.lower() in _TABLE_SUFFIXES]
        if tables and not transcripts:
            log.warning("%s has no transcripts; as the data, give %s", path, some_of(tables))
        common = Path(os.path.commonpath([folder for folder, _ in recordings]))
        for name, audio in recordings.items():
            folders = audio.parent.relative_to(common).parts or audio.parent.relative_to(root).parts
            yield from _rows_of(audio, transcripts.get(name), folders[0] if folders else None)


def _rows_of(audio: Path, transcript: Path | None, speaker: str | None) -> Iterator[Row]:
    if transcript is None:
        yield Row(Place(str(audio), 1), audio, speaker=speaker)
        return
    starts: Counter[str] = Counter()
    stretches = list(READERS[transcript.suffix.lower()](transcript))
    is_dialogue = len({stretch.speaker for stretch in stretches} - {None}) > 1
    for place, text, voice, start, end in stretches:
        if start is None:
            yield Row(place, audio, text, speaker=speaker)
            continue
        usual_id = segment_id(audio, start)
        starts[usual_id] += 1  # Two speakers may start together.
        key = f"{usual_id}-{starts[usual_id]}" if starts[usual_id] > 1 else None
        name = (voice or speaker) if is_dialogue else (speaker or voice)
        yield Row(place, audio, text, key, name or audio.stem, start, end)


def _walk(root: Path) -> Iterator[Path]:
    """Yield the files below a folder, in order, less hidden ones. Links are followed once."""
    visited = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if os.path.realpath(folder) in visited:
            subfolders.clear()
            continue
        visited.add(os.path.realpath(folder))
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def _recordings(files: Sequence[Path]) -> dict[Name, Path]:
    audio = [file for file in files if file.suffix.lower() in _AUDIO_SUFFIXES]
    audio.sort(key=lambda file: _AUDIO_SUFFIXES.index(file.suffix.lower()), reverse=True)
    return {(file.parent, composed(file.stem)): file for file in audio}


def _transcripts(files: Sequence[Path], recordings: dict[Name, Path]) -> dict[Name, Path]:
    """Return each recording's transcript, which for a.wav may also be a.wav.txt or a.en.srt."""
    ranked: dict[Name, dict[tuple[int, int], list[Path]]] = defaultdict(lambda: defaultdict(list))
    unheard = []
    for file in files:
        if file.suffix.lower() in READERS:
            names = [(file.parent, composed(stem)) for stem in (file.stem, Path(file.stem).stem)]
            if name := next((name for name in names if name in recordings), None):
                rank = list(READERS).index(file.suffix.lower()), names.index(name)
                ranked[name][rank].append(file)
            else:
                unheard.append(str(file))
    if unheard and ranked:
        log.warning("%d transcripts have no audio: %s", len(unheard), some_of(unheard))
    chosen = {}
    for name, by_rank in ranked.items():
        chosen[name], *rivals = by_rank[min(by_rank)]
        if rivals:
            problem = f"both this and {rivals[0].name} could be the transcript; move one away"
            raise InputError(problem, chosen[name])
    return chosen
