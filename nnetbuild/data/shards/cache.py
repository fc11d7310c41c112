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
from typing import BinaryIO

from nnetbuild.data.shards.index import File
from nnetbuild.data.shards.settings import (
    cache_folder,
    cache_size,
    format_size,
    store_retries,
    store_timeout,
)
from nnetbuild.data.shards.store import Store
from nnetbuild.errors import InputError, NnetbuildError

log = logging.getLogger(__name__)

_USE_FILE = re.compile(r"[0-9a-f]{32}-([0-9]+)\.use")
_POLL_SECONDS = 0.02
_REPAIR = "make the set again, or upload it again from a good copy"

_checked: set[object] = set()


class Lease:
    """Keeps `folder` from being evicted, until it is closed or collected."""

    def __init__(self, folder: Path, lock: BinaryIO | None = None) -> None:
        self.folder, self._lock = folder, lock

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    __del__ = close


def lease(store: Store, files: Sequence[File]) -> Lease:
    """A local folder that has `files`, checked. A local store is used where it is."""
    if store.is_local:
        for file in files:
            if problem := _problem(store, file):
                raise InputError(f"this file {problem}; {_REPAIR}", store.root / file.name)
        return Lease(store.root)
    limit = cache_size()
    key = hashlib.sha256(repr([(file.name, file.sha256) for file in files]).encode()).hexdigest()
    entry = cache_folder() / f"{key[:32]}-{sum(file.size for file in files)}"
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        held = Lease(entry, _wait_for(entry, ".use", fcntl.LOCK_SH))
        try:
            now = time.time_ns()  # The file system's own clock is too coarse to give an order.
            os.utime(entry.with_suffix(".use"), ns=(now, now))
            if not all(_state(entry, file) in _checked for file in files):
                _make_room(entry.parent, limit)
                _fill(entry, store, files)
        except BaseException:
            held.close()
            raise
    except OSError as error:
        raise NnetbuildError(
            f"{entry.parent}: the cache cannot be written ({error.strerror}); "
            "set NNETBUILD_CACHE to another folder, or lower NNETBUILD_CACHE_SIZE"
        ) from None
    return held


def _state(folder: Path, file: File) -> object:
    try:
        status = (folder / file.name).stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return file.sha256, status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


def _problem(store: Store, file: File) -> str | None:
    """A process reads a local file through only once, unless the file changes."""
    if (state := _state(store.root, file)) is None:
        return "is missing"
    if state not in _checked:
        if problem := store.problem(file):
            return problem
        _checked.add(state)
    return None


def _fill(entry: Path, store: Store, files: Sequence[File]) -> None:
    for file in files:
        if _problem(Store(entry), file):
            with _wait_for(entry, ".fill", fcntl.LOCK_EX):
                if _problem(Store(entry), file):  # Another process may have fetched it meanwhile.
                    _fetch(store, file, entry)


def _fetch(store: Store, file: File, entry: Path) -> None:
    partial, target = entry.with_suffix(".partial"), entry / file.name
    try:
        for _ in range(2):  # The damage may have happened on the way.
            with partial.open("wb") as copy:
                problem = store.problem(file, copy.write)
            if not problem:
                target.parent.mkdir(parents=True, exist_ok=True)
                partial.replace(target)
                return
    finally:
        partial.unlink(missing_ok=True)
    raise InputError(f"this file {problem}; {_REPAIR}", store.root / file.name)


def _try_lock(path: Path, mode: int) -> BinaryIO | None:
    lock = path.open("a+b")
    try:
        fcntl.flock(lock, mode | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(lock.fileno()), path.stat()):  # Or it was just evicted.
            return lock
    except (BlockingIOError, FileNotFoundError):
        pass
    lock.close()
    return None


def _wait_for(entry: Path, suffix: str, mode: int) -> BinaryIO:
    """Wait for as long as the holder's download moves, or could still be retrying."""
    patience = (store_retries() + 1) * (store_timeout() + 120)
    seen, since = 0, time.monotonic()
    while not (lock := _try_lock(entry.with_suffix(suffix), mode)):
        with suppress(FileNotFoundError):
            if (changed := entry.with_suffix(".partial").stat().st_mtime_ns) != seen:
                seen, since = changed, time.monotonic()
        if time.monotonic() - since > patience:
            raise NnetbuildError(
                f"{entry}: a stopped process has held this for {patience:.0f} s; "
                "end it, or set NNETBUILD_CACHE to another folder"
            )
        time.sleep(_POLL_SECONDS)
    return lock


def _make_room(folder: Path, limit: int) -> None:
    """An entry counts in full from before it is fetched. Other files here are not ours."""
    entries = []
    for name in os.listdir(folder):
        if match := _USE_FILE.fullmatch(name):
            with suppress(FileNotFoundError):
                entries.append(((folder / name).stat().st_mtime_ns, int(match[1]), folder / name))
    total = sum(size for _, size, _ in entries)
    for _, size, use_file in sorted(entries):
        if total <= limit:
            return
        if lock := _try_lock(use_file, fcntl.LOCK_EX):
            with lock:
                shutil.rmtree(use_file.with_suffix(""), ignore_errors=True)
                for suffix in (".partial", ".fill", ".use"):
                    use_file.with_suffix(suffix).unlink(missing_ok=True)
            total -= size
    if total > limit:
        log.warning(
            "%s: the files in use at one time take more than NNETBUILD_CACHE_SIZE, %s",
            *(folder, format_size(limit)),
        )
