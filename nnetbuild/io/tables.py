"""Kaldi's tables, which map keys such as utterance ids to arrays.

An archive (ark) holds each key followed by its value. A script (scp) is a text file that gives each
key an entry, which says where its value is: `feats.ark:17`, `feats.ark:17[0:99]` or `command |`.
A table does not say what its values are, so the caller names the method of `Reader` or `Writer`.
"""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, located, quoted
from nnetbuild.io.guards import WRITTEN_DATA_MARK
from nnetbuild.io.keys import Spellings
from nnetbuild.io.long_matrix import LongMatrix
from nnetbuild.io.objects import reading_object
from nnetbuild.io.ranges import select_range, split_range
from nnetbuild.io.reader import Reader
from nnetbuild.io.script_checks import refuse_cut_offset, root_of_relative_path, roots_for
from nnetbuild.io.specifiers import TableSource, parse_source, parse_target
from nnetbuild.io.streams import is_command, open_input, open_output, split_offset
from nnetbuild.io.text import Place, decode_lines, keyed_lines
from nnetbuild.io.writer import Writer

log = logging.getLogger(__name__)

ReadValue = Callable[[Reader], Array]
WriteValue = Callable[[Writer, Any], None]
AddEntry = Callable[[str, Array | LongMatrix | bytes], None]


def read_table(
    specifier: str, read: ReadValue = Reader.matrix, *, allow_pipes: bool = False
) -> Iterator[tuple[str, Array]]:
    """Yield the keys and values of a table, such as `scp:feats.scp`, in the file's order.

    `allow_pipes` says whether an scp's entries may be commands. The specifier itself always may.
    """
    source = parse_source(specifier)
    if source.is_script:
        yield from _read_script(source, read, allow_pipes)
        return
    try:
        yield from read_archive(source.name, read)
    except InputError as error:
        if not source.permissive:
            raise
        log.warning("%s (the option p ends the table here)", error)


def read_archive(name: str | Path, read: ReadValue = Reader.matrix) -> Iterator[tuple[str, Array]]:
    """Yield the keys and values of the archive that `open_input` finds under `name`."""
    seen_keys = set()
    with open_input(name) as stream:
        reader = Reader(stream, str(name))
        reader.skip_byte_order_mark()
        reader.subject = "before the first utterance"
        while not reader.at_end():
            key = reader.token()
            reader.subject = f"utterance {quoted(key)}"
            if key in seen_keys:
                raise reader.error("this key is repeated")
            if not key.isprintable() or "\N{REPLACEMENT CHARACTER}" in key:
                raise reader.error("this is no key; the file is damaged, or is not an archive")
            seen_keys.add(key)
            reader.start_object()
            yield key, read(reader)
            reader.subject = f"after utterance {quoted(key)}"


def _read_script(
    source: TableSource, read: ReadValue, allow_pipes: bool
) -> Iterator[tuple[str, Array]]:
    resolve = EntryResolver(Path(source.name).parent, allow_pipes=allow_pipes)
    for place, key, entry in _script_lines(source.name):
        try:
            value = read_entry(resolve(entry), read)
        except InputError as error:
            failure = InputError(f"utterance {quoted(key)}: {error}", place)
            if not source.permissive:
                raise failure from None
            log.warning("%s (the option p skips it)", failure)
        else:
            yield key, value


def _script_lines(name: str) -> Iterator[tuple[Place, str, str]]:
    """Yield the place, key and entry of each line of an scp."""
    refuse_cut_offset(Path(name))
    with open_input(name) as stream:
        yield from keyed_lines(decode_lines(stream, name))


class RandomAccessTable:
    """A table whose values are looked up by key. It takes the arguments of `read_table`.

    Of an scp, memory holds only the lines. An archive has no index, so it is read whole.
    """

    def __init__(
        self, specifier: str, read: ReadValue = Reader.matrix, *, allow_pipes: bool = False
    ) -> None:
        source = parse_source(specifier)
        self._name = source.name
        self._read = read
        self._entries: dict[str, str] = {}
        self._lines: dict[str, int] = {}
        self._values: dict[str, Array] = {}
        if not source.is_script:
            self._values = dict(read_table(specifier, read))
            return
        resolve = EntryResolver(Path(source.name).parent, allow_pipes=allow_pipes)
        for place, key, entry in _script_lines(source.name):
            with located(place):
                self._entries[key] = resolve(entry)
            self._lines[key] = place.line

    @cached_property
    def _spelling(self) -> Spellings:
        return Spellings([*self._entries, *self._values])

    def get(self, key: str) -> Array | None:
        """Return the key's value, or None if the table lacks it."""
        key = self._spelling(key)
        if key not in self._entries:
            return self._values.get(key)
        try:
            return read_entry(self._entries[key], self._read)
        except InputError as error:
            place = Place(self._name, self._lines[key])
            raise InputError(f"{quoted(key)}: {error}", place) from None

    def files(self) -> list[Path]:
        """Return the table's file and those that it points into, each once."""
        names = dict.fromkeys(map(entry_file_name, [self._name, *self._entries.values()]))
        return list(dict.fromkeys(Path(name) for name in names if name is not None))


