"""Reading Kaldi's objects, binary or text: tokens, numbers, vectors and matrices."""

import codecs
import re
import struct
from collections.abc import Collection
from typing import Any, BinaryIO, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, quoted
from nnetbuild.io.compressed import (
    COMPRESSED_KINDS,
    HEADER_FORMAT,
    CompressedHeader,
    expand,
    payload_size,
)
from nnetbuild.io.kaldiio_bridge import BINARY_MARKER

Number = TypeVar("Number", int, float)

_SPACE = re.compile(rb"[ \t\r\n]")
_NOT_SPACE = re.compile(rb"[^ \t\r\n]")
_NEWLINE = re.compile(rb"\n")
_LINE_ENDING = re.compile(rb"[\r\n]")
_CLOSING_BRACKET = re.compile(rb"\]")
_LONGEST_TOKEN = 4096
_SHORTEST_ARRAY = 4  # No binary array has fewer bytes than its kind, a space and a size.
_SMALLEST_READ = 4096
_LARGEST_READ = 1 << 24
_LONGEST_EMPTY_MATRIX = 1 << 24
_VECTOR_TYPES = {"FV": "<f4", "DV": "<f8"}
_MATRIX_TYPES = {"FM": "<f4", "DM": "<f8"}
# In binary, a number follows a byte that gives its width, which is negated for an unsigned integer.
_INTEGER_WIDTH = 4
_INTEGER = struct.Struct("<bi")
_INTEGER_RECORD = np.dtype([("width", "i1"), ("value", "<i4")])
_REALS_BY_WIDTH = {4: struct.Struct("<f"), 8: struct.Struct("<d")}


