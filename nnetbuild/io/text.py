"""Text files as people save them: any line ending, a byte order mark, UTF-8 or UTF-16."""

import codecs
import io
import re
import sys
import unicodedata
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, cast

from nnetbuild.errors import InputError, located, quoted
from nnetbuild.io.streams import open_file
from nnetbuild.settings import parse_scalar

_repeats: ContextVar[list[str] | None] = ContextVar("repeats", default=None)
# What `surrogateescape` makes of bytes that it cannot decode.
_UNDECODED = re.compile("[\udc80-\udcff]")
_BYTE_ORDER_MARK = "\ufeff"
_DOS_END_OF_FILE = "\x1a"
_HEAD_BYTES = 4
_BLOCK_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Place:
    """A line of a file, counted from 1, which prints as `path:line`."""

    path: str
    line: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


def _encoding_of(stream: BinaryIO) -> str:
    """Return the encoding that a buffered stream's first bytes show."""
    head = cast(Any, stream).peek(_HEAD_BYTES)[:_HEAD_BYTES]
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, two ASCII characters in UTF-16 show as a zero in every other byte.
    if len(head) == _HEAD_BYTES and head.count(0) == 2:
        if not any(head[1::2]):
            return "utf-16-le"
        if not any(head[0::2]):
            return "utf-16-be"
    return "utf-8"


def decode_lines(stream: BinaryIO, name: str) -> Iterator[tuple[Place, str]]:
    """Yield the place and text of every line of a buffered stream, without its line ending."""
    encoding = _encoding_of(stream)
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    try:
        for number, line in enumerate(text, 1):
            place = Place(name, number)
            if "\0" in line:
                raise InputError("this is not text: it holds a NUL byte", place)
            if _UNDECODED.search(line):
                raise InputError("this is not UTF-8 text; save it as UTF-8", place)
            yield place, without_marks(line)
    except UnicodeError:
        raise InputError("the UTF-16 text is truncated or damaged", name) from None
    finally:
        if not stream.closed:
            text.detach()  # Or the wrapper would close the caller's stream.


def without_marks(line: str) -> str:
    """Return a line without its ending, or a byte order mark, which joined files have midway."""
    return line.rstrip("\n" + _DOS_END_OF_FILE).lstrip(_BYTE_ORDER_MARK)


def read_lines(path: Path) -> Iterator[tuple[Place, str]]:
    """Yield the place and text of every line of a file, which may be gzipped."""
    with open_file(path) as file:
        yield from decode_lines(file, str(path))


def read_blocks(path: Path) -> Generator[str, None, None]:
    """Yield the text of a file as `read_lines` decodes it, in blocks that end with a newline.

    This is for files so large that a step of Python for each line would be too slow.
    """
    with open_file(path) as file:
        encoding = _encoding_of(file)
        with io.TextIOWrapper(file, encoding) as text:
            try:
                while block := text.read(_BLOCK_CHARACTERS) + text.readline():
                    if "\0" in block:
                        _refuse_as_text(path)
                    yield block if block.endswith("\n") else f"{block}\n"
            except UnicodeError:
                _refuse_as_text(path)


def _refuse_as_text(path: Path) -> NoReturn:
    """Raise the error of `read_lines`, which names the first line that is not text."""
    for _ in read_lines(path):
        pass
    raise InputError("the file changed while it was being read", path)


def read_text(path: Path) -> str:
    """Return a file's text, with every line ended by a newline."""
    return "".join(f"{line}\n" for _, line in read_lines(path))


def words_of(text: str) -> list[str]:
    """Split text at white space, with composed and decomposed accents made equal."""
    return unicodedata.normalize("NFC", text).split()


@contextmanager
def collecting_repeats() -> Iterator[list[str]]:
    """Yield a list that gathers a message for each repeated key, which is skipped, not refused."""
    messages: list[str] = []
    token = _repeats.set(messages)
    try:
        yield messages
    finally:
        _repeats.reset(token)


def refuse_repeat(problem: str, place: Place) -> None:
    """Raise an error about a repeated key, or only note it inside `collecting_repeats`."""
    messages = _repeats.get()
    if messages is None:
        raise InputError(problem, place)
    messages.append(f"{place}: {problem}")


def keyed_lines(lines: Iterator[tuple[Place, str]]) -> Iterator[tuple[Place, str, str]]:
    """Yield the place, key and value of each `key value` line.

    Blank lines are skipped, and a repeated key is a mistake.
    """
    first_lines: dict[str, int] = {}
    for place, line in lines:
        if not line.strip():
            continue
        key, *rest = line.split(None, 1)
        key = sys.intern(key)  # A corpus has each id in several tables.
        if key in first_lines:
            refuse_repeat(f"{quoted(key)} is repeated from line {first_lines[key]}", place)
            continue
        first_lines[key] = place.line
        yield place, key, "".join(rest).strip()


def read_keyed(path: Path) -> Iterator[tuple[Place, str, str]]:
    """Yield the place, key and value of each line of a file such as utt2spk."""
    return keyed_lines(read_lines(path))


def read_symbols(path: Path) -> dict[str, int]:
    """Return the id of each symbol of an OpenFst symbol table, such as words.txt.

    Accents are composed, unless two symbols would then be one: no id is lost.
    """
    as_written = {}
    for place, symbol, number in read_keyed(path):
        with located(place):
            as_written[symbol] = parse_scalar(number, int, f"the id of {quoted(symbol)}")
    symbols: dict[str, int] = {}
    for symbol, symbol_id in as_written.items():
        composed = unicodedata.normalize("NFC", symbol)
        is_taken = composed in as_written or composed in symbols
        symbols[symbol if is_taken else composed] = symbol_id
    return symbols


def read_integer_rows(path: Path) -> list[list[int]]:
    """Return the integers of each line that is not blank."""
    rows = []
    for place, line in read_lines(path):
        with located(place):
            row = [parse_scalar(item, int, "each entry") for item in line.split()]
        if row:
            rows.append(row)
    return rows


def read_count(path: Path) -> int:
    """Return the one positive number in a file such as frame_subsampling_factor."""
    numbers = [number for row in read_integer_rows(path) for number in row]
    if len(numbers) != 1 or numbers[0] < 1:
        raise InputError("expected one positive number", path)
    return numbers[0]