def entry_file(entry: str) -> Path | None:
    """Return the file that an scp entry points into, or None if the entry is a command."""
    name = entry_file_name(entry)
    return None if name is None else Path(name)


def entry_file_name(entry: str) -> str | None:
    """As `entry_file`, but as it is written, which is far quicker for the lines of a long table."""
    name, _ = split_range(entry)
    return None if is_command(name) else split_offset(name)[0]


class EntryResolver:
    """Makes the paths absolute in the entries of an scp that lies in the folder `beside`.

    An archive that has moved along with its scp is found in `beside` too.
    """

    def __init__(self, beside: Path, *, allow_pipes: bool) -> None:
        self._beside = beside.absolute()
        self._roots = roots_for(beside)
        self._allow_pipes = allow_pipes
        self._last_name = self._last_found = ""  # Many lines in a row name one archive.

    def __call__(self, entry: str) -> str:
        """Return the entry with its file's absolute path, if there is such a file."""
        name = entry_file_name(entry)
        if name is None and not self._allow_pipes:
            raise InputError(f"the entry {quoted(entry)} is a command, which --no-pipes forbids")
        if not name:
            return entry
        if name != self._last_name:
            self._last_name, self._last_found = name, self._find(name)
        return self._last_found + entry.removeprefix(name)

    def _find(self, name: str) -> str:
        if not name.startswith("/"):
            root = root_of_relative_path(name, self._roots)
            return f"{root}/{name}" if root else name
        if name.endswith(".ark") and os.path.isfile(moved := self._beside / Path(name).name):
            is_ours = os.path.exists(self._beside / WRITTEN_DATA_MARK)
            return str(moved) if is_ours or not os.path.isfile(name) else name
        return name


def read_entry(entry: str | Path, read: ReadValue = Reader.matrix) -> Array:
    """Return the value in a file, or the one that an scp entry points to, cut to any range."""
    if isinstance(entry, Path):
        with reading_object(entry) as reader:
            return read(reader)
    name, range_text = split_range(entry)
    if not name:
        raise InputError("the file name is missing")
    with open_input(name) as stream:
        path, offset = split_offset(name)
        reader = Reader(stream, path, offset)
        reader.start_object()
        value = read(reader)
    if range_text is None:
        return value
    with located(entry):
        return select_range(value, range_text)


def require_finite(value: Array) -> None:
    """Refuse an array that holds NaN or infinity, and name the first such row."""
    if not np.isfinite(value).all():
        row = np.argwhere(~np.isfinite(value))[0, 0]
        raise InputError(f"row {row} holds NaN or infinity")


@contextmanager
def write_table(specifier: str, write: WriteValue = Writer.matrix) -> Iterator[AddEntry]:
    """As `write_archive`, to the files that a specifier such as `ark,t:out.txt` names."""
    target = parse_target(specifier)
    with write_archive(target.archive, target.script, write, binary=target.binary) as add:
        yield add


@contextmanager
def write_archive(
    archive: str | Path,
    script: str | Path | None,
    write: WriteValue = Writer.matrix,
    *,
    binary: bool = True,
    compress: bool = False,
    sort_script: bool = False,
) -> Iterator[AddEntry]:
    """Yield a function that adds a key and its value. The files appear when the block succeeds.

    `script` names an scp to write as well, which lists the keys as they come unless `sort_script`
    is set. `compress` stores a table of matrices as `Writer.compressed_matrix` does.
    """
    if script and len(str(archive).splitlines()) > 1:
        raise InputError(f"an scp cannot name {quoted(str(archive), 200)}, which has a line break")
    if compress:
        if write is not Writer.matrix:
            raise ValueError("only a table of single-precision matrices can be compressed")
        write = Writer.compressed_matrix
    with ExitStack() as files:
        # Opened first and so finished last: an scp never points into a missing archive.
        script_stream = files.enter_context(open_output(script)) if script else None
        archive_stream = files.enter_context(open_output(archive))
        writer = Writer(archive_stream, binary)
        unlisted: list[tuple[str, int]] = []  # Keys and offsets that the scp does not have yet.

        def list_in_script() -> None:
            if script_stream is not None:
                for key, offset in sorted(unlisted):
                    script_stream.write(f"{key} {archive}:{offset}\n".encode())
            unlisted.clear()

        def add(key: str, value: Array | LongMatrix | bytes) -> None:
            writer.token(key)
            unlisted.append((key, writer.position))
            if not sort_script:
                list_in_script()
            writer.start_object()
            write(writer, value)
            archive_stream.flush()  # The next command in a pipeline may be waiting for it.

        yield add
        list_in_script()
