"""Turning a line's `name=value` pairs into a dataclass of options."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING
from pathlib import Path
from typing import Any, NewType, TypeVar

from nnetbuild.arrays import Array
from nnetbuild.config.limits import MAX_DIM
from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.io.reader import Reader
from nnetbuild.io.streams import is_command
from nnetbuild.io.tables import entry_file, read_entry, require_finite
from nnetbuild.settings import Setting, setting, settings_of

T = TypeVar("T")

# An option of one of these types names a file, and holds what was read from it.
MatrixFile = NewType("MatrixFile", Array)
VectorFile = NewType("VectorFile", Array)
_FILE_READERS = {MatrixFile: Reader.matrix, VectorFile: Reader.vector}


def dimension(default: Any = MISSING, doc: str = "", **limits: Any) -> Any:
    """Return a dataclass field for a size, which is from 1 to MAX_DIM unless `limits` differ.

    It is required unless it has a default. A default of 0 means that the size is worked out.
    """
    limits = {"at_least": 1, "at_most": MAX_DIM} | limits
    return setting(default, doc, **limits)


def options_by_key(cls: type) -> dict[str, Setting]:
    """Return the fields of the dataclass `cls` under every name that a line may give them by."""
    by_key = {}
    for option in settings_of(cls).values():
        for key in (option.dashed, *option.rule.aliases):
            by_key[key] = option
    return by_key


def parse_options(cls: type[T], values: Mapping[str, str], directory: Path) -> T:
    """Return the dataclass `cls`, filled from a line's `values`, all of which it must know.

    An option that names a file gets the file's contents. `directory` is as for `find_file`.
    """
    known = options_by_key(cls)
    given: dict[str, Any] = {}
    for key, text in values.items():
        if key not in known:
            raise InputError(f"unknown option {quoted(key)}{suggestion(key, known)}")
        option = known[key]
        if option.name in given:
            raise InputError(f"{key} is another name for an option already given; keep one")
        if option.kind in _FILE_READERS:
            given[option.name] = _read_file(key, text, option.kind, directory)
        else:
            given[option.name] = option.parse(text, key)

    required = [option for option in settings_of(cls).values() if option.required]
    missing = [f"{option.dashed}=" for option in required if option.name not in given]
    if missing:
        raise InputError(f"add the missing option {', '.join(missing)}")
    return cls(**given)


def find_file(name: str, directory: Path) -> Path | None:
    """Return the path of a file that a config names, or None if there is no such file.

    It is looked for in the current directory, and then in `directory`, which is the config's.
    """
    path = entry_file(name)
    if path is None:
        return None
    with suppress(OSError, ValueError):  # The name is not one that a file could have.
        for candidate in (path, directory / path):
            if candidate.is_file():
                return candidate
    return None


def _read_file(key: str, name: str, kind: Any, directory: Path) -> Array:
    """Return the matrix or vector, as `kind` says, that the option `key=name` stands for."""
    if is_command(name):
        raise InputError(f"{key} must name a file; a command in a config is never run")
    path = find_file(name, directory)
    if path is None:
        raise InputError(
            f"the {key} file {quoted(name, 200)} is in neither the current directory "
            f"nor {directory.absolute()}"
        )
    # The name is read rather than the path, because it may also hold an offset or a range.
    entry = name if path == entry_file(name) else f"{directory}/{name}"
    try:
        array = read_entry(entry, _FILE_READERS[kind])
        require_finite(array)
    except InputError as error:
        raise InputError(f"{key}={name}: {error.problem}") from None
    if not array.size:
        raise InputError(f"{key}={name}: the file holds no numbers")
    return array
