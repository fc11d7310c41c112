"""Integer arrays that wait in a file, so that memory does not grow with the corpus."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from nnetbuild.arrays import Array

_VALUE = np.dtype("<i4")


class Stored(NamedTuple):
    """Where an array lies in a scratch file, in bytes."""

    offset: int
    size: int


class Scratch:
    """A file of integer vectors. Index it with what `add` returned."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def add(self, values: Array) -> Stored:
        """Append a vector, and return where it lies."""
        stored = Stored(self._file.tell(), len(values) * _VALUE.itemsize)
        self._file.write(values.astype(_VALUE).tobytes())
        self._file.flush()  # Now, or else every forked reader would write it again.
        return stored

    def __getitem__(self, stored: Stored) -> Array:
        return np.frombuffer(os.pread(self._file.fileno(), stored.size, stored.offset), _VALUE)


@contextmanager
def scratch_in(directory: Path) -> Iterator[Scratch]:
    """Yield a scratch file on the disk of `directory`. It has no name, so no crash leaves it."""
    with tempfile.TemporaryFile(dir=directory) as file:
        yield Scratch(file)
