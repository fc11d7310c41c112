"""Hashes of files' contents, remembered so that a corpus is read only when it has been touched."""

import hashlib
import json
import time
from contextlib import suppress
from pathlib import Path

from nnetbuild.io.atomic import write_bytes

# A file this young could change again without its time changing.
_SETTLING_NANOSECONDS = 2 * 10**9


class FileHashes:
    """Hashes files, with a cache at `path`. Deleting that loses nothing but time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._changed = False
        self._known: dict[str, str] = {}  # By path: its size, times, inode and hash.
        with suppress(OSError, ValueError, TypeError):
            self._known = dict(json.loads(path.read_bytes()))

    def of(self, file: Path) -> str:
        """Return the SHA-256 of a file's contents, or the reason why it has none."""
        try:
            status = file.stat()
            if not file.is_file():
                return "not a file"
            state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
            known_state, _, digest = str(self._known.get(str(file))).rpartition(" ")
            if known_state != state:
                with file.open("rb") as stream:
                    digest = hashlib.file_digest(stream, "sha256").hexdigest()
                if time.time_ns() - status.st_ctime_ns > _SETTLING_NANOSECONDS:
                    self._known[str(file)] = f"{state} {digest}"
                    self._changed = True
        except (OSError, ValueError):
            return "unreadable"  # The stage itself will say so, if it matters.
        return digest

    def save(self) -> None:
        """Write the cache, if it has learned anything."""
        if self._changed:
            write_bytes(self._path, json.dumps(self._known).encode())
            self._changed = False
