"""Writing the utterances that were found, as a Kaldi data directory."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nnetbuild.data.formats.kaldi_directory import TABLE_FILES
from nnetbuild.data.utterances import Audio, Utterance
from nnetbuild.errors import InputError, quoted
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.guards import refuse_if_present
from nnetbuild.io.streams import is_command

LEFT_OUT_FILE = "left_out.tsv"


class LeftOut(NamedTuple):
    """A stretch of a recording, in seconds, and the words of the text that belong about there."""

    start: float
    end: float
    text: str


class Segmented(NamedTuple):
    """What became of one long utterance. All times are within its recording."""

    utterances: list[Utterance]
    left_out: list[LeftOut]
    seconds: float  # Of the whole.

    @property
    def kept_seconds(self) -> float:
        """How long the utterances last together."""
        spans = (item.audio for item in self.utterances if item.audio)
        return sum(audio.end - audio.start for audio in spans if audio.end)


def check_destination(directory: Path) -> None:
    """Refuse a data directory, unless it is an earlier result that nothing has been added to."""
    is_ours = (directory / LEFT_OUT_FILE).exists()
    refuse_if_present(directory, ["feats.scp"] if is_ours else TABLE_FILES, "a data directory")


def scp_entry(audio: Audio) -> str:
    """Return the entry of wav.scp that gives a recording."""
    if isinstance(audio.source, str):
        return audio.source
    if not isinstance(audio.source, Path):
        raise InputError("a shard set's audio cannot be named in wav.scp; give the original corpus")
    entry = str(audio.source.absolute())
    if is_command(entry) or entry.splitlines() != [entry.strip()]:
        raise InputError(f"wav.scp cannot name the file {quoted(entry)}; rename it")
    return entry


def write_data_directory(directory: Path, results: Sequence[tuple[str, Segmented]]) -> None:
    """Write the tables, given each result with the id of its recording."""
    tables: dict[str, set[str]] = {name: set() for name in ("segments", "text", "utt2spk")}
    entries = {}
    ids_by_speaker = defaultdict(list)
    for recording, result in results:
        for utterance in result.utterances:
            key, audio = utterance.id, utterance.audio
            assert audio
            entries[recording] = scp_entry(audio)
            channel = "" if audio.channel is None else f" {audio.channel}"
            tables["segments"].add(f"{key} {recording} {audio.start:.3f} {audio.end:.3f}{channel}")
            tables["utt2spk"].add(f"{key} {utterance.speaker}")
            if utterance.words is not None:
                tables["text"].add(" ".join([key, *utterance.words]))
            ids_by_speaker[utterance.speaker].append(key)
    tables["spk2utt"] = {" ".join([name, *sorted(ids)]) for name, ids in ids_by_speaker.items()}
    tables["wav.scp"] = {f"{recording} {entry}" for recording, entry in entries.items()}

    rows = (
        f"{recording}\t{start:.2f}\t{end:.2f}\t{text}"
        for recording, result in results
        for start, end, text in result.left_out
    )
    write_lines(directory / LEFT_OUT_FILE, ["recording\tstart\tend\ttext", *rows])
    # It comes last, so that an interrupted run leaves nothing that can be read as a corpus.
    (directory / "wav.scp").unlink(missing_ok=True)
    for name, lines in tables.items():
        write_lines(directory / name, sorted(lines))
