"""Checks of a table of paths, for mistakes that would give the wrong data without an error."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path

from nnetbuild.errors import InputError, quoted
from nnetbuild.io.streams import open_file, split_offset
from nnetbuild.io.text import Place, read_keyed

log = logging.getLogger(__name__)


def roots_for(beside: Path, *, own_folder_first: bool = False) -> list[Path]:
    """Return the folders from which a path in a file of the folder `beside` may start, in order.

    They are the current directory, as in Kaldi, then `beside` and the two folders above it.
    """
    beside = beside.absolute()
    nearest = [beside, Path.cwd()] if own_folder_first else [Path.cwd(), beside]
    return [*nearest, beside.parent, beside.parent.parent]


def root_of_relative_path(path: Path | str, roots: Iterable[Path]) -> Path | None:
    """Return the first of `roots` from which a path leads to a file or a named pipe."""
    return next((root for root in roots if _is_readable(os.path.join(root, path))), None)


def _is_readable(path: str) -> bool:
    return os.path.isfile(path) or (os.path.exists(path) and not os.path.isdir(path))


def warn_of_namesakes(places: Mapping[str, Place], roots: list[Path]) -> None:
    """Warn of the first relative path that leads to different files from different roots."""
    roots = list(dict.fromkeys(roots))
    for path, place in places.items():
        files = [file for root in roots if os.path.isfile(file := os.path.join(root, path))]
        for other in files[1:]:
            if not os.path.samefile(files[0], other):
                log.warning("%s: this is taken for %s, but could mean %s", place, files[0], other)
                return


def refuse_cut_offset(script: Path) -> None:
    """Refuse an scp that ends inside its last offset, which may then be another key's.

    An archive has each key just before its value. An scp may rename them, so a difference proves
    the cut only if the line before has kept its key.
    """
    if not _ends_in_digit(script):
        return
    *earlier, (place, key, entry) = deque(read_keyed(script), maxlen=2)
    if _follows_key(key, entry, script) is not False:
        return
    problem = f"the file seems cut inside its last line: {quoted(key)} is not at that offset"
    if any(_follows_key(key, entry, script) for _, key, entry in earlier):
        raise InputError(f"{problem}; if it is right, end the line with a newline", place)
    log.warning("%s: %s", place, problem)


def _ends_in_digit(script: Path) -> bool:
    if not os.path.isfile(script) or script.suffix == ".gz" or not script.stat().st_size:
        return False
    with open_file(script) as file:
        file.seek(-1, os.SEEK_END)
        return file.read().isdigit()


def _follows_key(key: str, entry: str, script: Path) -> bool | None:
    """Say whether an entry's offset comes right after its key, or None if that cannot be told."""
    name, offset = split_offset(entry)
    root = root_of_relative_path(Path(name), roots_for(script.parent))
    archive = root / name if root else script.parent / Path(name).name
    if not offset or not os.path.isfile(archive) or archive.suffix == ".gz":
        return None
    expected = f"{key} ".encode()
    if not len(expected) <= offset <= archive.stat().st_size:
        return False
    with open_file(archive) as file:
        file.seek(offset - len(expected))
        return file.read(len(expected)) == expected
