"""The files that a stage was seen to read, beyond the inputs that it declares.

A stamp lists them, each with its hash. So that a project can be moved or copied, a file is named
from the work directory, or else both in full and from the nearest declared input.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nnetbuild.io.locations import cache_folder
from nnetbuild.io.reads import Reads, absolute_name, time_of_change
from nnetbuild.recipe.file_hashes import FileHashes

Entry = dict[str, Any]

_ABSENT = "absent"
_UNSTEADY = "changed while the stage ran"


class FurtherInputs:
    """Lists and checks such files, for a stage in `work` whose declared files are `declared`."""

    def __init__(self, work: Path, declared: Sequence[Path | str], hashes: FileHashes) -> None:
        self._work = Path(os.path.realpath(work))
        self._declared = declared
        self._hashes = hashes

    def entries(self, reads: Reads, left_out: Iterable[Path]) -> list[Entry]:
        """Return a stamp's entries for `reads`, but for the files and folders `left_out`."""
        declared = {absolute_name(file) for file in self._declared}
        # The shard cache is checked against the set's index, and may be emptied at any time.
        excluded = [_located(path) for path in (*left_out, cache_folder())]
        neighbours: dict[Path, int] | None = None
        entries = []
        for name in sorted(reads.keys() - declared):
            file = _located(Path(name))
            if any(map(file.is_relative_to, excluded)) or _was_temporary(file, reads[name]):
                continue
            is_steady = time_of_change(name) == reads[name]
            entry: Entry = {"hash": self._hash(file) if is_steady else _UNSTEADY}
            if file.is_relative_to(self._work):
                entry["in_work"] = str(file.relative_to(self._work))
            else:
                neighbours = self._neighbours() if neighbours is None else neighbours
                entry |= self._outside_place(file, neighbours)
            entries.append(entry)
        return entries

    def changed(self, entries: Iterable[Entry]) -> Path | None:
        """Return a file that is no longer as the stage read it, or None if there is none."""
        for entry in entries:
            places = list(self._places(entry))
            # After a copy either place may be the one that counts, and after a move one is empty.
            for file in list(filter(os.path.isfile, places)) or places:
                if self._hash(file) != entry["hash"]:
                    return file
        return None

    def _hash(self, file: Path) -> str:
        return self._hashes.of(file) if os.path.isfile(file) else _ABSENT

    def _neighbours(self) -> dict[Path, int]:
        """Return, for each folder above a declared file, the position of the first such file."""
        first_in_folder: dict[str, int] = {}
        for position, file in enumerate(self._declared):
            first_in_folder.setdefault(os.path.dirname(file), position)
        neighbours: dict[Path, int] = {}
        for folder, position in first_in_folder.items():
            real = Path(os.path.realpath(folder))
            for above in (real, *real.parents):
                neighbours.setdefault(above, position)
        return neighbours

    def _outside_place(self, file: Path, neighbours: dict[Path, int]) -> Entry:
        place: Entry = {"path": str(file)}
        if neighbours:
            position = next(neighbours[folder] for folder in file.parents if folder in neighbours)
            start = os.path.realpath(os.path.dirname(self._declared[position]))
            place |= {"near_input": position, "from_there": os.path.relpath(file, start)}
        return place

    def _places(self, entry: Entry) -> Iterator[Path]:
        if "in_work" in entry:
            yield self._work / entry["in_work"]
            return
        if "near_input" in entry:
            yield Path(self._declared[entry["near_input"]]).parent / entry["from_there"]
        yield Path(entry["path"])


def _located(path: Path) -> Path:
    """Return a path without links among its folders. If it is one itself, that stays."""
    if os.path.isdir(path):
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent), path.name)


def _was_temporary(file: Path, time_when_read: int | None) -> bool:
    """Say whether a path is a pipe, a device, or something that the stage made and removed."""
    was_there = time_when_read is not None
    return was_there and (not os.path.isfile(file) or file.is_relative_to("/proc"))
