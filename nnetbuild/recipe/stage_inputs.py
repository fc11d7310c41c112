"""The files and settings that stages depend on, for their fingerprints.

Their order and form are part of every work directory's stamps: a change makes old work look stale.
"""

from functools import lru_cache
from pathlib import Path
from typing import Any

from nnetbuild.config.lines import parse_lines
from nnetbuild.config.options import find_file
from nnetbuild.data.corpus import TABLE_FILES, Corpus, Utterance
from nnetbuild.features.ivector.tables import IvectorOptions
from nnetbuild.io.tables import entry_file_name
from nnetbuild.io.text import read_lines
from nnetbuild.model_dir.alignments import AlignmentDirectory
from nnetbuild.nnet.files.sources import is_config
from nnetbuild.settings import changed_values

_OPTIONS_THAT_NAME_FILES = ("matrix", "scales", "vector", "bias", "affine-transform-file")


def source_file(utterance: Utterance) -> str | None:
    """Return the audio file or the archive that holds an utterance, unless a command gives it."""
    source = utterance.audio.stored if utterance.audio else utterance.features or ""
    if isinstance(source, str):
        name = entry_file_name(source)
        return name and _tidied(name)
    return utterance.audio.file_name if utterance.audio else None


@lru_cache(maxsize=1)  # Many utterances in a row are in one archive.
def _tidied(name: str) -> str:
    return str(Path(name))


def files_of_corpus(corpus: Corpus) -> list[Path | str]:
    """Return a corpus's tables, and the audio files or archives that they point to."""
    if corpus.shards:
        return [*corpus.shards.fingerprint_files(), *corpus.further_files]
    tables = [corpus.path / name for name in TABLE_FILES] if corpus.path.is_dir() else [corpus.path]
    listings = (Path(utterance.place.path) for utterance in corpus.utterances)
    if corpus.path.is_dir() and not any(map(Path.exists, tables)):
        tables = list(dict.fromkeys(listings))
    sources = dict.fromkeys(map(source_file, corpus.utterances))
    return [*tables, *filter(None, sources), *corpus.further_files]


def files_of_alignments(folder: Path) -> list[Path]:
    """Return the files of an alignment directory that training depends on."""
    alignments = AlignmentDirectory.at(folder)
    files = [alignments.files.model, *alignments.archives()]
    if alignments.files.subsampling.exists():
        files.append(alignments.files.subsampling)
    return files


def config_content(net: Path) -> list[tuple[str, dict[str, str]]]:
    """Return each line's keyword and values, so that a new comment does not mean training again.

    A model, as opposed to a config, has none.
    """
    if not is_config(net):
        return []
    variables = {name: f"<{name}>" for name in ("feat_dim", "num_targets")}
    return [(line.keyword, dict(line.values)) for line in parse_lines(read_lines(net), variables)]


def files_of_net(net: Path) -> list[Path]:
    """Return a model's own file, or the files of matrices that a config names."""
    lines = config_content(net)
    if not lines:
        return [net]
    names = [
        values[option]
        for _, values in lines
        for option in _OPTIONS_THAT_NAME_FILES
        if option in values
    ]
    paths = (find_file(name, net.parent) for name in names)
    return [path for path in paths if path]


def ivector_settings(options: IvectorOptions) -> list[dict[str, Any]]:
    """Return the options in a list, which is empty if no i-vectors are used."""
    return [changed_values(options)] if options.table else []
