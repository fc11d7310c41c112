"""Copying a shard set to a store, and checking one."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import TypeVar

from nnetbuild.data.shards.cache import lease
from nnetbuild.data.shards.index import INDEX_FILE, File, Shard
from nnetbuild.data.shards.sets import ShardSet
from nnetbuild.data.shards.store import Store
from nnetbuild.errors import InputError
from nnetbuild.progress import tracked

T = TypeVar("T")


def verify(shards: ShardSet, jobs: int) -> list[str]:
    """A line for each bad file. The store itself is read, never the cache."""
    files, store = shards.index.everything, shards.store
    problems = zip(files, _for_each(store.problem, files, jobs, "verifying"), strict=True)
    return [f"{store.root / file.name}: this file {bad}" for file, bad in problems if bad]


def upload(shards: ShardSet, target: Store, jobs: int, *, force: bool = False) -> list[File]:
    """Return what had to be sent. The index goes last, so a set that has one is whole."""
    source = shards.store
    if not source.is_local:
        raise InputError("give the local folder first, and then the URL", source.root)
    if target.is_local and target.root.is_file():
        raise InputError("this is a file; give a folder or a URL", target.root)
    index = File.of(source.root / INDEX_FILE, INDEX_FILE)
    has_index = _is_there(index, source, target)
    if not (
        has_index or force or _is_free(index, source, target) or _is_ours(index, source, target)
    ):
        raise _taken("a different index is here", target.root / INDEX_FILE)

    def is_needed(file: File) -> bool:
        lease(source, [file])  # Damage must not spread.
        if _is_there(file, source, target):
            return False
        if has_index or force or isinstance(file, Shard) or _is_free(file, source, target):
            return True
        raise _taken("a different file is here", target.root / file.name)

    files = shards.index.everything
    needed = zip(files, _for_each(is_needed, files, jobs, "comparing"), strict=True)
    missing = [file for file, is_missing in needed if is_missing]
    _for_each(lambda f: target.send(source.root / f.name, f.name), missing, jobs, "uploading")
    if has_index:
        return missing
    target.send(source.root / INDEX_FILE, INDEX_FILE)
    return [*missing, index]


def _taken(problem: str, where: Path) -> InputError:
    return InputError(f"{problem}; choose another URL, or add --force to replace it", where)


def _is_there(file: File, source: Store, target: Store) -> bool:
    return target.size(file.name) == file.size and (
        target.vouches_for(file.name, source.root / file.name) or not target.problem(file)
    )


def _is_free(file: File, source: Store, target: Store) -> bool:
    """Whether the name is unused, or holds only the start of `file`, from a broken upload."""
    size = target.size(file.name) or 0
    with (source.root / file.name).open("rb") as ours:
        pieces = target.pieces(file.name, size)
        return size <= file.size and all(piece == ours.read(len(piece)) for piece in pieces)


def _is_ours(index: File, source: Store, target: Store) -> bool:
    """Whether the store's index is this one, damaged. Another set's differs in two checksums."""
    if target.size(index.name) != index.size:
        return False
    ours, theirs = (b"".join(store.pieces(index.name, index.size)) for store in (source, target))
    return sum(a != b for a, b in zip(ours, theirs, strict=False)) <= 16


def _for_each(action: Callable[[File], T], files: Sequence[File], jobs: int, title: str) -> list[T]:
    """The first failure drops the files that have not been started."""
    pool = ThreadPoolExecutor(jobs)
    try:
        futures = [pool.submit(action, file) for file in files]
        for future in tracked(as_completed(futures), title, len(files)):
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
    return [future.result() for future in futures]
