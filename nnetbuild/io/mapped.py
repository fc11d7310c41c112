"""Reading a large binary file in place."""

import io
import mmap
import os
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from nnetbuild.arrays import Array
from nnetbuild.io.reader import Reader
from nnetbuild.io.streams import open_file


class MappedReader(Reader):
    """A cursor over binary records, whose arrays are views of the file and not copies.

    Processes share those pages. An array can be changed, and the file stays as it is. A pipe or a
    gzipped file is read into memory instead.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(io.BytesIO(), str(path))
        self.data: mmap.mmap | bytearray
        with open_file(path) as file:
            if isinstance(file, io.BufferedReader) and os.fstat(file.fileno()).st_size:
                self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            else:
                self.data = bytearray(file.read())

    def peek(self, count: int) -> bytes:
        return bytes(self.data[self.offset : self.offset + count])

    def take(self, count: int) -> bytes:
        return self.array(np.uint8, count).tobytes()

    def array(self, dtype: DTypeLike, count: int) -> Array:
        start = self.offset
        self.skip(count * np.dtype(dtype).itemsize)
        return np.frombuffer(self.data, dtype, count, start)

    def skip(self, count: int) -> None:
        """Pass over bytes, which the file must have."""
        if count < 0:
            raise self.error("a size is negative; the file is damaged")
        if self.offset + count > len(self.data):
            raise self._truncated()
        self.offset += count

    def release(self) -> None:
        """Give up the memory of all that has been read, before any array of it is changed.

        The arrays stay valid, and their pages come back when they are next used.
        """
        if isinstance(self.data, mmap.mmap):
            self.data.madvise(mmap.MADV_DONTNEED)
