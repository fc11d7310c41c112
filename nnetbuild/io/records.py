"""The JSON files that a run leaves, any of which may be missing or damaged."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nnetbuild.errors import InputError
from nnetbuild.io.text import read_lines, read_text

Record = dict[str, Any]

_DAMAGED = "this file is damaged; delete it, and run the stage that wrote it again"


@contextmanager
def blaming(where: object) -> Iterator[None]:
    """Turn a failure to parse or use a file's values into an InputError that names `where`."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RecursionError):
        raise InputError(_DAMAGED, where) from None


def read_record(path: Path) -> Record:
    """Return the object in a JSON file, or an empty one if the file does not exist."""
    if not path.exists():
        return {}
    with blaming(path):
        try:
            record = json.loads(read_text(path).rstrip())
        except json.JSONDecodeError as error:
            raise InputError(_DAMAGED, f"{path}:{error.lineno}") from None
    if not isinstance(record, dict):
        raise InputError(_DAMAGED, path)
    return record


def read_log(path: Path) -> list[Record]:
    """Return the records of a training log, or none if it does not exist."""
    if not path.exists():
        return []
    records = []
    for place, line in read_lines(path):
        if line.endswith("}"):  # A run that is going on, or was killed, leaves part of a line.
            with blaming(place):
                records.append(json.loads(line))
    return records
