"""Noting which files some work reads, so that a recipe knows what each stage depends on."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from nnetbuild.io.locations import cache_folder

# By absolute path, each file's time of change in nanoseconds when it was first read, or None if
# it was looked for and is not there.
Reads = dict[str, int | None]

# Not a context variable, because what any thread reads must count.
_listeners: list[Reads] = []


@contextmanager
def noting_reads() -> Iterator[Reads]:
    """Yield a dictionary that gathers the files that this process reads within the block."""
    reads: Reads = {}
    _listeners.append(reads)
    try:
        yield reads
    finally:
        _listeners.pop()


def absolute_name(path: Path | str) -> str:
    """Return the name under which a file's reading is noted."""
    name = str(path)
    return name if name.startswith("/") else str(Path(name).absolute())


def note_read(path: Path) -> None:
    """Note that a result depends on a file. `open_file` does this for all that it opens."""
    if _listeners:
        name = absolute_name(path)
        if any(name not in reads for reads in _listeners):
            note_reads_of_another({name: time_of_change(name)})


def note_reads_of_another(theirs: Mapping[str, int | None]) -> None:
    """Count what another process has read for this one."""
    for reads in _listeners:
        for name, time in theirs.items():
            reads.setdefault(name, time)


def forget_read(path: Path) -> None:
    """Note that a file that was read is only a temporary one."""
    for reads in _listeners:
        reads.pop(absolute_name(path), None)


def note_outputs(folder: Path) -> None:
    """Count the files in a folder that was just filled as read now, and forget earlier looks."""
    prefix = f"{folder.absolute()}/"
    for reads in _listeners:
        for name in [name for name in reads if name.startswith(prefix)]:
            del reads[name]
    for file in filter(Path.is_file, folder.rglob("*")):
        note_read(file)


def outside_cache(reads: Reads) -> Reads:
    """Return the reads less those of the shard cache, which means nothing to another process."""
    cache = f"{cache_folder()}/"
    return {name: time for name, time in reads.items() if not name.startswith(cache)}


def is_present(path: Path) -> bool:
    """Say whether an optional file exists, and note that the result depends on that."""
    note_read(path)
    return os.path.isfile(path)


def time_of_change(name: str) -> int | None:
    """Return when a file was last written, in nanoseconds, or None if there is no such file."""
    try:
        return os.stat(name).st_mtime_ns
    except (OSError, ValueError):
        return None
