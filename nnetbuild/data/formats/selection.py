"""Some utterances of another corpus, with other transcripts. No audio or features are copied.

It is a folder with Kaldi's table `text`, and a file that names the corpus.
"""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from nnetbuild.data.formats.kaldi_directory import read_transcripts
from nnetbuild.data.utterances import Corpus, Utterance
from nnetbuild.errors import InputError, quoted
from nnetbuild.io.atomic import write_json, write_lines
from nnetbuild.io.locations import parse_location
from nnetbuild.io.records import blaming, read_record

VERSION = 1
_RECORD = "selection.json"
_TEXT = "text"


def write_selection(folder: Path, corpus: Path, utterances: Iterable[Utterance]) -> None:
    """Write a selection of the utterances of the corpus at a path, with the words they have now."""
    write_lines(folder / _TEXT, (" ".join([item.id, *item.transcript]) for item in utterances))
    source = source_of_selection(corpus) or corpus.absolute()
    write_json(folder / _RECORD, {"version": VERSION, "corpus": str(source)})


def source_of_selection(path: Path) -> Path | None:
    """Return where the corpus is that a selection is made from, or None if this is no selection."""
    if not os.path.isfile(path / _RECORD):
        return None
    record = read_record(path / _RECORD)
    with blaming(path / _RECORD):
        if record["version"] != VERSION:
            raise InputError("a later nnetbuild wrote this; upgrade to read it", path / _RECORD)
        return parse_location(record["corpus"])


def selected(folder: Path, source: Corpus) -> Corpus:
    """Return the part of its source that a selection holds. Its `path` stays the source's."""
    transcripts = read_transcripts(folder / _TEXT)
    chosen = [item for item in source.utterances if item.id in transcripts]
    if lost := transcripts.keys() - {item.id for item in chosen}:
        problem = f"{source.path} no longer has {quoted(min(lost))}; run 'nnetbuild prepare' again"
        raise InputError(problem, folder / _TEXT)
    if not chosen:
        raise InputError("there are no utterances", folder / _TEXT)
    return replace(
        source,
        utterances=tuple(replace(item, words=transcripts[item.id]) for item in chosen),
        further_files=(*source.further_files, folder / _TEXT),
    )
