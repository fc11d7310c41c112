"""Making a shard set.

A shard is a run of utterances in the order of their ids, so a pass over the corpus needs one shard
at a time. Durations are known only after reading, so members wait in a scratch file.
"""

import heapq
import io
import json
import os
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.data.shards.index import (
    INDEX_FILE,
    STATISTICS_FILE,
    UTTERANCE_FILE,
    File,
    Index,
    Record,
    Shard,
    check_names,
    member_stem,
)
from nnetbuild.data.shards.members import Packed, pack_audio, pack_features
from nnetbuild.data.shards.sets import ShardSet, is_shard_set
from nnetbuild.data.stored_features import StoredFeatures, cmvn_statistics, stored_statistics
from nnetbuild.errors import InputError, located, quoted
from nnetbuild.io.atomic import atomic_write, owned_directory, write_bytes, write_lines
from nnetbuild.io.tables import write_archive
from nnetbuild.progress import tracked


class _Spooled(NamedTuple):
    utterance: Utterance
    offset: int
    size: int
    suffix: str
    duration: float


def make_shards(
    corpora: Sequence[Corpus],
    out: Path,
    count: int,
    side_files: Sequence[tuple[str, Path]],
    *,
    force: bool = False,
) -> Index:
    """`out` appears whole. Only with `force` does it replace a different set."""
    _check(corpora, count)
    check_names([UTTERANCE_FILE, STATISTICS_FILE, *(name for name, _ in side_files)])
    old = _replaceable(out)
    if old and len(old.shards) != count and not force:
        raise _taken(out)
    target = out.resolve()
    staging = target.with_name(f".{target.name[:200]}.partial")
    with owned_directory(staging):
        try:
            for leftover in ("new", "old"):  # Of a run that was killed.
                shutil.rmtree(staging / leftover, ignore_errors=True)
            index = _write_set(corpora, staging / "new", count, dict(side_files))
            if _replaceable(out):
                if old != index and not force:
                    raise _taken(out)
                target.rename(staging / "old")
            (staging / "new").rename(target)
        except OSError as error:
            error.filename = error.filename or str(out)
            raise
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return index


def _taken(out: Path) -> InputError:
    return InputError("a different shard set is here; choose another folder, or add --force", out)


def _check(corpora: Sequence[Corpus], count: int) -> None:
    for corpus in corpora:
        if corpus.has_features != corpora[0].has_features:
            raise InputError(
                f"of this and {corpora[0].path}, one has features and the other only audio; "
                "a shard set holds one kind (--audio takes the audio of both)",
                corpus.path,
            )
    for first, second in pairwise(heapq.merge(*(c.utterances for c in corpora), key=_id)):
        if first.id == second.id:
            raise InputError(f"{second.subject} is in {first.place} too", second.place)
    if count > (total := sum(len(corpus.utterances) for corpus in corpora)):
        raise InputError(f"--num-shards is {count}, but there are only {total} utterances")


def _id(utterance: Utterance) -> str:
    return utterance.id


def _replaceable(out: Path) -> Index | None:
    """The index of the set in `out`, which must hold nothing else."""
    if not out.exists():
        return None
    if not out.is_dir():
        raise InputError("this is a file; give a new folder for the shards", out)
    index = ShardSet.open(out).index if is_shard_set(out) else None
    ours = {Path(INDEX_FILE), *(Path(file.name) for file in index.everything)} if index else set()
    ours |= {folder for name in ours for folder in name.parents}
    for path in out.rglob("*"):
        if (name := path.relative_to(out)) not in ours:
            raise InputError(f"this folder has other files, such as {name}; give a new one", out)
    return index


def _write_set(
    corpora: Sequence[Corpus], folder: Path, count: int, side_files: dict[str, Path]
) -> Index:
    folder.mkdir()
    statistics: dict[str, Array] = {}
    shards: dict[int, Shard] = {}
    records: list[Record] = []
    with tempfile.TemporaryFile(dir=folder) as spool:
        members = []
        total = sum(len(corpus.utterances) for corpus in corpora)
        for utterance, packed in tracked(_packed(corpora, statistics), "reading", total):
            members.append(_Spooled(utterance, spool.tell(), len(packed.data), *packed[1:]))
            spool.write(packed.data)
        runs = list(pairwise(cut_points([member.duration for member in members], count)))
        # From the end, so that the scratch file shrinks as the shards grow.
        for number in tracked(reversed(range(count)), "writing", count):
            own = members[slice(*runs[number])]
            shards[number] = _write_shard(folder, number, own, spool, records)
            spool.truncate(own[0].offset)

    write_lines(folder / UTTERANCE_FILE, (record.encode() for record in sorted(records)))
    names = [UTTERANCE_FILE, *side_files]
    if corpora[0].has_features:
        names.append(STATISTICS_FILE)
        archive = str(folder / STATISTICS_FILE)
        with write_archive(archive, None, lambda out, stats: out.matrix(stats, double=True)) as add:
            for speaker in sorted(statistics):
                add(member_stem(speaker), statistics[speaker])
    for name, source in side_files.items():
        with source.open("rb") as file, atomic_write(folder / name) as copy:
            shutil.copyfileobj(file, copy)
    index = Index(
        "features" if corpora[0].has_features else "audio",
        tuple(shards[number] for number in range(count)),
        tuple(File.of(folder / name, name) for name in sorted(names)),
    )
    write_bytes(folder / INDEX_FILE, index.encode())
    return index


