"""Reading a shard set.

A node on its own caches whole shards. One of several caches slices of them, and only those that it
fetches ahead as its share: anything else it reads from the store, to the byte.
"""

import math
import os
import threading
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nnetbuild.data.shards.cache import Lease, lease, read_slice
from nnetbuild.data.shards.index import (
    FORMAT,
    INDEX_FILE,
    LARGEST_INDEX,
    STATISTICS_FILE,
    UTTERANCE_FILE,
    File,
    Index,
    Record,
    Shard,
    read_records,
)
from nnetbuild.data.shards.settings import cache_size, has_other_nodes
from nnetbuild.data.shards.store import Store
from nnetbuild.errors import InputError, located, suggestion
from nnetbuild.io.locations import Url, as_location, cache_folder
from nnetbuild.io.text import Place

_READ_ATTEMPTS = 2
_SMALLEST_MIXED_PART = 1 / 16  # Of a shard.
_INDEX_HEAD_BYTES = 100  # The name of the format comes within these.

# A path that has been handed out must stay good, so these last as long as the process.
_side_file_leases: dict[Path, Lease] = {}


class _LastShard(threading.local):
    """The shard that a thread read last, which others must not evict between two reads."""

    _key: object = None
    _lease: Lease | None = None

    def local_path(self, store: Store, shard: Shard) -> Path:
        """Return a checked local copy of a shard, and let go of any other shard."""
        key = store, shard, cache_folder()
        if self._lease and self._key == key:
            path = self._lease.folder / shard.name
            if os.path.exists(path):
                return path
        self.release()
        self._lease = lease(store, [shard])
        self._key = key
        return self._lease.folder / shard.name

    def release(self) -> None:
        """Let go of the shard, so that the next read checks or fetches it again."""
        if self._lease:
            self._lease.close()
        self._lease = None


_last_shard = _LastShard()


