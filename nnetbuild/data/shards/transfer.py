"""Copying a shard set to a store, and checking one."""

import operator
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import compress
from pathlib import Path
from typing import TypeVar

from nnetbuild.data.shards.cache import lease
from nnetbuild.data.shards.index import INDEX_FILE, File, Shard
from nnetbuild.data.shards.sets import ShardSet
from nnetbuild.data.shards.store import Store
from nnetbuild.errors import InputError
from nnetbuild.progress import tracked

T = TypeVar("T")

# Another set's index differs from this one's in two checksums at least, which is far more.
_MOST_DAMAGED_BYTES = 16


def verify(shards: ShardSet, jobs: int) -> list[str]:
    """Return a message for each bad file. The store itself is read, never the cache."""
    store = shards.store
    files = shards.index.everything
    problems = _map_in_threads(store.problem, files, jobs, "verifying")
    return [
        f"{store.root / file.name}: this file {problem}"
        for file, problem in zip(files, problems, strict=True)
        if problem
    ]


def upload(shards: ShardSet, target: Store, jobs: int, *, force: bool = False) -> list[File]:
    """Send the files of a local set that `target` lacks, `jobs` at a time, and return them.

    The index goes last, so a set that has one is whole. Only with `force` is a file replaced that
    may be something else of the user's.
    """
    source = shards.store
    if not source.is_local:
        raise InputError("give the local folder first, and then the URL", source.root)
    if target.is_local and target.root.is_file():
        raise InputError("this is a file; give a folder or a URL", target.root)
    index = File.of(source.root / INDEX_FILE, INDEX_FILE)
    has_index = _is_there(index, source, target)
    may_replace = has_index or force  # Under this set's index, a file that differs is damaged.
    if not (may_replace or _is_free(index, source, target) or _is_damaged(index, source, target)):
        raise _taken("a different index is here", target.root / INDEX_FILE)

    def is_needed(file: File) -> bool:
        lease(source, [file])  # This checks the file, so that damage does not spread.
        if _is_there(file, source, target):
            return False
        # A shard has its checksum in its name, so no one else's file is called that.
        if may_replace or isinstance(file, Shard) or _is_free(file, source, target):
            return True
        raise _taken("a different file is here", target.root / file.name)

    def send(file: File) -> None:
        target.send(source.root / file.name, file.name)

    files = shards.index.everything
    missing = list(compress(files, _map_in_threads(is_needed, files, jobs, "comparing")))
    _map_in_threads(send, missing, jobs, "uploading")
    if has_index:
        return missing
    send(index)
    return [*missing, index]


def _taken(problem: str, where: Path) -> InputError:
    return InputError(f"{problem}; choose another URL, or add --force to replace it", where)


def _is_there(file: File, source: Store, target: Store) -> bool:
    """Say whether the target has a good copy of `file`. It is downloaded only as a last resort."""
    if target.size(file.name) != file.size:
        return False
    return target.vouches_for(file.name, source.root / file.name) or not target.problem(file)


def _is_free(file: File, source: Store, target: Store) -> bool:
    """Say whether the name is unused, or holds only the start of `file`, from a broken upload."""
    size = target.size(file.name) or 0
    if size > file.size:
        return False
    with (source.root / file.name).open("rb") as original:
        return all(piece == original.read(len(piece)) for piece in target.pieces(file.name, size))


def _is_damaged(index: File, source: Store, target: Store) -> bool:
    """Say whether the target's index is this one with a few bytes changed."""
    if target.size(index.name) != index.size:
        return False
    original = b"".join(source.pieces(index.name, index.size))
    copy = b"".join(target.pieces(index.name, index.size))
    return sum(map(operator.ne, original, copy)) <= _MOST_DAMAGED_BYTES


def _map_in_threads(
    action: Callable[[File], T], files: Sequence[File], jobs: int, title: str
) -> list[T]:
    """Return the result for each file, in order. A failure drops the files not yet started."""
    pool = ThreadPoolExecutor(jobs)
    try:
        futures = [pool.submit(action, file) for file in files]
        for future in tracked(as_completed(futures), title, len(files)):
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
    return [future.result() for future in futures]
