"""Checks that a command's output will not replace something else of the user's."""

from collections.abc import Iterable
from pathlib import Path

from nnetbuild.errors import InputError

# This file marks a data directory that nnetbuild wrote. Its scp files mean the archives beside
# them, even in a copy.
WRITTEN_DATA_MARK = ".nnetbuild-data"


def refuse_if_present(directory: Path, names: Iterable[str], what: str) -> None:
    """Refuse to write to a directory that holds any of `names`.

    `what` says what such a directory is, for the message: "a data directory", for one.
    """
    for name in names:
        if (directory / name).exists():
            raise InputError(
                f"this is {what} (it has {name}), whose files would be replaced; "
                "choose another --dir",
                directory,
            )