@dataclass(frozen=True, eq=False, repr=False)
class ShardSet:
    """A shard set whose index has been read. Its files are fetched and checked when needed."""

    store: Store
    index: Index

    def __repr__(self) -> str:
        return f"ShardSet({self.store.root!r}, {self.fingerprint!r})"

    @classmethod
    def find(cls, location: Path) -> "ShardSet | None":
        """Return the set at a path or URL, or None if there is no index there."""
        store = Store(as_location(location))
        size = store.size(INDEX_FILE)
        if size is None:
            return None
        data = b"".join(store.pieces(INDEX_FILE, min(size, LARGEST_INDEX)))
        with located(store.root / INDEX_FILE):
            return cls(store, Index.decode(data))

    @classmethod
    def open(cls, location: Path) -> "ShardSet":
        """Return the set at a path or URL, where there must be one."""
        if shards := cls.find(location):
            return shards
        raise InputError(
            f"there is no shard set here ({INDEX_FILE} is missing); "
            "check the name, or finish the upload",
            as_location(location),
        )

    @cached_property
    def fingerprint(self) -> str:
        """A checksum that changes with any byte of the set, but not with its location."""
        return self.index.fingerprint

    def fingerprint_files(self) -> list[Path]:
        """Return local files whose contents change with the utterances, but not the side files."""
        names = (UTTERANCE_FILE, STATISTICS_FILE)
        return [self.local(name) for name in names if self.files_under(name)]

    @property
    def is_read_in_slices(self) -> bool:
        """Whether this node should fetch only parts of the shards."""
        return not self.store.is_local and has_other_nodes()

    def count_to_mix(self, nodes: int = 1) -> float:
        """Return how many shards a node may shuffle without churning its cache, or 0 for all.

        That is all if they fit in half of the cache, and otherwise as many as fit in a quarter.
        For one of several nodes, which caches slices, it may be a part of one.
        """
        sizes = [shard.size for shard in self.index.shards]
        if self.store.is_local or 2 * sum(sizes) <= nodes * cache_size():
            return 0
        count = cache_size() / (4 * max(sizes))
        if count < 1 and nodes > 1:
            return 2.0 ** math.floor(math.log2(max(count, _SMALLEST_MIXED_PART)))
        return max(1, int(count))

    def records(self) -> Iterator[tuple[Place, Record]]:
        """Yield the place and the record of each utterance, in the order of their ids."""
        name = str(self.store.root / UTTERANCE_FILE)
        return read_records(self.local(UTTERANCE_FILE), name, self.index)

    def files_under(self, name: str) -> list[File]:
        """Return the file of this name, or the files in the folder of this name."""
        return [file for file in self.index.files if f"{file.name}/".startswith(f"{name}/")]

    def local(self, name: str) -> Path:
        """Return a checked local path for a side file or folder.

        A file in a folder brings the whole folder with it, as a model needs its neighbours.
        """
        if not self.files_under(name):
            known = {file.name.partition("/")[0] for file in self.index.files}
            hint = suggestion(name, known)
            raise InputError(f"the shard set has no such file{hint}", self.store.root / name)
        top_name = name.partition("/")[0]
        held = lease(self.store, self.files_under(top_name))
        _side_file_leases[held.folder] = held
        return held.folder / name

    def read(self, number: int, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset` on, of the shard with this number."""
        shard = self.index.shards[number]
        with _last_shard.local_path(self.store, shard).open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def read_from_slices(self, number: int, offset: int, size: int) -> bytes:
        """As `read`, but from the slices in the cache. If one is missing, there are fewer bytes."""
        end = offset + size
        return b"".join(
            read_slice(part, max(offset, part.offset), min(end, part.offset + part.size)) or b""
            for part in self.index.shards[number].slices(offset, size)
        )


@dataclass(frozen=True, slots=True)
class Member:
    """Where one utterance's audio or features lie in a set. It prints as its shard's location."""

    shards: ShardSet
    shard: int
    offset: int
    size: int
    crc32: int

    def __str__(self) -> str:
        return str(self.shards.store.root / self.shards.index.shards[self.shard].name)

    def part_among(self, parts: int) -> int:
        """Return in which of so many equal parts of its shard this begins."""
        return self.offset * parts // self.shards.index.shards[self.shard].size

    def files_to_fetch(self) -> Sequence[File]:
        """Return what the cache should hold before this is read."""
        if self.shards.store.is_local:
            return []
        shard = self.shards.index.shards[self.shard]
        return shard.slices(self.offset, self.size) if self.shards.is_read_in_slices else [shard]

    def read(self) -> bytes:
        """Return the bytes, having compared them with their checksum."""
        for data in self._copies():
            if zlib.crc32(data) == self.crc32:
                return data
        raise InputError(f"this file is damaged, after byte {self.offset}; run verify", self)

    def _copies(self) -> Iterator[bytes]:
        """Yield the bytes from the nearest place that may have them, and then afresh."""
        shards = self.shards
        if shards.is_read_in_slices:
            yield shards.read_from_slices(self.shard, self.offset, self.size)
            name = shards.index.shards[self.shard].name
            for _ in range(_READ_ATTEMPTS):
                yield b"".join(shards.store.pieces(name, self.size, self.offset))
            return
        for _ in range(_READ_ATTEMPTS):
            yield shards.read(self.shard, self.offset, self.size)
            _last_shard.release()  # It has changed since it was checked.


def is_shard_set(location: Path) -> bool:
    """Say whether a location holds a shard set, even a damaged one.

    Any URL is taken for one. On a disk, an index.json may be something else of the user's.
    """
    if isinstance(as_location(location), Url):
        return True
    if not os.path.isfile(location / INDEX_FILE):
        return False
    if os.path.isfile(location / UTTERANCE_FILE) and any(location.glob("shard-*.tar")):
        return True
    try:
        with (location / INDEX_FILE).open("rb") as file:
            return FORMAT.encode() in file.read(_INDEX_HEAD_BYTES)
    except OSError:
        return False
