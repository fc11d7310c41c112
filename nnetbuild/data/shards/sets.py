"""Reading a shard set."""

import os
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from nnetbuild.data.shards.cache import Lease, lease
from nnetbuild.data.shards.index import (
    FORMAT,
    INDEX_FILE,
    LARGEST_INDEX,
    STATISTICS_FILE,
    UTTERANCE_FILE,
    File,
    Index,
    Record,
    read_records,
)
from nnetbuild.data.shards.settings import cache_folder, cache_size
from nnetbuild.data.shards.store import Store
from nnetbuild.errors import InputError, located, suggestion
from nnetbuild.io.locations import Url, as_location
from nnetbuild.io.text import Place

# A path that has been handed out must stay good, so these last as long as the process.
_side_files: dict[Path, Lease] = {}


class _Current(threading.local):
    """The shard that was read last, which other processes must not evict between two reads."""

    key: object = None
    held: Lease | None = None


_current = _Current()


@dataclass(frozen=True, eq=False)
class ShardSet:
    store: Store
    index: Index = field(repr=False)

    @classmethod
    def find(cls, location: Path) -> "ShardSet | None":
        store = Store(as_location(location))
        if (size := store.size(INDEX_FILE)) is None:
            return None
        data = b"".join(store.pieces(INDEX_FILE, min(size, LARGEST_INDEX)))
        with located(store.root / INDEX_FILE):
            return cls(store, Index.decode(data))

    @classmethod
    def open(cls, location: Path) -> "ShardSet":
        if found := cls.find(location):
            return found
        raise InputError(
            f"there is no shard set here ({INDEX_FILE} is missing); "
            "check the name, or finish the upload",
            as_location(location),
        )

    @property
    def fingerprint(self) -> str:
        """Changes with any byte of the set, but not with its location."""
        return self.index.fingerprint

    def fingerprint_files(self) -> list[Path]:
        """Local files whose contents change with the utterances, but not with the side files."""
        return [self.local(n) for n in (UTTERANCE_FILE, STATISTICS_FILE) if self.files_under(n)]

    def count_to_mix(self) -> int:
        """How many shards a shuffle may span without churning the cache, or 0 for all."""
        sizes = [shard.size for shard in self.index.shards]
        if not isinstance(self.store.root, Url) or 2 * sum(sizes) <= cache_size():
            return 0
        return max(1, cache_size() // (4 * max(sizes)))

    def records(self) -> Iterator[tuple[Place, Record]]:
        name = str(self.store.root / UTTERANCE_FILE)
        return read_records(self.local(UTTERANCE_FILE), name, self.index)

    def files_under(self, name: str) -> list[File]:
        return [file for file in self.index.files if f"{file.name}/".startswith(f"{name}/")]

    def local(self, name: str) -> Path:
        """A side file or folder. A file in a folder brings the folder, as a model needs."""
        if not self.files_under(name):
            known = {file.name.partition("/")[0] for file in self.index.files}
            hint = suggestion(name, known)
            raise InputError(f"the shard set has no such file{hint}", self.store.root / name)
        held = lease(self.store, self.files_under(name.partition("/")[0]))
        _side_files[held.folder] = held
        return held.folder / name

    def read(self, number: int, offset: int, size: int) -> bytes:
        shard = self.index.shards[number]
        key = self.store, shard, cache_folder()
        held = _current.held
        if held is None or _current.key != key or not os.path.exists(held.folder / shard.name):
            if held:
                held.close()
            _current.held = None
            _current.key, _current.held = key, (held := lease(self.store, [shard]))
        with (held.folder / shard.name).open("rb") as file:
            file.seek(offset)
            return file.read(size)


@dataclass(frozen=True, slots=True)
class Member:
    """The audio or features of one utterance."""

    shards: ShardSet
    shard: int
    offset: int
    size: int
    crc32: int

    def __str__(self) -> str:
        return str(self.shards.store.root / self.shards.index.shards[self.shard].name)

    def read(self) -> bytes:
        for _ in range(2):
            data = self.shards.read(self.shard, self.offset, self.size)
            if zlib.crc32(data) == self.crc32:
                return data
            _current.key = None  # It has changed since it was checked, so check or fetch it again.
        raise InputError(f"this file is damaged, after byte {self.offset}; run verify", self)


def is_shard_set(location: Path) -> bool:
    """Any URL is taken for one. On a disk, an index.json may be something else of the user's."""
    if isinstance(as_location(location), Url):
        return True
    if not os.path.isfile(location / INDEX_FILE):
        return False
    if os.path.isfile(location / UTTERANCE_FILE) and any(location.glob("shard-*.tar")):
        return True
    try:
        with (location / INDEX_FILE).open("rb") as file:
            return FORMAT.encode() in file.read(100)
    except OSError:
        return False
