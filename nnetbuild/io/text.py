"""Text files as people save them: any line ending, a byte order mark, UTF-8 or UTF-16."""

import codecs
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

from nnetbuild.errors import InputError, located, quoted
from nnetbuild.io.streams import open_file
from nnetbuild.settings import parse_scalar

_repeats: ContextVar[list[str] | None] = ContextVar("repeats", default=None)
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Place:
    path: str
    line: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(head) == 4 and head[0::2].count(0) + head[1::2].count(0) == 2:
        if not any(head[1::2]):
            return "utf-16-le"
        if not any(head[0::2]):
            return "utf-16-be"
    return "utf-8"


def decode_lines(stream: BinaryIO, name: str) -> Iterator[tuple[Place, str]]:
    """Every line of a buffered stream, without its line ending."""
    encoding = _encoding(cast(Any, stream).peek(4)[:4])
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    try:
        for number, line in enumerate(text, 1):
            if "\0" in line:
                raise InputError("this is not text: it holds a NUL byte", Place(name, number))
            if _UNDECODED.search(line):
                raise InputError("this is not UTF-8 text; save it as UTF-8", Place(name, number))
            # A mark can also start a later line, where two files were joined.
            yield Place(name, number), line.rstrip("\n\x1a").lstrip("\ufeff")
    except UnicodeError:
        raise InputError("the UTF-16 text is truncated or damaged", name) from None
    finally:
        if not stream.closed:
            text.detach()


def read_lines(path: Path) -> Iterator[tuple[Place, str]]:
    with open_file(path) as file:
        yield from decode_lines(file, str(path))


def read_text(path: Path) -> str:
    return "".join(f"{line}\n" for _, line in read_lines(path))


def words_of(text: str) -> list[str]:
    """Split at white space, with composed and decomposed accents made equal."""
    return unicodedata.normalize("NFC", text).split()


@contextmanager
def collecting_repeats() -> Iterator[list[str]]:
    """Inside, a repeated key is added to the list and skipped."""
    token = _repeats.set(found := list[str]())
    try:
        yield found
    finally:
        _repeats.reset(token)


def refuse_repeat(problem: str, place: Place) -> None:
    if (found := _repeats.get()) is None:
        raise InputError(problem, place)
    found.append(f"{place}: {problem}")


def keyed(lines: Iterator[tuple[Place, str]]) -> Iterator[tuple[Place, str, str]]:
    """`key value` lines. Blank lines are skipped, and a repeated key is a mistake."""
    first_lines: dict[str, int] = {}
    for place, line in lines:
        if not line.strip():
            continue
        key, *rest = line.split(None, 1)
        if first_lines.setdefault(key, place.line) != place.line:
            refuse_repeat(f"{quoted(key)} is repeated from line {first_lines[key]}", place)
            continue
        yield place, key, "".join(rest).strip()


def read_keyed(path: Path) -> Iterator[tuple[Place, str, str]]:
    return keyed(read_lines(path))


def read_symbols(path: Path) -> dict[str, int]:
    """An OpenFst symbol table, such as words.txt."""
    symbols = {}
    for place, symbol, number in read_keyed(path):
        with located(place):
            symbols[words_of(symbol)[0]] = parse_scalar(number, int, f"the id of {quoted(symbol)}")
    return symbols


def read_integer_rows(path: Path) -> list[list[int]]:
    rows = []
    for place, line in read_lines(path):
        with located(place):
            if row := [parse_scalar(item, int, "each entry") for item in line.split()]:
                rows.append(row)
    return rows


def read_count(path: Path) -> int:
    """A file such as frame_subsampling_factor."""
    rows = read_integer_rows(path)
    if len(rows) != 1 or len(rows[0]) != 1 or rows[0][0] < 1:
        raise InputError("expected one positive number", path)
    return rows[0][0]
