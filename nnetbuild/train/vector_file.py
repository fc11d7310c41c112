"""Integer vectors that wait in a file, so that memory does not grow with the corpus."""

import os
import weakref
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.io.atomic import atomic_write, write_bytes

_VALUE = np.dtype("<i4")
_BOUND = np.dtype("<i8")
_VALUES_FILE = "values"  # All vectors, end to end.
_BOUNDS_FILE = "bounds"  # The byte at which each begins, and that at which the last ends.


@contextmanager
def writing_vectors(folder: Path) -> Iterator[Callable[[Array], None]]:
    """Yield a function that appends a vector. The files appear when the block succeeds."""
    bounds = array("q", [0])
    with atomic_write(folder / _VALUES_FILE) as file:
        yield lambda values: bounds.append(bounds[-1] + file.write(values.astype(_VALUE).tobytes()))
    write_bytes(folder / _BOUNDS_FILE, np.array(bounds, _BOUND).tobytes())


class VectorFile:
    """The vectors that `writing_vectors` put in a folder, by their number."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._bounds = np.fromfile(folder / _BOUNDS_FILE, _BOUND)
        self._descriptor = os.open(folder / _VALUES_FILE, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[type["VectorFile"], tuple[Path]]:
        return VectorFile, (self._folder,)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, number: int) -> Array:
        start, end = self._bounds[number : number + 2].tolist()
        return np.frombuffer(os.pread(self._descriptor, end - start, start), _VALUE)
