"""Making a shard set: checking what goes in it, and putting it in place whole."""

import heapq
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from operator import attrgetter
from pathlib import Path

from nnetbuild.data.shards.index import (
    INDEX_FILE,
    STATISTICS_FILE,
    UTTERANCE_FILE,
    Index,
    check_names,
)
from nnetbuild.data.shards.sets import ShardSet, is_shard_set
from nnetbuild.data.shards.writing import write_set
from nnetbuild.data.utterances import Corpus
from nnetbuild.errors import InputError
from nnetbuild.io.atomic import owned_directory

_LONGEST_STAGING_STEM = 200  # File systems allow names of 255 bytes.


def make_shards(
    corpora: Sequence[Corpus],
    out: Path,
    count: int,
    side_files: Sequence[tuple[str, Path]],
    *,
    force: bool = False,
) -> Index:
    """Pack corpora into `count` shards in the folder `out`, and return the set's index.

    Each side file comes with its name in the set. `out` appears whole or not at all, and only with
    `force` does it replace a different set.
    """
    _check_corpora(corpora, count)
    check_names([UTTERANCE_FILE, STATISTICS_FILE, *(name for name, _ in side_files)])
    old_index = _index_to_replace(out)
    if old_index and len(old_index.shards) != count and not force:
        raise _taken(out)
    target = out.resolve()
    with _staging_beside(target) as staging:
        try:
            index = write_set(corpora, staging / "new", count, dict(side_files))
            if _index_to_replace(out):  # Files may have been put there meanwhile.
                if old_index != index and not force:
                    raise _taken(out)
                target.rename(staging / "old")
            (staging / "new").rename(target)
        except OSError as error:
            error.filename = error.filename or str(out)
            raise
    return index


@contextmanager
def _staging_beside(target: Path) -> Iterator[Path]:
    """Yield a hidden folder that no other process is using, and delete it afterwards."""
    staging = target.with_name(f".{target.name[:_LONGEST_STAGING_STEM]}.partial")
    with owned_directory(staging):
        try:
            for leftover in ("new", "old"):  # Of a run that was killed.
                shutil.rmtree(staging / leftover, ignore_errors=True)
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _taken(out: Path) -> InputError:
    return InputError("a different shard set is here; choose another folder, or add --force", out)


def _check_corpora(corpora: Sequence[Corpus], count: int) -> None:
    """Refuse corpora of different kinds, with an id in common, or too small for `count` shards."""
    for corpus in corpora:
        if corpus.has_features != corpora[0].has_features:
            raise InputError(
                f"of this and {corpora[0].path}, one has features and the other only audio; "
                "a shard set holds one kind (--audio takes the audio of both)",
                corpus.path,
            )
    utterances = heapq.merge(*(corpus.utterances for corpus in corpora), key=attrgetter("id"))
    for first, second in pairwise(utterances):
        if first.id == second.id:
            raise InputError(f"{second.subject} is in {first.place} too", second.place)
    total = sum(len(corpus.utterances) for corpus in corpora)
    if count > total:
        raise InputError(f"--num-shards is {count}, but there are only {total} utterances")


def _index_to_replace(out: Path) -> Index | None:
    """Return the index of the set in `out`, if there is one. It must hold nothing else."""
    if not out.exists():
        return None
    if not out.is_dir():
        raise InputError("this is a file; give a new folder for the shards", out)
    index = ShardSet.open(out).index if is_shard_set(out) else None
    listed = _paths_of(index) if index else set()
    for path in out.rglob("*"):
        name = path.relative_to(out)
        if name not in listed:
            raise InputError(f"this folder has other files, such as {name}; give a new one", out)
    return index


def _paths_of(index: Index) -> set[Path]:
    """Return the relative paths of all of a set's files and folders."""
    files = {Path(INDEX_FILE), *(Path(file.name) for file in index.everything)}
    return files | {folder for file in files for folder in file.parents}
