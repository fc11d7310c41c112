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
LARGEST_INDEX = 1 << 26

_NAME_PART = re.compile(r"[\w+=,@-][\w+=,@. -]*")
_SHA256 = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class File:
    name: str
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path, name: str) -> "File":
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            return cls(name, file.tell(), digest)


@dataclass(frozen=True)
class Shard(File):
    utterances: int
    duration: float  # Seconds of audio, or frames of features.


@dataclass(frozen=True)
class Index:
    kind: str  # audio or features
    shards: tuple[Shard, ...]
    files: tuple[File, ...]

    @property
    def everything(self) -> tuple[File, ...]:
        return *self.shards, *self.files

    @property
    def fingerprint(self) -> str:
        return _digest(self._body())

    def _body(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **asdict(self)}

    def encode(self) -> bytes:
        return f"{json.dumps(self._body() | {'sha256': self.fingerprint}, indent=1)}\n".encode()

    @classmethod
    def decode(cls, data: bytes) -> "Index":
        try:
            body = json.loads(data)
            if body["format"] != FORMAT:
                raise InputError("this is not the index of a shard set")
            if body["version"] > VERSION:
                raise InputError("a newer nnetbuild made this shard set; upgrade to use it")
            if body.pop("sha256") != _digest(body):
                raise InputError("the index is damaged: it does not match its own checksum")
            shards = tuple(Shard(**shard) for shard in body["shards"])
            index = cls(body["kind"], shards, tuple(File(**file) for file in body["files"]))
            index._check()
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, RecursionError):
            raise InputError("the index is damaged, or is not that of a shard set") from None
        return index

    def _check(self) -> None:
        check_names([file.name for file in self.everything])
        needed = {"audio": {UTTERANCE_FILE}, "features": {UTTERANCE_FILE, STATISTICS_FILE}}
        if not (
            needed[self.kind] <= {file.name for file in self.files}
            and all(_is_count(f.size) and _SHA256.fullmatch(f.sha256) for f in self.everything)
            and all(_is_count(shard.utterances) and shard.duration >= 0 for shard in self.shards)
        ):
            raise ValueError


def _digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**62


def check_names(names: list[str]) -> None:
    """Each must be a file of its own below the set's folder, and mean nothing else to Kaldi."""
    seen = {INDEX_FILE}
    folders = {str(folder) for name in names for folder in PurePosixPath(name).parents}
    for name in names:
        parts = name.split("/")
        if not all(_NAME_PART.fullmatch(part) and len(part.encode()) <= 200 for part in parts):
            raise InputError(
                f"a file in a shard set cannot be called {quoted(name)}; "
                "use letters, digits and _-+=,@. with no dot first"
            )
        if name.endswith(".scp"):
            raise InputError(f"a shard set cannot carry {quoted(name)}: an scp may run commands")
        if name in seen or name in folders or parts[0] == INDEX_FILE:
            raise InputError(f"a shard set cannot have two things called {quoted(name)}")
        seen.add(name)


def member_stem(key: str) -> str:
    """A file name for an id. Different ids get different names, with no dot or slash."""
    stem = re.sub(r"[^A-Za-z0-9_-]", lambda match: _escaped(match[0]), key)
    if len(stem) <= 200:
        return stem
    return f"{stem[:128]}~{hashlib.sha256(key.encode()).hexdigest()}"


def _escaped(char: str) -> str:
    return "".join(f"%{byte:02X}" for byte in char.encode())


class Record(NamedTuple):
    """A line of the table of utterances."""

    id: str
    speaker: str
    text: str | None
    copy_of: str | None
    shard: int
    offset: int
    size: int
    crc32: int

    def encode(self) -> str:
        return json.dumps(self._asdict(), ensure_ascii=False)


def read_records(path: Path, name: str, index: Index) -> Iterator[tuple[Place, Record]]:
    """Messages call the file `name`."""
    previous = ""
    for local, line in read_lines(path):
        place = Place(name, local.line)
        with located(place):
            record = _record(line, index)
            if record.id <= previous:
                raise InputError(f"utterance {quoted(record.id)} is repeated or out of order")
        previous = record.id
        yield place, record


def _record(line: str, index: Index) -> Record:
    try:
        record = Record(**json.loads(line))
        keys = [record.id, record.speaker, record.id if record.copy_of is None else record.copy_of]
        "".join([*keys, "" if record.text is None else record.text]).encode()
        if (
            all(key.split() == [key] for key in keys)
            and all(map(_is_count, (record.shard, record.offset, record.size, record.crc32)))
            and record.offset + record.size <= index.shards[record.shard].size
        ):
            return record
    except (ValueError, TypeError, IndexError, RecursionError):
        pass
    raise InputError("this line does not describe an utterance of the set; make the set again")
