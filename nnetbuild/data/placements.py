"""Where each utterance lies in its recording, for results that are wanted by recording."""

import logging
from pathlib import Path
from typing import NamedTuple

from nnetbuild.data.formats.kaldi_directory import has_tables, read_segments
from nnetbuild.data.utterances import Corpus, Utterance
from nnetbuild.errors import InputError
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.keys import respelled
from nnetbuild.io.reads import is_present
from nnetbuild.io.text import read_keyed, read_lines

log = logging.getLogger(__name__)

_SEGMENTS = "segments"
_CHANNELS = "reco2file_and_channel"


class Placement(NamedTuple):
    """A recording and its channel, as a CTM names them, and a start in seconds."""

    recording: str
    channel: str
    start: float


def read_placements(corpus: Corpus) -> dict[str, Placement]:
    """Return each utterance's placement, from Kaldi's tables or from a manifest's offsets."""
    if corpus.shards:
        raise InputError("a shard set does not say where its segments came from", corpus.path)
    if not has_tables(corpus.path):
        return {utterance.id: _in_its_file(utterance) for utterance in corpus.utterances}
    if (corpus.path / _SEGMENTS).exists():
        placements = _from_segments(corpus)
    else:
        log.warning("%s has no segments, so each utterance counts as a recording", corpus.path)
        placements = {
            utterance.id: Placement(utterance.id, _channel_name(utterance), 0.0)
            for utterance in corpus.utterances
        }
    table = corpus.path / _CHANNELS
    return _renamed(placements, table) if table.exists() else placements


def recording_ids(corpus: Corpus) -> dict[str, str]:
    """Return each utterance's recording as `segments` names it. Without that, it is its own."""
    if is_present(corpus.path / _SEGMENTS):
        return {key: placement.recording for key, placement in _from_segments(corpus).items()}
    return {utterance.id: utterance.id for utterance in corpus.utterances}


def copy_placements(source: Path | None, target: Path) -> None:
    """Give the data directory `target` the tables of placements that `source` has, and no other."""
    for name in (_SEGMENTS, _CHANNELS):
        if source and (source / name).is_file():
            lines = [line for _, line in read_lines(source / name) if line.strip()]
            write_lines(target / name, sorted(lines))
        else:
            (target / name).unlink(missing_ok=True)


def _in_its_file(utterance: Utterance) -> Placement:
    audio = utterance.audio
    assert audio is not None
    return Placement(Path(str(audio.source)).stem, _channel_name(utterance), audio.start)


def _channel_name(utterance: Utterance, stated: int | None = None) -> str:
    """Return the utterance's channel, which a CTM counts from 1."""
    channel = utterance.audio.channel if utterance.audio else stated
    return str((channel or 0) + 1)


def _from_segments(corpus: Corpus) -> dict[str, Placement]:
    segments = respelled(
        read_segments(corpus.path / _SEGMENTS), (utterance.id for utterance in corpus.utterances)
    )
    placements = {}
    for utterance in corpus.utterances:
        if utterance.id not in segments:
            raise InputError(f"{utterance.subject} is not in segments", utterance.place)
        segment = segments[utterance.id]
        channel = _channel_name(utterance, segment.channel)
        placements[utterance.id] = Placement(segment.recording, channel, segment.start)
    return placements


def _renamed(placements: dict[str, Placement], table: Path) -> dict[str, Placement]:
    """Return the placements with the file and the channel that `table` gives for each recording."""
    names = {}
    for place, recording, value in read_keyed(table):
        names[recording] = value.split()
        if len(names[recording]) != 2:
            raise InputError("expected: recording file channel", place)
    names = respelled(names, (placement.recording for placement in placements.values()))
    renamed = {}
    for key, (recording, _, start) in placements.items():
        if recording not in names:
            raise InputError(f"there is no line for the recording {recording}", table)
        file, channel = names[recording]
        renamed[key] = Placement(file, channel, start)
    return renamed