def _packed(
    corpora: Sequence[Corpus], statistics: dict[str, Array]
) -> Iterator[tuple[Utterance, Packed]]:
    """In the order of their ids. Each speaker's sums are added to `statistics`."""
    audio, features = AudioReader(), StoredFeatures()

    def of(corpus: Corpus) -> Iterator[tuple[Utterance, Packed]]:
        stored = (stored_statistics(corpus) if corpus.has_features else None) or {}
        counted = set()
        for utterance in corpus.utterances:
            with located(utterance.place, utterance.subject):
                if utterance.audio:
                    packed = pack_audio(utterance.audio, audio)
                else:
                    matrix, speaker = features.read(utterance), utterance.speaker
                    packed = pack_features(utterance, matrix)
                    if len(matrix) and speaker not in counted:
                        sums = _sums(matrix, stored.get(speaker), speaker)
                        statistics[speaker] = statistics.get(speaker, 0) + sums
                        counted |= {speaker} & stored.keys()
            yield utterance, packed

    return heapq.merge(*map(of, corpora), key=lambda pair: pair[0].id)


def _sums(features: Array, stored: Array | None, speaker: str) -> Array:
    """The data's own statistics come first, so that the set is normalized as the data was."""
    if stored is None:
        return cmvn_statistics(features)
    if stored.shape != (2, features.shape[1] + 1) or not np.isfinite(stored).all():
        raise InputError(
            f"cmvn.scp does not fit the features of {quoted(speaker)}; delete it to derive it anew"
        )
    return stored


def cut_points(durations: Sequence[float], count: int) -> list[int]:
    """The bounds of `count` runs of about equal duration, none of them empty."""
    ends = np.concatenate([[0], np.cumsum(durations)])
    cuts = [0]
    for left in range(count, 1, -1):
        goal = ends[cuts[-1]] + (ends[-1] - ends[cuts[-1]]) / left
        cut = int(np.searchsorted(ends, goal))
        if cut and goal - ends[cut - 1] < ends[cut] - goal:
            cut -= 1
        cuts.append(min(max(cut, cuts[-1] + 1), len(durations) - left + 1))
    return [*cuts, len(durations)]


def _write_shard(
    folder: Path, number: int, members: Sequence[_Spooled], spool: IO[bytes], records: list[Record]
) -> Shard:
    path = folder / f"shard-{number:05d}.tar"
    spool.seek(members[0].offset)
    with path.open("wb") as file:
        with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as tar:
            for member in members:
                utterance, data = member.utterance, spool.read(member.size)
                text = None if utterance.words is None else " ".join(utterance.words)
                labels = utterance.id, utterance.speaker, text, utterance.copy_of
                stem = member_stem(utterance.id)
                offset = _add(tar, f"{stem}.{member.suffix}", data)
                about = dict(zip(Record._fields, labels, strict=False))
                _add(tar, f"{stem}.json", json.dumps(about, ensure_ascii=False).encode())
                records.append(Record(*labels, number, offset, len(data), zlib.crc32(data)))
        file.flush()
        os.fsync(file.fileno())
    written = File.of(path, path.name)
    # With its checksum in its name, a shard cannot be taken for anyone else's file.
    name = f"{path.stem}-{written.sha256[:12]}.tar"
    path.rename(folder / name)
    duration = round(sum(member.duration for member in members), 3)
    return Shard(name, written.size, written.sha256, len(members), duration)


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> int:
    """Return the offset of `data`. The header has no time or owner."""
    header = tarfile.TarInfo(name)
    header.size = len(data)
    tar.addfile(header, io.BytesIO(data))
    return tar.offset - len(data) - -len(data) % tarfile.BLOCKSIZE
