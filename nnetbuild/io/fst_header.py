"""The head of an OpenFst file of any kind, with the symbol tables that may follow it."""

import struct
from array import array
from collections.abc import Collection, ItemsView, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, quoted
from nnetbuild.io.mapped import MappedReader

_MAGIC = struct.pack("<i", 2125659606)
_SYMBOLS_MAGIC = struct.pack("<i", 2125658996)
_FIELDS = struct.Struct("<iiQqqq")
_STRING_LENGTH = struct.Struct("<I")
_SYMBOL_COUNTS = struct.Struct("<qq")  # The next free id, and the number of symbols.
_SYMBOL_ID = struct.Struct("<q")

# The flags.
_HAS_INPUT_SYMBOLS = 1
_HAS_OUTPUT_SYMBOLS = 2
_IS_ALIGNED = 4


class Header(NamedTuple):
    """What comes before an FST's states. `symbols` name its outputs, by their ids."""

    kind: str
    version: int
    properties: int
    start: int
    num_states: int
    num_arcs: int = 0  # Only a const FST gives it.
    symbols: Mapping[int, str] | None = None
    is_aligned: bool = False

    @classmethod
    def read(cls, reader: MappedReader, kinds: Collection[str]) -> "Header":
        """Read the header of an FST of one of these kinds, with standard arcs."""
        if reader.peek(len(_MAGIC)) != _MAGIC:
            raise InputError("this is not a binary OpenFst file", reader.name)
        reader.skip(len(_MAGIC))
        kind = _read_string(reader)
        arc_type = _read_string(reader)
        if kind not in kinds or arc_type != "standard":
            raise reader.error(
                f"a {quoted(kind)} FST with {quoted(arc_type)} arcs cannot be read here; "
                f"convert it to a {' or '.join(kinds)} FST with standard arcs"
            )
        version, flags, properties, start, num_states, num_arcs = reader.unpack(_FIELDS)
        if flags & _HAS_INPUT_SYMBOLS:
            SymbolTable(reader)
        symbols = SymbolTable(reader) if flags & _HAS_OUTPUT_SYMBOLS else None
        is_aligned = bool(flags & _IS_ALIGNED)
        return cls(kind, version, properties, start, num_states, num_arcs, symbols, is_aligned)

    def to_bytes(self, arc_type: bytes = b"standard", *, names_inputs: bool = False) -> bytes:
        """Return what `read` reads. With `names_inputs`, the symbols are those of both sides."""
        tables = [_symbols_bytes(self.symbols)] * (1 + names_inputs) if self.symbols else []
        flags = _HAS_OUTPUT_SYMBOLS | _HAS_INPUT_SYMBOLS * names_inputs if tables else 0
        sizes = self.start, self.num_states, self.num_arcs
        fields = _FIELDS.pack(self.version, flags, self.properties, *sizes)
        return b"".join([_MAGIC, _string(self.kind.encode()), _string(arc_type), fields, *tables])


class SymbolTable(Mapping[int, str]):
    """The symbols in an FST's file, by their ids. A name is decoded only when it is asked for.

    Of the names that share an id, as unused ones do after relabelling, the last counts.
    """

    def __init__(self, reader: MappedReader) -> None:
        if reader.take(len(_SYMBOLS_MAGIC)) != _SYMBOLS_MAGIC:
            raise reader.error("expected a symbol table; the file is damaged")
        _read_string(reader)  # The table's own name.
        _, num_symbols = reader.unpack(_SYMBOL_COUNTS)
        bounds = _entry_bounds(reader, num_symbols)
        self._data = reader.take(int(bounds[-1]))
        id_starts = bounds[1:] - _SYMBOL_ID.size
        # Every offset of the data is the start of one integer of this view.
        integers: Array = np.ndarray(max(len(self._data) - 7, 0), "<i8", self._data, strides=(1,))
        self.ids, latest = np.unique(integers[id_starts][::-1], return_index=True)
        self._starts = bounds[:-1][::-1][latest] + _STRING_LENGTH.size
        self._ends = id_starts[::-1][latest]

    def __getitem__(self, number: int) -> str:
        index = self.ids.searchsorted(number)
        if index == len(self.ids) or self.ids[index] != number:
            raise KeyError(number)
        return self._name(self._starts[index], self._ends[index])

    def __iter__(self) -> Iterator[int]:
        return map(int, self.ids.tolist())

    def __len__(self) -> int:
        return len(self.ids)

    def items(self) -> ItemsView[int, str]:
        """Return all the symbols, much faster than asking for each."""
        names = map(self._name, self._starts.tolist(), self._ends.tolist())
        return dict(zip(self, names, strict=True)).items()

    def id_of(self, name: str) -> int | None:
        """Return a name's id, if it has one. This scans the table, so it suits only a few names."""
        entry = _string(name.encode())
        start = self._data.find(entry)
        if start < 0:
            return None
        number: int = _SYMBOL_ID.unpack_from(self._data, start + len(entry))[0]
        return number if self.get(number) == name else None

    def _name(self, start: int, end: int) -> str:
        return self._data[start:end].decode(errors="replace")


def ids_of(symbols: Mapping[int, str]) -> Array:
    """Return the ids of some symbols as an array."""
    return symbols.ids if isinstance(symbols, SymbolTable) else np.fromiter(symbols, np.int64)


def ids_without(symbols: Mapping[int, str], names: Collection[str]) -> Array:
    """Return the ids of all the symbols but a few."""
    if isinstance(symbols, SymbolTable):
        left_out = [number for name in names if (number := symbols.id_of(name)) is not None]
    else:
        left_out = [number for number, name in symbols.items() if name in names]
    ids = ids_of(symbols)
    return ids[~np.isin(ids, left_out)]


def _entry_bounds(reader: MappedReader, num_symbols: int) -> Array:
    """Return how far ahead each entry of a symbol table begins, and where the last one ends."""
    data, start = reader.data, reader.offset
    overhead = _STRING_LENGTH.size + _SYMBOL_ID.size
    length_at = _STRING_LENGTH.unpack_from
    offset = start
    offsets = array("q", [start])
    try:
        for _ in range(num_symbols):
            offset += length_at(data, offset)[0] + overhead
            offsets.append(offset)
    except struct.error:
        raise reader.error("the file is truncated: it ends inside its symbol table") from None
    return np.frombuffer(offsets, np.int64) - start


def _symbols_bytes(symbols: Mapping[int, str]) -> bytes:
    counts = _SYMBOL_COUNTS.pack(max(symbols) + 1, len(symbols))
    entries = (_string(name.encode()) + _SYMBOL_ID.pack(number) for number, name in symbols.items())
    return b"".join([_SYMBOLS_MAGIC, _string(b"words"), counts, *entries])


def _read_string(reader: MappedReader) -> str:
    (length,) = reader.unpack(_STRING_LENGTH)
    return reader.take(length).decode(errors="replace")


def _string(text: bytes) -> bytes:
    return _STRING_LENGTH.pack(len(text)) + text
