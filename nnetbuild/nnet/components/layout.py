"""What a model file holds of a component, declared as a sequence of `<Tag> value` fields.

One layout serves for reading and for writing, in text and in binary. For example,

    (Field("Dim", Kind.INTEGER), Field("Scales", Kind.VECTOR, name="factors"))

stands for the text `<Dim> 2 <Scales> [ 0.5 2 ]`, and for the record
`{"dim": 2, "factors": array([0.5, 2])}`.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from nnetbuild.io.reader import Reader
from nnetbuild.io.writer import Writer

Record = dict[str, Any]  # The values of a component's fields, by `Field.key`.


class Kind(Enum):
    """The type of a field's value. Real numbers have single precision unless they are DOUBLE."""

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
    FLAG = auto()  # A tag with no value, which is read as True.


class Presence(Enum):
    """When a file has a field."""

    ALWAYS = auto()
    NEWER = auto()  # Missing from older files, and always written.
    IF_SET = auto()  # Written only when it differs from the default.
    OBSOLETE = auto()  # Never written. It is read if there, and kept only if it has a `name`.


@dataclass(frozen=True)
class Field:
    """One value in a model file, with the tag that comes before it."""

    tag: str  # Without its angle brackets. Empty for one more value under the tag before it.
    kind: Kind
    presence: Presence = Presence.ALWAYS
    default: Any = 0  # Stands in when the record to be written lacks the key.
    name: str = ""  # The option or tensor that it holds. By default, the tag in snake case.
    shape: tuple[str, ...] = ()  # The options that an array's sizes give, axis by axis.
    read: Callable[[Reader], Any] | None = None  # For a value that older files hold otherwise.

    @property
    def key(self) -> str:
        """The name of its value in a record: `input_dim` for the tag `InputDim`."""
        return self.name or re.sub(r"(?<!^)(?=[A-Z])", "_", self.tag).lower()


_READERS: dict[Kind, Callable[[Reader], Any]] = {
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
    """Read the fields of `layout` in order, and return the values of those that the file has."""
    record: Record = {}
    is_present = True
    for field in layout:
        if field.tag:  # A field with no tag is present if the one before it is.
            is_present = _read_tag(reader, field)
        if not is_present:
            continue
        read_value = field.read or _READERS[field.kind]
        value = read_value(reader)
        if field.presence is not Presence.OBSOLETE or field.name:
            record[field.key] = value
            record.update(zip(field.shape, np.shape(value), strict=False))
    return record


def _read_tag(reader: Reader, field: Field) -> bool:
    """Pass over the field's tag, and return whether it was there."""
    if field.presence is Presence.ALWAYS:
        reader.expect(f"<{field.tag}>")
        return True
    return reader.accept(f"<{field.tag}>")


def write_record(writer: Writer, layout: Sequence[Field], record: Mapping[str, Any]) -> None:
    """Write the fields of `layout` in order. Other keys of the record are ignored."""
    is_present = True
    for field in layout:
        value = record.get(field.key, field.default)
        if field.tag:  # A field with no tag is present if the one before it is.
            is_present = _is_written(field, value)
            if is_present:
                writer.token(f"<{field.tag}>")
        if is_present:
            _write_value(writer, field.kind, value)


def _is_written(field: Field, value: Any) -> bool:
    if field.presence is Presence.IF_SET:
        return bool(value != field.default)
    return field.presence is not Presence.OBSOLETE


def _write_value(writer: Writer, kind: Kind, value: Any) -> None:
    """Write a value. An array that is absent, and so is None or the default 0, is written empty."""
    match kind:
        case Kind.INTEGER:
            writer.integer(value)
        case Kind.REAL | Kind.DOUBLE:
            writer.real(float(value), double=kind is Kind.DOUBLE)
        case Kind.BOOLEAN:
            writer.boolean(value)
        case Kind.VECTOR | Kind.DOUBLE_VECTOR:
            vector = value if np.ndim(value) else np.zeros(0)
            writer.vector(vector, double=kind is Kind.DOUBLE_VECTOR)
        case Kind.MATRIX | Kind.DOUBLE_MATRIX:
            matrix = value if np.ndim(value) else np.zeros((0, 0))
            writer.matrix(matrix, double=kind is Kind.DOUBLE_MATRIX)
        case Kind.INTEGERS | Kind.INTEGER_PAIRS:
            writer.packed_integers(np.array(value, dtype=np.int32))
        case Kind.FLAG:
            pass  # Its tag says all.
