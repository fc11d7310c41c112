"""Keeping what is written to a directory inside it, whatever links it came with."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnetbuild.errors import InputError

_directories: list[Path] = []  # Not a context variable, because it binds every thread.


@contextmanager
def confined_to(*directories: Path) -> Iterator[None]:
    """Within the block, have no write to a path below these directories end up outside them.

    A directory itself may be a link, since the user named it.
    """
    _directories.extend(directories)
    try:
        yield
    finally:
        for directory in directories:
            _directories.remove(directory)


def file_to_replace(path: Path) -> Path:
    """Return where a file that is written as `path` goes.

    A link is followed, unless it lies in a confined directory: there the link itself is replaced.
    """
    if _confining_directory(path.parent) is None:
        return path.resolve()
    require_inside(path.parent)
    return path.parent.resolve() / path.name


def require_inside(folder: Path) -> None:
    """Refuse a folder that is about to be changed, if a link takes it out of its directory."""
    directory = _confining_directory(folder)
    if directory is None:
        return
    real_directory = os.path.realpath(directory)
    step = directory
    for name in Path(os.path.abspath(folder)).relative_to(directory).parts:
        step /= name
        if not Path(os.path.realpath(step)).is_relative_to(real_directory):
            raise InputError(
                f"this is a link that leads out of {directory}, so nothing is written through "
                "it; put the folder itself in its place, or remove the link",
                step,
            )


def _confining_directory(folder: Path) -> Path | None:
    """Return the confined directory that a folder's name starts with, in either of its forms."""
    named = Path(os.path.abspath(folder))
    for directory in _directories:
        for form in (os.path.abspath(directory), os.path.realpath(directory)):
            if named.is_relative_to(form):
                return Path(form)
    return None
