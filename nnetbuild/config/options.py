"""Turning a line's `name=value` pairs into a dataclass of options."""

from collections.abc import Mapping
from dataclasses import MISSING
from pathlib import Path
from typing import Any, NewType, TypeVar

from nnetbuild.arrays import Array
from nnetbuild.config.limits import MAX_DIM
from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.io.reader import Reader
from nnetbuild.io.streams import is_command
from nnetbuild.io.tables import entry_file, read_entry, require_finite
from nnetbuild.settings import setting, settings_of

T = TypeVar("T")

# An option of one of these types names a file, and holds what was read from it.
MatrixFile = NewType("MatrixFile", Array)
VectorFile = NewType("VectorFile", Array)
_FILE_READERS = {MatrixFile: Reader.matrix, VectorFile: Reader.vector}


def dimension(default: Any = MISSING, doc: str = "", **limits: Any) -> Any:
    """A size. It is required unless it has a default; a default of 0 means "worked out"."""
    return setting(default, doc, **{"at_least": 1, "at_most": MAX_DIM, **limits})


def parse_options(cls: type[T], values: Mapping[str, str], directory: Path) -> T:
    """Every option must be known. Files are looked for here, and then in `directory`."""
    settings = settings_of(cls).values()
    known = {key: s for s in settings for key in (s.dashed, *s.rule.aliases)}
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
    if missing := [s.dashed for s in settings if s.required and s.name not in given]:
        raise InputError(f"add the missing option {', '.join(f'{key}=' for key in missing)}")
    return cls(**given)


def find_file(name: str, directory: Path) -> Path | None:
    """Where a file that a config names is: in the current directory, or else in `directory`."""
    path = entry_file(name)
    if path is None:
        return None
    try:
        return next((found for found in (path, directory / path) if found.is_file()), None)
    except (OSError, ValueError):
        return None


def _read_file(key: str, name: str, kind: Any, directory: Path) -> Array:
    if is_command(name):
        raise InputError(f"{key} must name a file; a command in a config is never run")
    path = find_file(name, directory)
    if path is None:
        raise InputError(
            f"the {key} file {quoted(name, 200)} is in neither the current directory "
            f"nor {directory.absolute()}"
        )
    try:
        entry = name if path == entry_file(name) else f"{directory}/{name}"
        array = read_entry(entry, _FILE_READERS[kind])
        require_finite(array)
    except InputError as error:
        raise InputError(f"{key}={name}: {error.problem}") from None
    if not array.size:
        raise InputError(f"{key}={name}: the file holds no numbers")
    return array
