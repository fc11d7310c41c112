"""Reading a corpus, in whichever format it has.

To add a format, write a subclass of `CorpusFormat` in formats/, and list it in `FORMATS`.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nnetbuild.data.formats.audio_folder import AudioFolderFormat
from nnetbuild.data.formats.base import CorpusFormat, ReadOptions
from nnetbuild.data.formats.common_voice import CommonVoiceFormat
from nnetbuild.data.formats.kaldi_directory import (
    TABLE_FILES,
    KaldiDirectoryFormat,
    read_transcripts,
    read_utt2spk,
)
from nnetbuild.data.formats.lhotse import LhotseFormat
from nnetbuild.data.formats.librispeech import LibriSpeechFormat
from nnetbuild.data.formats.manifest import ManifestFormat
from nnetbuild.data.formats.selection import selected, source_of_selection
from nnetbuild.data.formats.shard_set import ShardSetFormat
from nnetbuild.data.formats.spreadsheet import SpreadsheetFormat
from nnetbuild.data.utterances import Audio, Corpus, Utterance
from nnetbuild.errors import InputError
from nnetbuild.io.locations import as_location

__all__ = [
    "TABLE_FILES",
    "Audio",
    "Corpus",
    "Utterance",
    "read_corpora",
    "read_corpus",
    "read_transcripts",
    "read_utt2spk",
]

# The first that recognises a path reads it. The last two take any file and any folder.
FORMATS: list[type[CorpusFormat]] = [
    ShardSetFormat,
    LibriSpeechFormat,
    CommonVoiceFormat,
    SpreadsheetFormat,
    LhotseFormat,
    AudioFolderFormat,
    ManifestFormat,
    KaldiDirectoryFormat,
]


def read_corpus(
    path: Path, *, prefer_audio: bool = False, allow_pipes: bool = False, channel: int | None = None
) -> Corpus:
    """Return the corpus at a path or URL. `read_corpora` explains the options."""
    return read_corpora(
        [path], prefer_audio=prefer_audio, allow_pipes=allow_pipes, channel=channel
    )[0]


def read_corpora(
    paths: Sequence[Path],
    *,
    prefer_audio: bool = False,
    allow_pipes: bool = False,
    channel: int | None = None,
) -> list[Corpus]:
    """Return the corpus at each path. Ids that are made from file names differ across them all.

    A `channel` asks for the audio, and only that channel of it. `ReadOptions` explains the rest.
    """
    options = ReadOptions(prefer_audio=prefer_audio or channel is not None, allow_pipes=allow_pipes)
    locations = [as_location(path) for path in paths]
    sources = {path: source_of_selection(path) or path for path in locations}
    format_by_path = {path: _format_of(path) for path in sources.values()}
    readers = {}
    for corpus_format in FORMATS:
        its_paths = [path for path in format_by_path if format_by_path[path] is corpus_format]
        readers[corpus_format] = corpus_format(its_paths, options)
    corpora = []
    for path in locations:
        corpus = readers[format_by_path[sources[path]]].read(sources[path])
        corpora.append(corpus if sources[path] == path else selected(path, corpus))
    return corpora if channel is None else [_on_channel(corpus, channel) for corpus in corpora]


def _on_channel(corpus: Corpus, channel: int) -> Corpus:
    utterances = []
    for utterance in corpus.utterances:
        audio = utterance.audio
        if audio is None:
            raise InputError("--channel is given, but there are only features here", corpus.path)
        if audio.channel not in (None, channel):
            problem = f"{utterance.subject} is on channel {audio.channel}; leave out --channel"
            raise InputError(problem, utterance.place)
        utterances.append(replace(utterance, audio=replace(audio, channel=channel)))
    return replace(corpus, utterances=tuple(utterances))


def _format_of(path: Path) -> type[CorpusFormat]:
    for corpus_format in FORMATS:
        if corpus_format.recognizes(path):
            return corpus_format
    raise InputError("there is no such data directory or manifest", path)
