"""A component's place in a model file, declared as a sequence of `<Token> value` fields."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from nnetbuild.io.reader import Reader
from nnetbuild.io.writer import Writer


class Kind(Enum):
    INTEGER = auto()
    REAL = auto()
    DOUBLE = auto()
    BOOLEAN = auto()
    VECTOR = auto()
    MATRIX = auto()
    DOUBLE_VECTOR = auto()
    DOUBLE_MATRIX = auto()
    INTEGERS = auto()  # A tuple.
    INTEGER_PAIRS = auto()  # A tuple of pairs.
    FLAG = auto()  # A tag with no value, which means true. Its presence is IF_SET.


class Presence(Enum):
    ALWAYS = auto()
    NEWER = auto()  # Missing from older files, and always written.
    IF_SET = auto()  # Written only when it differs from the default.
    OBSOLETE = auto()  # Read and dropped.


@dataclass(frozen=True)
class Field:
    tag: str  # Empty for one more value under the tag before it.
    kind: Kind
    presence: Presence = Presence.ALWAYS
    default: Any = 0
    name: str = ""  # The option or tensor it holds. By default, the tag in snake case.
    shape: tuple[str, ...] = ()  # The options that an array's sizes give.
    read: Callable[[Reader], Any] | None = None  # For a value that older files hold otherwise.

    @property
    def key(self) -> str:
        return self.name or re.sub(r"(?<!^)(?=[A-Z])", "_", self.tag).lower()


Record = dict[str, Any]

_READ: dict[Kind, Callable[[Reader], Any]] = {
    Kind.INTEGER: Reader.integer,
    Kind.REAL: Reader.real,
    Kind.DOUBLE: Reader.real,
    Kind.BOOLEAN: Reader.boolean,
    Kind.VECTOR: Reader.vector,
    Kind.MATRIX: Reader.matrix,
    Kind.DOUBLE_VECTOR: Reader.vector,
    Kind.DOUBLE_MATRIX: Reader.matrix,
    Kind.INTEGERS: lambda reader: tuple(reader.packed_integers().tolist()),
    Kind.INTEGER_PAIRS: lambda reader: tuple(map(tuple, reader.integer_pairs().tolist())),
    Kind.FLAG: lambda reader: True,
}


def read_record(reader: Reader, layout: Sequence[Field]) -> Record:
    record: Record = {}
    present = True
    for field in layout:
        if field.tag and field.presence is Presence.ALWAYS:
            reader.expect(f"<{field.tag}>")
            present = True
        elif field.tag:
            present = reader.accept(f"<{field.tag}>")
        if not present:
            continue
        value: Any = (field.read or _READ[field.kind])(reader)
        if field.presence is not Presence.OBSOLETE or field.name:
            record[field.key] = value
            record.update(zip(field.shape, np.shape(value), strict=False))
    return record


def write_record(writer: Writer, layout: Sequence[Field], record: Mapping[str, Any]) -> None:
    present = True
    for field in layout:
        value = record.get(field.key, field.default)
        if field.tag:
            unset = field.presence is Presence.IF_SET and value == field.default
            present = field.presence is not Presence.OBSOLETE and not unset
        if not present:
            continue
        if field.tag:
            writer.token(f"<{field.tag}>")
        match field.kind:
            case Kind.INTEGER:
                writer.integer(value)
            case Kind.REAL | Kind.DOUBLE:
                writer.real(float(value), double=field.kind is Kind.DOUBLE)
            case Kind.BOOLEAN:
                writer.boolean(value)
            case Kind.VECTOR | Kind.DOUBLE_VECTOR:
                values = value if np.ndim(value) else np.zeros(0)
                writer.vector(values, double=field.kind is Kind.DOUBLE_VECTOR)
            case Kind.MATRIX | Kind.DOUBLE_MATRIX:
                values = value if np.ndim(value) else np.zeros((0, 0))
                writer.matrix(values, double=field.kind is Kind.DOUBLE_MATRIX)
            case Kind.INTEGERS | Kind.INTEGER_PAIRS:
                writer.packed_integers(np.array(value, dtype=np.int32))
