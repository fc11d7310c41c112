"""Writing the files of a shard set into a folder.

A shard is a run of utterances in the order of their ids, so a pass over the corpus needs one shard
at a time. Durations are known only after reading, so members wait in a scratch file, the spool.
"""

import heapq
import io
import json
import os
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.audio import AudioReader
from nnetbuild.data.shards.index import (
    INDEX_FILE,
    STATISTICS_FILE,
    UTTERANCE_FILE,
    File,
    Index,
    Record,
    Shard,
    member_stem,
)
from nnetbuild.data.shards.members import Packed, pack_audio, pack_features
from nnetbuild.data.stored_features import StoredFeatures, cmvn_statistics, stored_statistics
from nnetbuild.data.utterances import Corpus, Utterance
from nnetbuild.errors import InputError, located, quoted
from nnetbuild.io.atomic import atomic_write, write_bytes, write_lines
from nnetbuild.io.tables import write_archive
from nnetbuild.io.writer import Writer
from nnetbuild.progress import tracked

_CHECKSUM_DIGITS_IN_NAME = 12


class _Spooled(NamedTuple):
    """A packed utterance whose bytes are in the spool."""

    utterance: Utterance
    offset: int
    size: int
    suffix: str
    duration: float


def write_set(
    corpora: Sequence[Corpus], folder: Path, count: int, side_files: Mapping[str, Path]
) -> Index:
    """Write a set of `count` shards into a new folder, and return its index.

    `side_files` has the files to copy in, by their names in the set.
    """
    folder.mkdir()
    packer = _Packer()
    total = sum(len(corpus.utterances) for corpus in corpora)
    with tempfile.TemporaryFile(dir=folder) as spool:
        members = _fill_spool(tracked(packer.pack(corpora), "reading", total), spool)
        shards, records = _write_shards(folder, count, members, spool)
    write_lines(folder / UTTERANCE_FILE, (record.encode() for record in sorted(records)))

    names = [UTTERANCE_FILE, *side_files]
    has_features = corpora[0].has_features
    if has_features:
        names.append(STATISTICS_FILE)
        _write_statistics(folder / STATISTICS_FILE, packer.statistics)
    for name, source in side_files.items():
        with source.open("rb") as file, atomic_write(folder / name) as copy:
            shutil.copyfileobj(file, copy)

    index = Index(
        kind="features" if has_features else "audio",
        shards=tuple(shards),
        files=tuple(File.of(folder / name, name) for name in sorted(names)),
    )
    write_bytes(folder / INDEX_FILE, index.encode())
    return index


class _Packer:
    """Packs utterances, and meanwhile gathers each speaker's CMVN `statistics`."""

    def __init__(self) -> None:
        self.statistics: dict[str, Array] = {}
        self._audio = AudioReader()
        self._features = StoredFeatures()

    def pack(self, corpora: Sequence[Corpus]) -> Iterator[tuple[Utterance, Packed]]:
        """Yield every utterance of the corpora with its bytes, in the order of their ids."""
        return heapq.merge(*map(self._pack_corpus, corpora), key=lambda pair: pair[0].id)

    def _pack_corpus(self, corpus: Corpus) -> Iterator[tuple[Utterance, Packed]]:
        stored = (stored_statistics(corpus) if corpus.has_features else None) or {}
        unused = dict(stored)
        for utterance in corpus.utterances:
            with located(utterance.place, utterance.subject):
                if utterance.audio:
                    packed = pack_audio(utterance.audio, self._audio)
                else:
                    features = self._features.read(utterance)
                    packed = pack_features(utterance, features)
                    # Stored statistics come first, so that the set is normalized as the data was.
                    speaker = utterance.speaker
                    if len(features) and speaker not in stored:
                        self._add(speaker, cmvn_statistics(features))
                    elif len(features) and speaker in unused:
                        _check_statistics(stored[speaker], features.shape[1], speaker)
                        self._add(speaker, unused.pop(speaker))
            yield utterance, packed

    def _add(self, speaker: str, statistics: Array) -> None:
        self.statistics[speaker] = self.statistics.get(speaker, 0) + statistics


def _check_statistics(statistics: Array, dim: int, speaker: str) -> None:
    if statistics.shape != (2, dim + 1) or not np.isfinite(statistics).all():
        raise InputError(
            f"cmvn.scp does not fit the features of {quoted(speaker)}; delete it to derive it anew"
        )


