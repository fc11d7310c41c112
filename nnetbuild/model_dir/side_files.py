"""The files of a model's directories that travel with a shard set."""

import logging
from collections.abc import Sequence
from pathlib import Path

from nnetbuild.data.corpus import Corpus
from nnetbuild.data.shards.choosing_side_files import require_files, walk
from nnetbuild.errors import InputError, quoted, some_of
from nnetbuild.features.recorded import recorded_options
from nnetbuild.graph.lang import marks_of_lang
from nnetbuild.io.reader import Reader
from nnetbuild.io.tables import read_archive
from nnetbuild.io.text import read_text
from nnetbuild.model_dir.alignments import AlignmentDirectory
from nnetbuild.model_dir.graph import GraphDirectory

log = logging.getLogger(__name__)

NamedFiles = list[tuple[str, Path]]  # Each file with its name in the set.


def lang_files(lang: Path) -> NamedFiles:
    """Return all the files of a lang directory, having checked that it is one."""
    require_files(marks_of_lang(lang))
    return list(walk("lang", lang))


def graph_files(graph: Path) -> NamedFiles:
    """Return all the files of a graph directory, having checked that it is one."""
    directory = GraphDirectory(graph)
    require_files(directory.required_files())
    return list(walk("graph", directory.root))


def alignment_files(ali: Path, corpora: Sequence[Corpus]) -> NamedFiles:
    """Return the files of an alignment directory, having checked that it is for these corpora."""
    directory = AlignmentDirectory.at(ali)
    require_files([directory.model_file])
    archives = directory.require_archives()
    aligned = {key for file in archives for key, _ in read_archive(file, Reader.integers)}
    ids = [utterance.id for corpus in corpora for utterance in corpus.utterances]
    missing = [key for key in ids if key not in aligned]
    if len(missing) == len(ids):
        raise InputError(f"no utterance of the data, such as {quoted(ids[0])}, is aligned", ali)
    if missing:
        log.warning("%d utterances have no alignment: %s", len(missing), some_of(missing))
    return [(f"ali/{file.name}", file) for file in archives + directory.model_files()]


def feature_options_files(corpora: Sequence[Corpus]) -> NamedFiles:
    """Return the file, if any, that records the corpora's features, which must be alike."""
    recorded = (recorded_options(corpus.path) for corpus in corpora if corpus.has_features)
    paths = [path for path in recorded if path]
    if not paths:
        return []
    first = paths[0]
    for path in paths:
        if path.name != first.name or _flags_in(path) != _flags_in(first):
            raise InputError(f"these features were not made like those of {first}", path)
    return [(f"conf/{first.name}", first)]


def _flags_in(path: Path) -> list[str]:
    return sorted(read_text(path).split())
