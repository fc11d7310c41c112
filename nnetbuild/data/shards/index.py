"""The format of a shard set's index and of its table of utterances. Neither is trusted."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from nnetbuild.errors import InputError, located, quoted
from nnetbuild.io.text import Place, read_lines

FORMAT = "nnetbuild shards"
VERSION = 1
INDEX_FILE = "index.json"
UTTERANCE_FILE = "utterances.jsonl"
STATISTICS_FILE = "cmvn.ark"
LARGEST_INDEX = 1 << 26  # Bytes.

_NAME_PART = re.compile(r"[\w+=,@-][\w+=,@. -]*")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_LONGEST_NAME = 200  # Bytes. File systems allow 255, and suffixes need some.
_KEPT_OF_LONG_STEM = 128
_COUNT_LIMIT = 2**62  # The sum of two counts still fits in 64 bits.
_SLICES_IN_SHARD = 32
_SMALLEST_SLICE, _LARGEST_SLICE = 1 << 15, 1 << 24  # Bytes.
_NEEDED_FILES = {"audio": {UTTERANCE_FILE}, "features": {UTTERANCE_FILE, STATISTICS_FILE}}


@dataclass(frozen=True)
class File:
    """A file of a set: its path below the set's folder, its size in bytes and its checksum."""

    name: str
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path, name: str) -> "File":
        """Read a local file through, and describe it under this name."""
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            return cls(name, file.tell(), digest)


@dataclass(frozen=True)
class Shard(File):
    """A tar file that holds a run of utterances."""

    utterances: int
    duration: float  # Seconds of audio, or frames of features.

    def slices(self, offset: int, size: int) -> list["Slice"]:
        """Return the slices that hold `size` bytes from `offset` on."""
        step = min(max(self.size // _SLICES_IN_SHARD, _SMALLEST_SLICE), _LARGEST_SLICE)
        return [
            Slice(self.name, min(step, self.size - start), self.sha256, start)
            for start in range(offset - offset % step, offset + size, step)
        ]


@dataclass(frozen=True)
class Slice(File):
    """`size` bytes of a shard from `offset` on. The name and the checksum are the whole shard's."""

    offset: int


@dataclass(frozen=True)
class Index:
    """The contents of index.json: what kind of set this is, and which files it has."""

    kind: str  # audio or features
    shards: tuple[Shard, ...]
    files: tuple[File, ...]  # The table of utterances, the statistics and the side files.

    @property
    def everything(self) -> tuple[File, ...]:
        """The shards and then the other files, without the index itself."""
        return *self.shards, *self.files

    @property
    def fingerprint(self) -> str:
        """A checksum that changes with any byte of the set."""
        return _digest(self._body())

    def _body(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **asdict(self)}

    def encode(self) -> bytes:
        """Return the bytes of index.json, which include their own checksum."""
        text = json.dumps(self._body() | {"sha256": self.fingerprint}, indent=1)
        return f"{text}\n".encode()

    @classmethod
    def decode(cls, data: bytes) -> "Index":
        """Return the index that `encode` wrote, or raise an InputError if it is not sound."""
        try:
            body = json.loads(data)
            if body["format"] != FORMAT:
                raise InputError("this is not the index of a shard set")
            if body["version"] > VERSION:
                raise InputError("a newer nnetbuild made this shard set; upgrade to use it")
            if body.pop("sha256") != _digest(body):
                raise InputError("the index is damaged: it does not match its own checksum")
            shards = tuple(Shard(**shard) for shard in body["shards"])
            files = tuple(File(**file) for file in body["files"])
            index = cls(body["kind"], shards, files)
            index._check()
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, RecursionError):
            raise InputError("the index is damaged, or is not that of a shard set") from None
        return index

    def _check(self) -> None:
        """Raise one of the errors that `decode` catches, unless every value is possible."""
        check_names([file.name for file in self.everything])
        if not _NEEDED_FILES[self.kind] <= {file.name for file in self.files}:
            raise ValueError
        for file in self.everything:
            if not (_is_count(file.size) and _SHA256.fullmatch(file.sha256)):
                raise ValueError
        for shard in self.shards:
            if not (_is_count(shard.utterances) and shard.duration >= 0):
                raise ValueError


def _digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < _COUNT_LIMIT


def check_names(names: list[str]) -> None:
    """Refuse names that leave the set's folder, collide, or mean more to Kaldi than a file."""
    seen = {INDEX_FILE}
    folders = {str(folder) for name in names for folder in PurePosixPath(name).parents}
    for name in names:
        parts = name.split("/")
        if not all(map(_is_plain_name, parts)):
            raise InputError(
                f"a file in a shard set cannot be called {quoted(name)}; "
                "use letters, digits and _-+=,@. with no dot first"
            )
        if name.endswith(".scp"):
            raise InputError(f"a shard set cannot carry {quoted(name)}: an scp may run commands")
        if name in seen or name in folders or parts[0] == INDEX_FILE:
            raise InputError(f"a shard set cannot have two things called {quoted(name)}")
        seen.add(name)


def _is_plain_name(part: str) -> bool:
    return bool(_NAME_PART.fullmatch(part)) and len(part.encode()) <= _LONGEST_NAME


def member_stem(key: str) -> str:
    """Return a file name for an id. Different ids get different names, with no dot or slash."""
    stem = re.sub(r"[^A-Za-z0-9_-]", lambda match: _percent_encoded(match[0]), key)
    if len(stem) <= _LONGEST_NAME:
        return stem
    return f"{stem[:_KEPT_OF_LONG_STEM]}~{hashlib.sha256(key.encode()).hexdigest()}"


def _percent_encoded(char: str) -> str:
    return "".join(f"%{byte:02X}" for byte in char.encode())


class Record(NamedTuple):
    """A line of the table of utterances. The last four fields locate and check its bytes."""

    id: str
    speaker: str
    text: str | None
    copy_of: str | None
    shard: int
    offset: int
    size: int
    crc32: int

    def encode(self) -> str:
        """Return the line, as JSON."""
        return json.dumps(self._asdict(), ensure_ascii=False)


def read_records(path: Path, name: str, index: Index) -> Iterator[tuple[Place, Record]]:
    """Yield each checked line of a local copy of the table, which messages call `name`."""
    previous_id = ""
    for local_place, line in read_lines(path):
        place = Place(name, local_place.line)
        with located(place):
            record = _parse_record(line, index)
            if record.id <= previous_id:
                raise InputError(f"utterance {quoted(record.id)} is repeated or out of order")
        previous_id = record.id
        yield place, record


def _parse_record(line: str, index: Index) -> Record:
    try:
        record = Record(**json.loads(line))
        if _is_possible(record, index):
            return record
    except (ValueError, TypeError, IndexError, RecursionError):
        pass
    raise InputError("this line does not describe an utterance of the set; make the set again")


def _is_possible(record: Record, index: Index) -> bool:
    """Say whether the set could have this record. A field of the wrong type may raise instead."""
    keys = [record.id, record.speaker]
    if record.copy_of is not None:
        keys.append(record.copy_of)
    text = "" if record.text is None else record.text
    "".join([*keys, text]).encode()  # This raises unless all are strings of whole characters.
    return (
        all(key.split() == [key] for key in keys)
        and all(map(_is_count, (record.shard, record.offset, record.size, record.crc32)))
        and record.offset + record.size <= index.shards[record.shard].size
    )
