"""Checked local copies of files in a store, shared by processes. The least recently used go first.

An entry is a folder, `HASH-SIZE`. Whoever uses it holds a shared lock on `HASH-SIZE.use`, whose
time is that of its last use, and whoever fills it holds `HASH-SIZE.fill`. Locks die with their
process.
"""

import fcntl
import hashlib
import logging
import os
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from nnetbuild.data.shards.index import File, Slice
from nnetbuild.data.shards.settings import (
    cache_size,
    format_size,
    store_retries,
    store_timeout,
)
from nnetbuild.data.shards.store import Store
from nnetbuild.errors import InputError, NnetbuildError
from nnetbuild.io.locations import cache_folder
from nnetbuild.io.locks import lacks_locks

log = logging.getLogger(__name__)

_KEY_DIGITS = 32
_USE_FILE = re.compile(rf"[0-9a-f]{{{_KEY_DIGITS}}}-([0-9]+)\.use")
_POLL_SECONDS = 0.02
_FETCH_ATTEMPTS = 2  # The damage may have happened on the way.
_GRACE_SECONDS = 120  # What one attempt at a request can take beyond the store's timeout.


class _FileState(NamedTuple):
    """The checksum that a local file should have, and facts that change when the file does."""

    sha256: str
    device: int
    inode: int
    size: int
    changed_ns: int


class _Entry(NamedTuple):
    """An entry of the cache. These sort with the least recently used first."""

    used_ns: int
    size: int
    use_file: Path


# A process reads a local file through only once, unless the file changes.
_checked: set[_FileState] = set()


class Lease:
    """Keeps `folder` from being evicted, until it is closed or collected."""

    def __init__(self, folder: Path, lock: BinaryIO | None = None) -> None:
        self.folder = folder
        self._lock = lock

    def close(self) -> None:
        """Allow the folder to be evicted."""
        if self._lock:
            self._lock.close()

    __del__ = close


def lease(store: Store, files: Sequence[File]) -> Lease:
    """Return a lease on a local folder that has `files`, checked. A local store is not copied."""
    if store.is_local:
        for file in files:
            if problem := _local_problem(store.root, file):
                raise _bad_file(store, file, problem)
        return Lease(store.root)
    limit = cache_size()
    entry = cache_folder() / _entry_name(files)
    try:
        return _lease_entry(entry, store, files, limit)
    except OSError as error:
        if lacks_locks(error):
            raise NnetbuildError(
                f"{entry.parent}: the cache needs locks (flock), which this file system lacks; "
                "set NNETBUILD_CACHE to a folder on a local disk"
            ) from None
        raise NnetbuildError(
            f"{entry.parent}: the cache cannot be written ({error.strerror}); "
            "set NNETBUILD_CACHE to another folder, or lower NNETBUILD_CACHE_SIZE"
        ) from None


def read_slice(part: Slice, start: int, end: int) -> bytes | None:
    """Return a slice's bytes between two offsets in its shard, or None if it is not cached."""
    try:
        with (cache_folder() / _entry_name([part]) / part.name).open("rb") as file:
            return os.pread(file.fileno(), end - start, start - part.offset)
    except OSError:
        return None


def _bad_file(store: Store, file: File, problem: str) -> InputError:
    return InputError(
        f"this file {problem}; make the set again, or upload it again from a good copy",
        store.root / file.name,
    )


def _entry_name(files: Sequence[File]) -> str:
    contents = repr([f if isinstance(f, Slice) else (f.name, f.sha256) for f in files])
    key = hashlib.sha256(contents.encode()).hexdigest()[:_KEY_DIGITS]
    return f"{key}-{sum(file.size for file in files)}"