class Reader:
    """A cursor over a buffered stream, which checks all that it reads.

    Its errors give the file's `name`, the `offset` in bytes, and the `subject` that the caller has
    set, such as an utterance. `start_object` sets `binary`, which decides how values are read.
    """

    def __init__(self, stream: BinaryIO, name: str, offset: int = 0) -> None:
        self.name = name
        self.binary = False
        self.subject = ""
        self.offset = offset
        self._stream = stream
        self._buffer = bytearray()

    def error(self, problem: str) -> InputError:
        """Return an error, for the caller to raise, that says where the cursor is."""
        subject = f"{self.subject}, " if self.subject else ""
        return InputError(f"{subject}byte {self.offset}: {problem}", self.name)

    def _truncated(self) -> InputError:
        return self.error("the file is truncated: it ends in the middle of an object")

    def _read_more(self, wanted: int) -> bool:
        """Add about `wanted` bytes to the buffer. Return False at the end of the file."""
        # Bounded pieces: a damaged size field costs only as much memory as the file has data.
        size = min(max(wanted, _SMALLEST_READ), _LARGEST_READ)
        piece = cast(Any, self._stream).read1(size)
        self._buffer += piece
        return bool(piece)

    def _find(self, pattern: re.Pattern[bytes], limit: int | None = None) -> int | None:
        """Return how far ahead the next match is, or None if the file ends first."""
        searched = 0
        while not (match := pattern.search(self._buffer, searched)):
            searched = len(self._buffer)
            if limit is not None and searched > limit:
                raise self.error("expected a token, found other data; the file is damaged")
            if not self._read_more(searched):
                return None
        return match.start()

    def peek(self, count: int) -> bytes:
        """Return the next `count` bytes, or as many as are left, without moving on."""
        while len(self._buffer) < count and self._read_more(count - len(self._buffer)):
            pass
        return bytes(memoryview(self._buffer)[:count])

    def take(self, count: int) -> bytes:
        """Read exactly `count` bytes."""
        data = self.peek(count)
        if len(data) < count:
            raise self._truncated()
        del self._buffer[:count]
        self.offset += count
        return data

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        """Read the fields of a binary record."""
        return layout.unpack(self.take(layout.size))

    def skip_byte_order_mark(self) -> None:
        """Pass over the mark that some editors put at the start of UTF-8 text."""
        if self.peek(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8:
            self.take(len(codecs.BOM_UTF8))

    def skip_space(self) -> None:
        """Pass over spaces, tabs and line endings."""
        ahead = self._find(_NOT_SPACE)
        self.take(len(self._buffer) if ahead is None else ahead)

    def at_end(self) -> bool:
        """Pass over white space, and say whether the file ends there."""
        self.skip_space()
        return not self._buffer

    def start_object(self) -> None:
        """Read the marker that says whether what follows is binary."""
        self.skip_byte_order_mark()
        head = self.peek(len(BINARY_MARKER))
        self.binary = head == BINARY_MARKER
        if self.binary:
            self.take(len(head))
        elif BINARY_MARKER.startswith(head):
            raise self._truncated()

    def line(self) -> str:
        """Read the rest of the line, and return it without the white space around it."""
        end = self._find(_NEWLINE)
        if end is None:
            raise self._truncated()
        return self.take(end + 1).decode(errors="replace").strip()

    def _token_length(self) -> int:
        """Move to the start of the next token, and return its length in bytes."""
        if self.at_end():
            raise self._truncated()
        length = self._find(_SPACE, _LONGEST_TOKEN)
        if length is None and (self.binary or not self._buffer.endswith(b">")):
            raise self._truncated()  # Only a closing tag typed by hand can end a file.
        return length or len(self._buffer)

    def peek_token(self) -> str:
        """Return the next token, which stays to be read."""
        return self.peek(self._token_length()).decode(errors="replace")

    def token(self) -> str:
        """Read a word, such as `<Dim>` or a key, and the space that ends it."""
        token = self.take(self._token_length()).decode(errors="replace")
        if self.peek(1) == b" ":
            self.take(1)
        return token

    def accept(self, token: str) -> bool:
        """Read the next token only if it is the given one, and say whether it was."""
        if self.peek_token() != token:
            return False
        self.token()
        return True

    def expect(self, token: str) -> None:
        """Read the next token, which must be the given one."""
        if not self.accept(token):
            raise self.error(f"expected {token}, found {quoted(self.peek_token(), 40)}")

    def _text_number(self, kind: type[Number], what: str) -> Number:
        token = self.token()
        try:
            return kind(token)
        except ValueError:
            raise self.error(f"expected {what}, found {quoted(token, 40)}") from None

    def integer(self) -> int:
        """Read a 32-bit integer."""
        if not self.binary:
            value = self._text_number(int, "an integer")
            if abs(value) >= 2**31:
                raise self.error(f"the integer {value} does not fit in 32 bits")
            return value
        width, value = self.unpack(_INTEGER)
        if abs(width) != _INTEGER_WIDTH:
            raise self.error("expected a 32-bit integer; the file is damaged")
        return int(value)

    def size(self) -> int:
        """Read an integer that must not be negative."""
        value = self.integer()
        if value < 0:
            raise self.error(f"a size is negative ({value}); the file is damaged")
        return value

    def real(self) -> float:
        """Read a floating-point number of either precision."""
        if not self.binary:
            return self._text_number(float, "a number")
        width = self.take(1)[0]
        if width not in _REALS_BY_WIDTH:
            raise self.error("expected a floating-point number; the file is damaged")
        (value,) = self.unpack(_REALS_BY_WIDTH[width])
        return float(value)

    def boolean(self) -> bool:
        """Read T or F."""
        self.skip_space()
        letter = self.take(1)
        if letter not in (b"T", b"F"):
            raise self.error("expected T or F; the file is damaged")
        return letter == b"T"

    def array(self, dtype: DTypeLike, count: int) -> Array:
        """Read `count` binary items that have no header, into an array that can be changed."""
        return np.frombuffer(self.take(count * np.dtype(dtype).itemsize), dtype).copy()

    def vector(self) -> Array:
        """Read real numbers of shape (dim,). They are float32 unless stored as binary doubles."""
        if not self.binary:
            return self._numbers(self._bracketed().split(), np.float32)
        kind = self._array_kind(_VECTOR_TYPES, "a vector")
        return self.array(_VECTOR_TYPES[kind], self.size())

    def matrix(self) -> Array:
        """As `vector`, but of shape (rows, columns). A compressed matrix is expanded."""
        if not self.binary:
            return self._text_matrix()
        kind = self._array_kind((*_MATRIX_TYPES, *COMPRESSED_KINDS), "a matrix")
        if kind in COMPRESSED_KINDS:
            return self._compressed_matrix(kind)
        rows = self.size()
        columns = self.size()
        self._check_shape(rows, columns)
        return self.array(_MATRIX_TYPES[kind], rows * columns).reshape(rows, columns)

    def _compressed_matrix(self, kind: str) -> Array:
        header = CompressedHeader(*self.unpack(HEADER_FORMAT))
        self._check_shape(header.rows, header.columns)
        payload = self.take(payload_size(kind, header.rows, header.columns))
        return expand(kind, header, payload)

    def _check_shape(self, rows: int, columns: int) -> None:
        """Refuse a huge matrix with no values, whose damage no shortage of data would reveal."""
        if rows * columns == 0 and max(rows, columns) > _LONGEST_EMPTY_MATRIX:
            raise self.error(f"a matrix cannot be {rows} x {columns}; the file is damaged")

    def packed_integers(self) -> Array:
        """Read int32 values, (count,), in the form that models hold."""
        if not self.binary:
            return self._numbers(self._bracketed().split(), np.int32)
        return self.array("<i4", self._packed_count())

    def integer_pairs(self) -> Array:
        """Read int32 values, (count, 2), which text gives as `[ 1,2 3,4 ]`."""
        if self.binary:
            return self.array("<i4", 2 * self._packed_count()).reshape(-1, 2)
        pairs = [pair.split(b",") for pair in self._bracketed().split()]
        if any(len(pair) != 2 for pair in pairs):
            raise self.error("expected pairs of integers, such as 1,2")
        return self._numbers([item for pair in pairs for item in pair], np.int32).reshape(-1, 2)

    def _packed_count(self) -> int:
        if self.take(1)[0] != _INTEGER_WIDTH:
            raise self.error("expected a vector of 32-bit integers; the file is damaged")
        return int.from_bytes(self.take(_INTEGER_WIDTH), "little")

    def integers(self) -> Array:
        """Read int32 values, (count,), in the form that tables hold, such as an alignment."""
        if not self.binary:
            return self._text_integers()
        records = self.array(_INTEGER_RECORD, self.size())
        if (records["width"] != _INTEGER_WIDTH).any():
            raise self.error("expected a vector of 32-bit integers; the file is damaged")
        return records["value"].copy()

    def _text_integers(self) -> Array:
        end = self._find(_LINE_ENDING)
        if end is None:  # Nothing else shows that the last number is whole.
            raise self.error("the last line has no ending: add one, unless the file is truncated")
        return self._numbers(self.take(end + 1).strip().strip(b"[]").split(), np.int32)

    def _array_kind(self, kinds: Collection[str], what: str) -> str:
        """Read the token that starts a binary array, such as FM for a matrix of floats."""
        if len(self.peek(_SHORTEST_ARRAY)) < _SHORTEST_ARRAY:
            raise self._truncated()
        kind = self.token()
        if kind not in kinds:
            raise self.error(f"expected {what}, found {quoted(kind, 20)}")
        return kind

    def _bracketed(self) -> bytes:
        """Read a text array, and return what stands between its brackets."""
        self.skip_space()
        if self.peek(3) == b"PKL":
            raise self.error("this is a Python pickle, which is never loaded; write Kaldi's format")
        if self.take(1) != b"[":
            raise self.error("expected '[' or Kaldi's binary marker; this is not Kaldi's format")
        end = self._find(_CLOSING_BRACKET)
        if end is None:
            raise self._truncated()
        return self.take(end + 1)[:-1]

    def _text_matrix(self) -> Array:
        lines = self._bracketed().replace(b";", b"\n").splitlines()
        rows = [self._numbers(line.split(), np.float32) for line in lines if line.strip()]
        for number, row in enumerate(rows, 1):
            if len(row) != len(rows[0]):
                raise self.error(
                    f"uneven rows: row {number} has {len(row)} values and row 1 has {len(rows[0])}"
                )
        return np.stack(rows) if rows else np.zeros((0, 0), np.float32)

    def _numbers(self, fields: list[bytes], dtype: DTypeLike) -> Array:
        try:
            with np.errstate(over="ignore"):
                return np.array(fields, dtype=dtype)
        except (ValueError, OverflowError) as error:
            raise self.error(f"expected numbers: {str(error)[:100]}") from None
