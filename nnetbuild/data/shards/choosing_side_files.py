"""Choosing the side files of a new shard set."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from nnetbuild.data.shards.index import check_names
from nnetbuild.errors import InputError, located


def single_file(name: str, path: Path) -> tuple[str, Path]:
    """Return a file with its name in the set, which keeps the suffix of a compressed one."""
    require_files([path])
    return name + (".gz" if path.suffix == ".gz" else ""), path


def require_files(paths: Sequence[Path]) -> None:
    """Raise an InputError for the first path that is not a file."""
    for path in paths:
        if not os.path.isfile(path):
            raise InputError("there is no such file", path)


def walk(name: str, path: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[str, Path]]:
    """Yield each file at or below `path`, with its name in a set that calls `path` `name`.

    Hidden files are left out. Links are followed, as Kaldi's directories are full of them, and
    `above` has the folders on the way here, to which none may lead back.
    """
    with located(path):
        check_names([name])
        if name.endswith(".tar"):
            raise InputError("in a shard set only the shards are called *.tar")
    if not os.path.isdir(path):
        require_files([path])
        yield name, path
        return
    if path.resolve() in above:
        raise InputError("this link leads back to a folder above it", path)
    children = [child for child in sorted(path.iterdir()) if not child.name.startswith(".")]
    if not children and not above:
        raise InputError("this folder is empty", path)
    for child in children:
        yield from walk(f"{name}/{child.name}", child, (*above, path.resolve()))
