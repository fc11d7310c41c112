"""The JSON files that a run leaves for the report, any of which may be missing or damaged."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nnetbuild.errors import InputError
from nnetbuild.io.text import read_lines, read_text

Record = Mapping[str, Any]


@contextmanager
def blaming(where: object) -> Iterator[None]:
    """Turn a failure to parse or use a file's values into an InputError that names `where`."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError):
        raise InputError("this file is damaged; run the stage that wrote it again", where) from None


def read_record(path: Path) -> Record:
    """Return the contents of a JSON file, or nothing if it does not exist."""
    with blaming(path):
        record: Record = json.loads(read_text(path)) if path.exists() else {}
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
