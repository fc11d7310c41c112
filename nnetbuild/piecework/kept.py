"""What a command has finished so far, kept in a hidden folder until all of it is done.

Everything there is named after a fingerprint: of its settings, of the steps before it, and of the
files that the command had read by then, which count by their times of change. So work that does
not fit is never found, and deleting the folder loses nothing but time.
"""

import hashlib
import logging
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

from nnetbuild import __version__
from nnetbuild.errors import InputError
from nnetbuild.io.atomic import owned_directory
from nnetbuild.io.reads import (
    Reads,
    note_outputs,
    note_reads_of_another,
    noting_reads,
    outside_cache,
)
from nnetbuild.piecework.files import is_current, read_values, reads_of, write_values

log = logging.getLogger(__name__)

Value = TypeVar("Value")

KEPT_FOLDER = ".pieces"
VERSION = 1
_SECONDS_WORTH_KEEPING = 60  # After a mistake. Less work than this leaves nothing behind.
_DIGEST_DIGITS = 24


def digest_of(values: Iterable[object]) -> str:
    """Return a digest of values whose `repr` says all about them."""
    digest = hashlib.sha256()
    for value in values:
        digest.update(f"{value!r}\n".encode(errors="backslashreplace"))
    return digest.hexdigest()[:_DIGEST_DIGITS]


class KeptWork:
    """The finished work of one command, in `root`. Only the leader has one."""

    def __init__(self, root: Path, reads: Reads, settings: object) -> None:
        self.root = root
        self._reads = reads
        self._history = digest_of([VERSION, __version__, os.getcwd(), settings])
        self._outputs = [f"{root}/"]  # The history stands for what is in these.

    def fingerprint(self, settings: object) -> str:
        """Return a digest of these settings and of all that the command has done and read."""
        outputs = tuple(self._outputs)
        reads = (
            item for item in outside_cache(self._reads).items() if not item[0].startswith(outputs)
        )
        return digest_of([self._history, settings, digest_of(sorted(reads))])

    def value(
        self, name: str, settings: object, value_type: Any, make: Callable[[], Value]
    ) -> Value:
        """Return what `make` returns, or what it did in an earlier run."""
        path = self.root / f"{name}-{self.fingerprint(settings)}.zip"
        if is_current(path):
            note_reads_of_another(reads_of(path))
        else:
            self.discard(name)
            write_values(path, ((uuid4().hex, function()) for function in [make]))
        # A step that is made again gets a new token, and so all later ones are made again too.
        value: Value
        self._history, value = next(read_values(path, tuple[str, value_type]))
        return value

    def folder(
        self, folder: Path, settings: object, value_type: Any, make: Callable[[Path], Value]
    ) -> Value:
        """As `value`, for a function that fills a folder, which need not lie in `root`."""
        folder = folder.absolute()
        self._outputs.append(f"{folder}/")

        def fill() -> Value:
            value = make(folder)
            note_outputs(folder)  # So that it is made again if a file is changed or removed.
            return value

        return self.value(folder.name, settings, value_type, fill)

    def discard(self, name: str, spared: Collection[Path] = ()) -> None:
        """Delete the files of a step or a task, whatever their fingerprints."""
        for file in self.root.glob(f"{name}-*.zip"):
            if file not in spared:
                file.unlink()

    @contextmanager
    def regardless(self) -> Iterator[None]:
        """Leave out of later fingerprints what the block reads."""
        known = set(self._reads)
        yield
        for name in self._reads.keys() - known:
            del self._reads[name]


@contextmanager
def keeping_work(directory: Path, settings: object = None) -> Iterator[KeptWork]:
    """Yield the kept work of a command that writes `directory`, and delete it if all goes well.

    `settings` count for every step of it.
    """
    root = directory.absolute() / KEPT_FOLDER
    is_resumed = os.path.isdir(root) and not root.is_symlink()
    if root.is_symlink():
        root.unlink()
    new_folders = list(takewhile(lambda folder: not os.path.exists(folder), root.parents))
    started = time.monotonic()
    is_spent = False
    try:
        with owned_directory(root), noting_reads() as reads:
            try:
                yield KeptWork(root, reads, settings)
            except (InputError, OSError):
                is_spent = not is_resumed and time.monotonic() - started < _SECONDS_WORTH_KEEPING
                raise
            is_spent = True
    finally:
        if is_spent:
            shutil.rmtree(root, ignore_errors=True)
            for folder in new_folders:
                with suppress(OSError):  # It is not empty.
                    folder.rmdir()
