"""Choosing the side files of a new shard set."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnetbuild.data.corpus import Corpus
from nnetbuild.data.shards.index import STATISTICS_FILE, UTTERANCE_FILE, check_names
from nnetbuild.errors import InputError, located, quoted, some_of
from nnetbuild.features.options import recorded_options
from nnetbuild.io.reader import Reader
from nnetbuild.io.tables import read_archive
from nnetbuild.io.text import read_text
from nnetbuild.model_dir.subsampling import SUBSAMPLING_FILE

log = logging.getLogger(__name__)

_BESIDE_ALIGNMENTS = (
    *("final.mdl", "tree", "phones.txt", "num_jobs", "cmvn_opts", "cepstra.mat"),
    SUBSAMPLING_FILE,
)


@dataclass(frozen=True, kw_only=True)
class Extras:
    lexicon: Path | None = None
    lm: Path | None = None
    tree: Path | None = None
    lang: Path | None = None
    graph: Path | None = None
    ali: Path | None = None
    others: Sequence[tuple[str, Path]] = ()  # Files or folders, with their names in the set.

    def files(self, corpora: Sequence[Corpus]) -> dict[str, Path]:
        """By their names in the set."""
        found = [*self._given(corpora), *_feature_options(corpora)]
        check_names([UTTERANCE_FILE, STATISTICS_FILE, *(name for name, _ in found)])
        return dict(found)

    def _given(self, corpora: Sequence[Corpus]) -> Iterator[tuple[str, Path]]:
        for name, path in (
            ("lexicon.txt", self.lexicon),
            ("lm.arpa", self.lm),
            ("tree", self.tree),
        ):
            if path:
                _require(path)
                yield name + (".gz" if path.suffix == ".gz" else ""), path
        for name, path, mark in (("lang", self.lang, "L.fst"), ("graph", self.graph, "HCLG.fst")):
            if path:
                _require(path / mark, path / "words.txt")
                yield from _walk(name, path)
        if self.ali:
            yield from ((f"ali/{file.name}", file) for file in _alignments(self.ali, corpora))
        for name, path in self.others:
            yield from _walk(name, path)


def _require(*paths: Path) -> None:
    for path in paths:
        if not os.path.isfile(path):
            raise InputError("there is no such file", path)


def _walk(name: str, path: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[str, Path]]:
    """Links are followed, as Kaldi's directories are full of them. Hidden files are left out."""
    with located(path):
        check_names([name])
        if name.endswith(".tar"):
            raise InputError("in a shard set only the shards are called *.tar")
    if not os.path.isdir(path):
        _require(path)
        yield name, path
        return
    if path.resolve() in above:
        raise InputError("this link leads back to a folder above it", path)
    children = [child for child in sorted(path.iterdir()) if not child.name.startswith(".")]
    if not children and not above:
        raise InputError("this folder is empty", path)
    for child in children:
        yield from _walk(f"{name}/{child.name}", child, (*above, path.resolve()))


def _alignments(ali: Path, corpora: Sequence[Corpus]) -> list[Path]:
    _require(ali / "final.mdl")
    archives = sorted(ali.glob("ali.*.gz"))
    if not archives:
        raise InputError("there is no ali.*.gz here", ali)
    aligned = {key for file in archives for key, _ in read_archive(str(file), Reader.integers)}
    keys = [utterance.id for corpus in corpora for utterance in corpus.utterances]
    missing = [key for key in keys if key not in aligned]
    if len(missing) == len(keys):
        raise InputError(f"no utterance of the data, such as {quoted(keys[0])}, is aligned", ali)
    if missing:
        log.warning("%d utterances have no alignment: %s", len(missing), some_of(missing))
    return [*archives, *(ali / name for name in _BESIDE_ALIGNMENTS if (ali / name).is_file())]


def _feature_options(corpora: Sequence[Corpus]) -> Iterator[tuple[str, Path]]:
    paths = [path for c in corpora if c.has_features and (path := recorded_options(c.path))]
    flags = [(path.name, sorted(read_text(path).split())) for path in paths]
    for path, own in zip(paths, flags, strict=True):
        if own != flags[0]:
            raise InputError(f"these features were not made like those of {paths[0]}", path)
    if paths:
        yield f"conf/{paths[0].name}", paths[0]