def _write_statistics(path: Path, statistics: Mapping[str, Array]) -> None:
    def write_doubles(writer: Writer, matrix: Array) -> None:
        writer.matrix(matrix, double=True)

    with write_archive(path, None, write_doubles) as add:
        for speaker in sorted(statistics):
            add(member_stem(speaker), statistics[speaker])


def _fill_spool(utterances: Iterable[tuple[Utterance, Packed]], spool: IO[bytes]) -> list[_Spooled]:
    members = []
    for utterance, (data, suffix, duration) in utterances:
        members.append(_Spooled(utterance, spool.tell(), len(data), suffix, duration))
        spool.write(data)
    return members


def cut_points(durations: Sequence[float], count: int) -> list[int]:
    """Return the `count` + 1 bounds of runs of about equal duration, none of them empty."""
    elapsed = np.concatenate([[0], np.cumsum(durations)])  # Before each possible cut.
    cuts = [0]
    for runs_left in range(count, 1, -1):
        start = elapsed[cuts[-1]]
        goal = start + (elapsed[-1] - start) / runs_left
        nearest = int(np.searchsorted(elapsed, goal))
        if nearest and goal - elapsed[nearest - 1] < elapsed[nearest] - goal:
            nearest -= 1
        earliest = cuts[-1] + 1
        latest = len(durations) - runs_left + 1
        cuts.append(min(max(nearest, earliest), latest))
    return [*cuts, len(durations)]


def _write_shards(
    folder: Path, count: int, members: Sequence[_Spooled], spool: IO[bytes]
) -> tuple[list[Shard], list[Record]]:
    """Move the members from the spool into shards. Return those in order, and the records."""
    cuts = cut_points([member.duration for member in members], count)
    shards = []
    records = []
    # From the end, so that the spool shrinks as the shards grow.
    for number in tracked(reversed(range(count)), "writing", count):
        run = members[cuts[number] : cuts[number + 1]]
        path = folder / f"shard-{number:05d}.tar"
        records += _write_tar(path, number, run, spool)
        shards.append(_name_by_checksum(path, run))
        spool.truncate(run[0].offset)
    return shards[::-1], records


def _write_tar(
    path: Path, number: int, members: Sequence[_Spooled], spool: IO[bytes]
) -> list[Record]:
    """Write each member's bytes and a JSON file of its labels. Return the members' records."""
    records = []
    spool.seek(members[0].offset)
    with path.open("wb") as file:
        with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as tar:
            for member in members:
                data = spool.read(member.size)
                labels = _labels(member.utterance)
                stem = member_stem(member.utterance.id)
                offset = _add_file(tar, f"{stem}.{member.suffix}", data)
                _add_file(tar, f"{stem}.json", json.dumps(labels, ensure_ascii=False).encode())
                crc32 = zlib.crc32(data)
                records.append(
                    Record(**labels, shard=number, offset=offset, size=len(data), crc32=crc32)
                )
        file.flush()
        os.fsync(file.fileno())
    return records


def _labels(utterance: Utterance) -> dict[str, Any]:
    return {
        "id": utterance.id,
        "speaker": utterance.speaker,
        "text": None if utterance.words is None else " ".join(utterance.words),
        "copy_of": utterance.copy_of,
    }


def _add_file(tar: tarfile.TarFile, name: str, data: bytes) -> int:
    """Add a file with no time or owner, and return the offset of its `data` in the tar."""
    header = tarfile.TarInfo(name)
    header.size = len(data)
    tar.addfile(header, io.BytesIO(data))
    padding = -len(data) % tarfile.BLOCKSIZE
    return tar.offset - padding - len(data)


def _name_by_checksum(path: Path, members: Sequence[_Spooled]) -> Shard:
    """Put a shard's checksum in its name, so that it cannot be taken for anyone else's file."""
    written = File.of(path, path.name)
    name = f"{path.stem}-{written.sha256[:_CHECKSUM_DIGITS_IN_NAME]}.tar"
    path.rename(path.with_name(name))
    duration = round(sum(member.duration for member in members), 3)
    return Shard(name, written.size, written.sha256, len(members), duration)
