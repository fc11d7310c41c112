"""Writing Kaldi's objects, binary or text: tokens, numbers, vectors and matrices.

kaldiio encodes the binary arrays. The text form is written here, for tables as for models, because
kaldiio gives every number the same count of digits (0.1 becomes 0.100000001, or else precision is
lost), and puts brackets around a table's integers, which Kaldi then cannot read.
"""

import struct
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.io import kaldiio_bridge
from nnetbuild.io.long_matrix import LongMatrix, blocks_of

# In binary, a number follows a byte that gives its width, which is negated for an unsigned integer.
_INTEGER = struct.Struct("<bi")
_FLOAT = struct.Struct("<bf")
_DOUBLE = struct.Struct("<bd")


def format_real(value: float) -> str:
    """Return the shortest text that reads back as the same 32-bit float."""
    return str(np.float32(value)).removesuffix(".0")


class Writer:
    """Writes Kaldi's objects to a stream. Text loses no precision.

    `position` counts the bytes written, since a pipe cannot tell. Real numbers are written in 32
    bits, or in 64 where a method is given `double`.
    """

    def __init__(self, stream: BinaryIO, binary: bool) -> None:
        self.binary = binary
        self.position = 0
        self._stream = stream

    def raw(self, data: bytes | memoryview) -> None:
        """Write bytes as they are."""
        self._stream.write(data)
        self.position += len(data)

    def start_object(self) -> None:
        """Write the marker that starts a file or a table's entry. Text has none."""
        if self.binary:
            self.raw(kaldiio_bridge.BINARY_MARKER)

    def token(self, token: str) -> None:
        """Write a word, such as `<Dim>`, and the space that ends it."""
        self.raw(f"{token} ".encode())

    def newline(self) -> None:
        """Break the line, in text only."""
        if not self.binary:
            self.raw(b"\n")

    def integer(self, value: int, *, unsigned: bool = False) -> None:
        """Write a 32-bit integer. Kaldi insists on `unsigned` where its own type is so."""
        if self.binary:
            self.raw(_INTEGER.pack(-4 if unsigned else 4, value))
        else:
            self.token(str(value))

    def real(self, value: float, *, double: bool = False) -> None:
        """Write a floating-point number."""
        if self.binary:
            self.raw(_DOUBLE.pack(8, value) if double else _FLOAT.pack(4, value))
        elif double:
            self.token(repr(float(value)).removesuffix(".0"))
        else:
            self.token(format_real(value))

    def boolean(self, value: bool) -> None:
        """Write T or F."""
        letter = "T" if value else "F"
        if self.binary:
            self.raw(letter.encode())
        else:
            self.token(letter)

    def vector(self, values: Array, *, double: bool = False) -> None:
        """Write real numbers of shape (dim,)."""
        values = values.astype(_real_type(double), copy=False)
        if self.binary:
            self.raw(kaldiio_bridge.encode(values))
        else:
            self.raw(" ".join([" [", *values.astype(str), "]\n"]).encode())

    def matrix(self, values: Array | LongMatrix, *, double: bool = False) -> None:
        """Write real numbers of shape (rows, columns). Kaldi's only empty matrix is 0 x 0."""
        if not all(values.shape):
            values = np.zeros((0, 0))
        dtype = _real_type(double)
        blocks = (block.astype(dtype, copy=False) for block in blocks_of(values) if block.size)
        if not self.binary:
            self._text_matrix(blocks)
        elif isinstance(values, LongMatrix):
            self._binary_blocks("DM" if double else "FM", values.shape, blocks)
        else:
            self.raw(kaldiio_bridge.encode(values.astype(dtype, copy=False)))

    def compressed_matrix(self, values: Array | LongMatrix) -> None:
        """As `matrix`, but in about a quarter of the bytes, with some loss.

        What cannot be compressed is written in full: text, a matrix that is empty or not finite,
        and a LongMatrix, whose quantiles are not known until its last row has gone.
        """
        if self.binary and not isinstance(values, LongMatrix):
            values = values.astype(np.float32, copy=False)
            if kaldiio_bridge.is_compressible(values):
                self.raw(kaldiio_bridge.compress(values))
                return
        self.matrix(values)

    def packed_integers(self, values: Array) -> None:
        """Write integers, (count,), or pairs of them, (count, 2), in the form that models hold."""
        if self.binary:
            self.integer(len(values))
            self.raw(values.astype("<i4").tobytes())
        else:
            items = (",".join(np.atleast_1d(item).astype(str)) for item in values)
            self.raw(" ".join(["[", *items, "]\n"]).encode())

    def integers(self, values: Array) -> None:
        """Write integers, (count,), in the form that tables hold, such as an alignment."""
        if self.binary:
            self.raw(kaldiio_bridge.encode(values.astype(np.int32)))
        else:
            self.raw(f"{' '.join(values.astype(str))}\n".encode())

    def _text_matrix(self, blocks: Iterable[Array]) -> None:
        self.raw(b" [")
        for block in blocks:
            for row in block:
                self.raw(f"\n  {' '.join(row.astype(str))}".encode())
        self.raw(b" ]\n")

    def _binary_blocks(self, kind: str, shape: tuple[int, ...], blocks: Iterable[Array]) -> None:
        """Write a matrix in bounded memory, which kaldiio cannot: it needs all the rows at once."""
        self.token(kind)
        for size in shape:
            self.integer(size)
        for block in blocks:
            self.raw(np.ascontiguousarray(block).data.cast("B"))


def _real_type(double: bool) -> str:
    return "<f8" if double else "<f4"