def _lease_entry(entry: Path, store: Store, files: Sequence[File], limit: int) -> Lease:
    """Hold an entry, mark it as just used, and fetch what it lacks."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    held = Lease(entry, _wait_for_lock(entry, ".use", fcntl.LOCK_SH))
    try:
        now = time.time_ns()  # The file system's own clock is too coarse to give an order.
        os.utime(entry.with_suffix(".use"), ns=(now, now))
        if not all(_state(entry, file) in _checked for file in files):
            _make_room(entry.parent, limit)
            _fill(entry, store, files)
    except BaseException:
        held.close()
        raise
    return held


def _state(folder: Path, file: File) -> _FileState | None:
    try:
        status = (folder / file.name).stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _FileState(file.sha256, status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)


def _local_problem(folder: Path, file: File) -> str | None:
    """Return what is wrong with the copy of `file` in a local folder, or None if it is good."""
    state = _state(folder, file)
    if state is None:
        return "is missing"
    if isinstance(file, Slice) and state.size == file.size:
        _checked.add(state)  # It has no checksum. Its readers check each utterance's.
    if state not in _checked:
        if problem := Store(folder).problem(file):
            return problem
        _checked.add(state)
    return None


def _fill(entry: Path, store: Store, files: Sequence[File]) -> None:
    for file in files:
        if _local_problem(entry, file):
            with _wait_for_lock(entry, ".fill", fcntl.LOCK_EX):
                if _local_problem(entry, file):  # Another process may have fetched it meanwhile.
                    _fetch(store, file, entry)


def _fetch(store: Store, file: File, entry: Path) -> None:
    """Download a file into an entry, where it appears only if it is whole and correct."""
    partial = entry.with_suffix(".partial")
    target = entry / file.name
    try:
        for _ in range(_FETCH_ATTEMPTS):
            with partial.open("wb") as copy:
                problem = store.problem(file, keep=copy.write)
            if not problem:
                target.parent.mkdir(parents=True, exist_ok=True)
                partial.replace(target)
                return
    finally:
        partial.unlink(missing_ok=True)
    raise _bad_file(store, file, str(problem))


def _try_lock(path: Path, mode: int) -> BinaryIO | None:
    """Return the open file that holds a lock on `path`, or None if it cannot be had at once."""
    lock = path.open("a+b")
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(lock, mode | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(lock.fileno()), path.stat()):  # Or it was just evicted.
            return lock
    lock.close()
    return None


def _wait_for_lock(entry: Path, suffix: str, mode: int) -> BinaryIO:
    """Take a lock, waiting as long as its holder's download moves or could still be retrying."""
    patience = (store_retries() + 1) * (store_timeout() + _GRACE_SECONDS)
    deadline = time.monotonic() + patience
    last_written_ns = 0
    while True:
        if lock := _try_lock(entry.with_suffix(suffix), mode):
            return lock
        with suppress(FileNotFoundError):
            written_ns = entry.with_suffix(".partial").stat().st_mtime_ns
            if written_ns != last_written_ns:
                last_written_ns = written_ns
                deadline = time.monotonic() + patience
        if time.monotonic() > deadline:
            raise NnetbuildError(
                f"{entry}: a stopped process has held this for {patience:.0f} s; "
                "end it, or set NNETBUILD_CACHE to another folder"
            )
        time.sleep(_POLL_SECONDS)


def _make_room(folder: Path, limit: int) -> None:
    """Evict entries that nobody is using, oldest first, until the rest fit in `limit` bytes."""
    entries = _entries_in(folder)
    total = sum(entry.size for entry in entries)
    for entry in sorted(entries):
        if total <= limit:
            return
        if _try_to_evict(entry.use_file):
            total -= entry.size
    if total > limit:
        log.warning(
            "%s: the files in use at one time take more than NNETBUILD_CACHE_SIZE, %s",
            folder,
            format_size(limit),
        )


def _entries_in(folder: Path) -> list[_Entry]:
    """Return the entries, each at its full size even before it is fetched, and no user's files."""
    entries = []
    for path in folder.iterdir():
        if match := _USE_FILE.fullmatch(path.name):
            with suppress(FileNotFoundError):
                entries.append(_Entry(path.stat().st_mtime_ns, int(match[1]), path))
    return entries


def _try_to_evict(use_file: Path) -> bool:
    """Delete an entry and return True, unless it is in use."""
    lock = _try_lock(use_file, fcntl.LOCK_EX)
    if not lock:
        return False
    with lock:
        shutil.rmtree(use_file.with_suffix(""), ignore_errors=True)
        for suffix in (".partial", ".fill", ".use"):
            use_file.with_suffix(suffix).unlink(missing_ok=True)
    return True
