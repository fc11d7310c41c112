"""Reading Kaldi's objects, binary or text: tokens, numbers, vectors and matrices."""

import re
import struct
from typing import Any, BinaryIO, cast

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, quoted
from nnetbuild.io.compressed import COMPRESSED_KINDS, decompress, payload_size

_SPACE = re.compile(rb"[ \t\r\n]")
_NOT_SPACE = re.compile(rb"[^ \t\r\n]")
_NOT_BLANK = re.compile(rb"[^ \t]")
_NEWLINE = re.compile(rb"\n")
_CLOSING_BRACKET = re.compile(rb"\]")
_LONGEST_TOKEN = 4096
_LARGEST_READ = 1 << 24
_FLOAT_TYPES = {"F": np.dtype("<f4"), "D": np.dtype("<f8")}


class Reader:
    """A cursor over a stream. Its errors name the file, the byte offset and the `subject`."""

    def __init__(self, stream: BinaryIO, name: str, offset: int = 0) -> None:
        self.name = name
        self.binary = False
        self.subject = ""
        self._stream = stream
        self._buffer = bytearray()
        self.offset = offset

    def error(self, problem: str) -> InputError:
        subject = f"{self.subject}, " if self.subject else ""
        return InputError(f"{subject}byte {self.offset}: {problem}", self.name)

    def _truncated(self) -> InputError:
        return self.error("the file is truncated: it ends in the middle of an object")

    def _read_more(self, wanted: int) -> bool:
        # Bounded pieces: a damaged size field costs only as much memory as the file has data.
        piece = cast(Any, self._stream).read1(min(max(wanted, 4096), _LARGEST_READ))
        self._buffer += piece
        return bool(piece)

    def _find(self, pattern: re.Pattern[bytes], limit: int | None = None) -> int | None:
        """How far ahead the next match is, or None at the end of the file."""
        searched = 0
        while not (match := pattern.search(self._buffer, searched)):
            searched = len(self._buffer)
            if limit is not None and searched > limit:
                raise self.error("expected a token, found other data; the file is damaged")
            if not self._read_more(searched):
                return None
        return match.start()

    def peek(self, count: int) -> bytes:
        while len(self._buffer) < count and self._read_more(count - len(self._buffer)):
            pass
        return bytes(memoryview(self._buffer)[:count])

    def take(self, count: int) -> bytes:
        data = self.peek(count)
        if len(data) < count:
            raise self._truncated()
        del self._buffer[:count]
        self.offset += count
        return data

    def skip_space(self, *, newlines: bool = True) -> None:
        ahead = self._find(_NOT_SPACE if newlines else _NOT_BLANK)
        self.take(len(self._buffer) if ahead is None else ahead)

    def at_end(self) -> bool:
        self.skip_space()
        return not self._buffer

    def start_object(self) -> None:
        """Read the marker that says whether what follows is binary."""
        if self.peek(3) == b"\xef\xbb\xbf":
            self.take(3)
        if self.peek(2) in (b"", b"\0"):
            raise self._truncated()
        self.binary = self.peek(2) == b"\0B"
        if self.binary:
            self.take(2)

    def line(self) -> str:
        end = self._find(_NEWLINE)
        if end is None:
            raise self._truncated()
        return self.take(end + 1).decode(errors="replace").strip()

    def _token_length(self) -> int:
        if self.at_end():
            raise self._truncated()
        length = self._find(_SPACE, _LONGEST_TOKEN)
        if length is None and (self.binary or not self._buffer.endswith(b">")):
            raise self._truncated()  # Only a closing tag typed by hand can end a file.
        return length or len(self._buffer)

    def peek_token(self) -> str:
        return self.peek(self._token_length()).decode(errors="replace")

    def token(self) -> str:
        token = self.take(self._token_length()).decode(errors="replace")
        if self.peek(1) == b" ":
            self.take(1)
        return token

    def accept(self, token: str) -> bool:
        found = self.peek_token() == token
        if found:
            self.token()
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.error(f"expected {token}, found {quoted(self.peek_token(), 40)}")

    def _text_number(self, kind: type, what: str) -> Any:
        token = self.token()
        try:
            return kind(token)
        except ValueError:
            raise self.error(f"expected {what}, found {quoted(token, 40)}") from None

    def integer(self) -> int:
        if not self.binary:
            value: int = self._text_number(int, "an integer")
            if abs(value) >= 2**31:
                raise self.error(f"the integer {value} does not fit in 32 bits")
            return value
        width, value = struct.unpack("<bi", self.take(5))
        if abs(width) != 4:
            raise self.error("expected a 32-bit integer; the file is damaged")
        return int(value)

    def size(self) -> int:
        value = self.integer()
        if value < 0:
            raise self.error(f"a size is negative ({value}); the file is damaged")
        return value

    def real(self) -> float:
        if not self.binary:
            return float(self._text_number(float, "a number"))
        width = self.take(1)[0]
        if width not in (4, 8):
            raise self.error("expected a floating-point number; the file is damaged")
        return float(struct.unpack("<f" if width == 4 else "<d", self.take(width))[0])

    def boolean(self) -> bool:
        self.skip_space()
        letter = self.take(1)
        if letter not in (b"T", b"F"):
            raise self.error("expected T or F; the file is damaged")
        return letter == b"T"

    def array(self, dtype: Any, count: int) -> Array:
        return np.frombuffer(self.take(count * np.dtype(dtype).itemsize), dtype).copy()

    def vector(self) -> Array:
        if not self.binary:
            return self._numbers(self._bracketed().split(), np.float32)
        kind = self._array_kind(("FV", "DV"), "a vector")
        return self.array(_FLOAT_TYPES[kind[0]], self.size())

    def matrix(self) -> Array:
        if not self.binary:
            return self._text_matrix()
        kind = self._array_kind(("FM", "DM", *COMPRESSED_KINDS), "a matrix")
        if kind in COMPRESSED_KINDS:
            low, span, rows, columns = struct.unpack("<ffII", self.take(16))
        else:
            rows, columns = self.size(), self.size()
        if (rows == 0) != (columns == 0) and max(rows, columns) > _LARGEST_READ:
            raise self.error(f"a matrix cannot be {rows} x {columns}; the file is damaged")
        if kind in COMPRESSED_KINDS:
            data = self.take(payload_size(kind, rows, columns))
            return decompress(kind, data, low, span, rows, columns)
        return self.array(_FLOAT_TYPES[kind[0]], rows * columns).reshape(rows, columns)

    def packed_integers(self) -> Array:
        """The form of integer vector that models hold."""
        if not self.binary:
            return self._numbers(self._bracketed().split(), np.int32)
        return self.array("<i4", self._packed_count())

    def integer_pairs(self) -> Array:
        """Two columns. In text: `[ 1,2 3,4 ]`."""
        if self.binary:
            return self.array("<i4", 2 * self._packed_count()).reshape(-1, 2)
        pairs = [pair.split(b",") for pair in self._bracketed().split()]
        if any(len(pair) != 2 for pair in pairs):
            raise self.error("expected pairs of integers, such as 1,2")
        return self._numbers([item for pair in pairs for item in pair], np.int32).reshape(-1, 2)

    def _packed_count(self) -> int:
        if self.take(1) != b"\4":
            raise self.error("expected a vector of 32-bit integers; the file is damaged")
        return int(struct.unpack("<I", self.take(4))[0])

    def integers(self) -> Array:
        """The form of integer vector that tables hold: alignments, for one."""
        if not self.binary:
            return self._numbers(self.line().strip("[]").encode().split(), np.int32)
        entries = self.array([("width", "i1"), ("value", "<i4")], self.size())
        if (entries["width"] != 4).any():
            raise self.error("expected a vector of 32-bit integers; the file is damaged")
        return entries["value"].copy()

    def _array_kind(self, kinds: tuple[str, ...], what: str) -> str:
        if len(self.peek(4)) < 4:
            raise self._truncated()
        kind = self.token()
        if kind not in kinds:
            raise self.error(f"expected {what}, found {quoted(kind, 20)}")
        return kind

    def _bracketed(self) -> bytes:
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

    def _numbers(self, fields: list[bytes], dtype: Any) -> Array:
        try:
            with np.errstate(over="ignore"):
                return np.array(fields, dtype=dtype)
        except (ValueError, OverflowError) as error:
            raise self.error(f"expected numbers: {str(error)[:100]}") from None
