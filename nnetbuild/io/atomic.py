"""Files that appear whole or not at all, and directories that one run owns."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from nnetbuild.errors import InputError
from nnetbuild.io.confinement import confined_to, file_to_replace, require_inside
from nnetbuild.io.locks import locked_directory
from nnetbuild.io.reads import is_present

_PARTIAL_SUFFIX = ".partial"
_LONGEST_STEM = 200  # Leaves room for a process id and the suffix in a name of 255 bytes.


def _partial_path(path: Path) -> Path:
    """Return the hidden name under which this process prepares `path`."""
    return path.with_name(f".{path.name[:_LONGEST_STEM]}.{os.getpid()}{_PARTIAL_SUFFIX}")


@contextmanager
def atomic_write(path: Path, *, is_durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only if the block succeeds.

    Missing folders are made, and a symbolic link is written through, except within `confined_to`.
    Unless `is_durable`, a power cut may damage the file.
    """
    target = file_to_replace(path)
    if not target.is_symlink():
        if path.is_dir():
            raise InputError("is a directory; give the name of a file to write", path)
        if path.exists() and not path.is_file():  # /dev/null and named pipes must not be replaced.
            with path.open("wb") as device:
                yield device
            return
    partial = _partial_path(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # It may be a link.
        file = partial.open("xb")
    except OSError as error:
        raise InputError(f"cannot be written: {error.strerror}", path) from None
    try:
        with file:
            yield file
            file.flush()
            if is_durable:
                os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_directory(path: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `path` only if the block succeeds.

    `path` must be absent or empty.
    """
    target = path.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError("this exists already; remove it, or choose another name", path)
    partial = _partial_path(target)
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot be written: {error.strerror}", path) from None
    try:
        yield partial
        partial.replace(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_bytes(path: Path, data: bytes) -> None:
    """Replace a file's contents atomically."""
    with atomic_write(path) as file:
        file.write(data)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Write UTF-8 text atomically, adding the line endings."""
    with atomic_write(path) as file:
        file.writelines(f"{line}\n".encode() for line in lines)


def write_json(path: Path, value: object) -> None:
    """Write a value as indented JSON, atomically."""
    text = json.dumps(value, indent=2, ensure_ascii=False)
    # A path need not be valid UTF-8. What stands for its odd bytes becomes JSON's own escape.
    write_bytes(path, f"{text}\n".encode(errors="backslashreplace"))


def copy_present(names: Iterable[str], source: Path, target: Path) -> None:
    """Copy to the folder `target` those of the named files that the folder `source` has."""
    for name in names:
        if is_present(source / name):
            write_bytes(target / name, (source / name).read_bytes())


def atomic_link(link: Path, target: str) -> None:
    """Point a symbolic link at `target`, with no moment at which the link is missing."""
    require_inside(link.parent)
    partial = _partial_path(link)
    partial.unlink(missing_ok=True)
    partial.symlink_to(target)
    partial.replace(link)


def remove_partial_files(directory: Path) -> None:
    """Delete the unfinished files of a killed run. The caller must own the directory."""
    require_inside(directory)
    for path in directory.glob(f".*{_PARTIAL_SUFFIX}"):
        path.unlink()


@contextmanager
def owned_directory(directory: Path) -> Iterator[None]:
    """Create a directory and lock it for the block, or refuse if another run holds it.

    No link within it takes a write outside.
    """
    with locked_directory(directory), confined_to(directory):
        remove_partial_files(directory)
        yield
