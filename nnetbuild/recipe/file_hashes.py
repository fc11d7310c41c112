"""Hashes of files' contents, remembered so that a corpus is read only when it has been touched."""

import hashlib
import json
import os
import stat
import time
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

from nnetbuild.io.atomic import write_lines

# A file this young could change again without its time changing.
_SETTLING_NANOSECONDS = 2 * 10**9
_ENTRIES_IN_A_LINE = 1000  # So that a large cache is never in memory as text.


class FileHashes:
    """Hashes files, with a cache at `path`. Deleting that loses nothing but time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._changed = False

    @cached_property
    def _known(self) -> dict[str, str]:
        """By path: its size, times, inode and hash."""
        with suppress(OSError, ValueError, TypeError), self._path.open("rb") as file:
            return dict(chain.from_iterable(map(json.loads, file)))
        return {}

    def of(self, file: Path | str) -> str:
        """Return the SHA-256 of a file's contents, or the reason why it has none."""
        try:
            status = os.stat(file)
            if not stat.S_ISREG(status.st_mode):
                return "not a file"
            state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
            known_state, _, digest = str(self._known.get(str(file))).rpartition(" ")
            if known_state != state:
                with open(file, "rb") as stream:
                    digest = hashlib.file_digest(stream, "sha256").hexdigest()
                if time.time_ns() - status.st_ctime_ns > _SETTLING_NANOSECONDS:
                    self._known[str(file)] = f"{state} {digest}"
                    self._changed = True
        except (OSError, ValueError):
            return "unreadable"  # The stage itself will say so, if it matters.
        return digest

    def release(self) -> None:
        """Write the cache and free its memory, until it is needed again."""
        self.save()
        vars(self).pop("_known", None)

    def save(self) -> None:
        """Write the cache, if it has learned anything."""
        if self._changed:
            entries = iter(self._known.items())
            blocks = iter(lambda: list(islice(entries, _ENTRIES_IN_A_LINE)), [])
            write_lines(self._path, map(json.dumps, blocks))
            self._changed = False
