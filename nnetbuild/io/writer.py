"""Writing Kaldi's objects, binary or text. Text loses no precision."""

import struct
from collections.abc import Iterable
from itertools import chain
from typing import BinaryIO

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.io.long_matrix import LongMatrix, blocks_of


def format_real(value: float) -> str:
    """The shortest text that reads back as the same 32-bit float."""
    return str(np.float32(value)).removesuffix(".0")


class Writer:
    def __init__(self, stream: BinaryIO, binary: bool) -> None:
        self.binary = binary
        self.position = 0
        self._stream = stream

    def raw(self, data: bytes | memoryview) -> None:
        self._stream.write(data)
        self.position += len(data)

    def start_object(self) -> None:
        if self.binary:
            self.raw(b"\0B")

    def token(self, token: str) -> None:
        self.raw(f"{token} ".encode())

    def newline(self) -> None:
        """A line break, in text only."""
        if not self.binary:
            self.raw(b"\n")

    def integer(self, value: int, *, unsigned: bool = False) -> None:
        if self.binary:
            self.raw(struct.pack("<bi", -4 if unsigned else 4, value))
        else:
            self.token(str(value))

    def real(self, value: float, *, double: bool = False) -> None:
        if self.binary:
            self.raw(struct.pack("<bd", 8, value) if double else struct.pack("<bf", 4, value))
        else:
            self.token(repr(float(value)).removesuffix(".0") if double else format_real(value))

    def boolean(self, value: bool) -> None:
        self.raw((b"T" if value else b"F") + (b"" if self.binary else b" "))

    def vector(self, values: Array, *, double: bool = False) -> None:
        values = values.astype("<f8" if double else "<f4", copy=False)
        if self.binary:
            self._binary_array("DV" if double else "FV", values.shape, [values])
        else:
            self.raw(" ".join([" [", *values.astype(str), "]\n"]).encode())

    def matrix(self, values: Array | LongMatrix, *, double: bool = False) -> None:
        shape = values.shape if all(values.shape) else (0, 0)
        kind = "<f8" if double else "<f4"
        blocks = (block.astype(kind, copy=False) for block in blocks_of(values) if block.size)
        if self.binary:
            self._binary_array("DM" if double else "FM", shape, blocks)
            return
        self.raw(b" [")
        for row in chain.from_iterable(blocks):
            self.raw(f"\n  {' '.join(row.astype(str))}".encode())
        self.raw(b" ]\n")

    def packed_integers(self, values: Array) -> None:
        """A vector of integers, or of pairs of them, as models hold it."""
        if self.binary:
            self.raw(struct.pack("<bi", 4, len(values)) + values.astype("<i4").tobytes())
        else:
            items = (",".join(np.atleast_1d(item).astype(str)) for item in values)
            self.raw(" ".join(["[", *items, "]\n"]).encode())

    def integers(self, values: Array) -> None:
        if not self.binary:
            self.raw(f"{' '.join(values.astype(str))}\n".encode())
            return
        entries = np.empty(len(values), [("width", "i1"), ("value", "<i4")])
        entries["width"], entries["value"] = 4, values
        self.integer(len(values))
        self.raw(entries.tobytes())

    def _binary_array(self, kind: str, shape: tuple[int, ...], blocks: Iterable[Array]) -> None:
        self.token(kind)
        for size in shape:
            self.integer(size)
        for block in blocks:
            self.raw(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
