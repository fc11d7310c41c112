"""Kaldi's tables (ark and scp) and their specifiers."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, located, quoted
from nnetbuild.io.guards import OWN_DATA_MARK
from nnetbuild.io.long_matrix import LongMatrix
from nnetbuild.io.reader import Reader
from nnetbuild.io.streams import is_command, open_input, open_output, split_offset
from nnetbuild.io.text import Place, decode_lines, keyed
from nnetbuild.io.writer import Writer

log = logging.getLogger(__name__)

ReadValue = Callable[[Reader], Array]
WriteValue = Callable[[Writer, Any], None]

# Kaldi's hints about order and read-ahead promise things that a reader is free not to use.
_READ_OPTIONS = {"b", "t", "o", "no", "s", "ns", "cs", "ncs", "p", "np", "bg"}
_WRITE_OPTIONS = {"b", "t", "f", "nf"}
_WITH_RANGE = re.compile(r"(.*)\[([^\[\]]*)\]")
_SPAN = re.compile(r"([0-9]{1,9}):([0-9]{1,9})")
# Kaldi's segment scripts round times, so a range may end this many frames late.
_ROW_TOLERANCE = 3


def _parse_specifier(specifier: str, allowed: set[str]) -> tuple[list[str], set[str], str]:
    prefix, colon, target = specifier.partition(":")
    words = [word.strip() for word in prefix.split(",")]
    kinds = [word for word in words if word in ("ark", "scp")]
    if not colon or not kinds or not target.strip():
        raise InputError(
            f"{quoted(specifier, 200)} is not a table; write ark:FILE, ark,t:FILE or scp:FILE"
        )
    options = set(words) - set(kinds)
    if unknown := sorted(options - allowed):
        raise InputError(f"unknown table option {quoted(unknown[0])}", specifier)
    return kinds, options, target.strip()


def read_table(
    specifier: str, read: ReadValue = Reader.matrix, *, allow_pipes: bool = True
) -> Iterator[tuple[str, Array]]:
    kinds, options, source = _parse_specifier(specifier, _READ_OPTIONS)
    if len(kinds) > 1:
        raise InputError("a table is read from ark: or from scp:, not from both", specifier)
    if kinds == ["scp"]:
        yield from _read_script(source, read, permissive="p" in options, allow_pipes=allow_pipes)
        return
    try:
        yield from read_archive(source, read)
    except InputError as error:
        if "p" not in options:
            raise
        log.warning("%s (the option p ends the table here)", error)


def read_archive(name: str, read: ReadValue = Reader.matrix) -> Iterator[tuple[str, Array]]:
    seen = set()
    with open_input(name) as stream:
        reader = Reader(stream, name)
        if reader.peek(3) == b"\xef\xbb\xbf":
            reader.take(3)
        reader.subject = "before the first utterance"
        while not reader.at_end():
            key = reader.token()
            reader.subject = f"utterance {quoted(key)}"
            if key in seen:
                raise reader.error("this key is repeated")
            if not key.isprintable() or "\ufffd" in key:
                raise reader.error("this is no key; the file is damaged, or is not an archive")
            seen.add(key)
            reader.start_object()
            yield key, read(reader)
            reader.subject = f"after utterance {quoted(key)}"


def _read_script(
    name: str, read: ReadValue, *, permissive: bool, allow_pipes: bool
) -> Iterator[tuple[str, Array]]:
    with open_input(name) as stream:
        for place, key, entry in keyed(decode_lines(stream, name)):
            try:
                value = read_entry(
                    resolve_entry(entry, Path(name).parent, allow_pipes=allow_pipes), read
                )
            except InputError as error:
                failure = InputError(f"utterance {quoted(key)}: {error}", place)
                if not permissive:
                    raise failure from None
                log.warning("%s (the option p skips it)", failure)
            else:
                yield key, value


class RandomAccessTable:
    """Of an scp, memory holds only the lines. An archive has no index, so it is read whole."""

    def __init__(
        self, specifier: str, read: ReadValue = Reader.matrix, *, allow_pipes: bool = True
    ) -> None:
        kinds, _, self._source = _parse_specifier(specifier, _READ_OPTIONS)
        self._read = read
        self._entries: dict[str, tuple[Place, str]] = {}
        self._values = {} if kinds == ["scp"] else dict(read_table(specifier, read))
        if kinds == ["scp"]:
            with open_input(self._source) as stream:
                for place, key, entry in keyed(decode_lines(stream, self._source)):
                    with located(place):
                        self._entries[key] = (
                            place,
                            resolve_entry(
                                entry, Path(self._source).parent, allow_pipes=allow_pipes
                            ),
                        )

    def get(self, key: str) -> Array | None:
        if key not in self._entries:
            return self._values.get(key)
        place, entry = self._entries[key]
        try:
            return read_entry(entry, self._read)
        except InputError as error:
            raise InputError(f"{quoted(key)}: {error}", place) from None

    def files(self) -> list[Path]:
        names = [self._source, *(entry for _, entry in self._entries.values())]
        return [file for file in dict.fromkeys(map(entry_file, names)) if file]


def _split_range(entry: str) -> tuple[str, str | None]:
    match = _WITH_RANGE.fullmatch(entry)
    return (match[1], match[2]) if match else (entry, None)


def entry_file(entry: str) -> Path | None:
    """The file that an scp entry points into, unless the entry is a command."""
    name = _split_range(entry)[0]
    return None if is_command(name) else Path(split_offset(name)[0])


def resolve_entry(entry: str, beside: Path, *, allow_pipes: bool) -> str:
    """Make an scp entry absolute.

    A relative path starts from the current directory, as in Kaldi, or else from `beside` or one of
    the two folders above it. An archive that has moved along with its scp is found there too.
    """
    path = entry_file(entry)
    if path is None and not allow_pipes:
        raise InputError(f"the entry {quoted(entry)} is a command, which --no-pipes forbids")
    if path is None or not entry:
        return entry
    beside = beside.absolute()
    if not path.is_absolute():
        roots = (Path.cwd(), beside, beside.parent, beside.parent.parent)
        return next((f"{root}/{entry}" for root in roots if os.path.isfile(root / path)), entry)
    has_moved = not os.path.isfile(path) or os.path.exists(beside / OWN_DATA_MARK)
    if path.suffix == ".ark" and has_moved and os.path.isfile(beside / path.name):
        return f"{beside}/{entry[entry.rindex(path.name) :]}"
    return entry


def read_entry(entry: str, read: ReadValue = Reader.matrix) -> Array:
    """One object, from a file name with an optional offset and range."""
    name, spans = _split_range(entry)
    if not name:
        raise InputError("the file name is missing")
    with open_input(name) as stream:
        reader = Reader(stream, *split_offset(name))
        reader.start_object()
        value = read(reader)
    if spans is None:
        return value
    with located(entry):
        return _select(value, spans.split(","))


def _select(value: Array, spans: list[str]) -> Array:
    if len(spans) > value.ndim:
        raise InputError("the range has too many parts")
    selection = []
    for axis, span in enumerate(spans):
        size, match = value.shape[axis], _SPAN.fullmatch(span)
        if span == ":":
            selection.append(slice(None))
            continue
        if not match or int(match[1]) > int(match[2]):
            raise InputError(f"a range is written first:last, not {quoted(span)}")
        first, last = int(match[1]), int(match[2])
        if first >= size or last >= size + (0 if axis else _ROW_TOLERANCE):
            unit = "columns" if axis else "rows"
            raise InputError(f"the range {span} goes past the end: there are {size} {unit}")
        selection.append(slice(first, last + 1))
    return value[tuple(selection)]


def require_finite(value: Array) -> None:
    if not np.isfinite(value).all():
        row = np.argwhere(~np.isfinite(value))[0, 0]
        raise InputError(f"row {row} holds NaN or infinity")


@contextmanager
def write_table(
    specifier: str, write: WriteValue = Writer.matrix
) -> Iterator[Callable[[str, Array | LongMatrix], None]]:
    """Yield a function that adds one entry. The files appear when the block succeeds."""
    kinds, options, target = _parse_specifier(specifier, _WRITE_OPTIONS)
    archive, script = target, None
    if kinds == ["ark", "scp"] and "," in target:
        archive, script = target.split(",", 1)
        if archive == "-" or archive.startswith("|"):
            raise InputError("an scp can only point into a file, not into a pipe", specifier)
        if os.path.abspath(archive) == os.path.abspath(script):
            raise InputError("the ark and the scp need different names", specifier)
    elif kinds != ["ark"]:
        raise InputError("write to ark:FILE or to ark,scp:ARK,SCP", specifier)
    with write_archive(archive, script, write, binary="t" not in options) as add:
        yield add


@contextmanager
def write_archive(
    archive: str,
    script: str | None,
    write: WriteValue = Writer.matrix,
    *,
    binary: bool = True,
    sort_script: bool = False,
) -> Iterator[Callable[[str, Array | LongMatrix], None]]:
    with ExitStack() as files:
        # Opened first and so finished last: an scp never points into a missing archive.
        index = files.enter_context(open_output(script)) if script else None
        stream = files.enter_context(open_output(archive))
        writer = Writer(stream, binary)
        waiting: list[tuple[str, int]] = []

        def write_lines() -> None:
            if index is not None:
                index.writelines(f"{key} {archive}:{at}\n".encode() for key, at in sorted(waiting))
            waiting.clear()

        def add(key: str, value: Array | LongMatrix) -> None:
            writer.token(key)
            waiting.append((key, writer.position))
            if not sort_script:
                write_lines()
            writer.start_object()
            write(writer, value)
            stream.flush()

        yield add
        write_lines()
