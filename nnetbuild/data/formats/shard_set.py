"""A shard set, on a disk or behind a URL, as a corpus."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from nnetbuild.data.formats.base import CorpusFormat, ReadOptions
from nnetbuild.data.shards.sets import Member, ShardSet, is_shard_set
from nnetbuild.data.utterances import Audio, Corpus, Utterance, transcript_of


class ShardSetFormat(CorpusFormat):
    """Reads a set's table of utterances. No shard is fetched until an utterance is read."""

    def __init__(self, paths: Sequence[Path], options: ReadOptions) -> None:
        super().__init__(paths, options)
        self._sets = {path: ShardSet.open(path) for path in paths}

    @staticmethod
    def recognizes(path: Path) -> bool:
        return is_shard_set(path)

    def read(self, path: Path) -> Corpus:
        return replace(super().read(path), shards=self._sets[path])

    def utterances(self, path: Path) -> Iterator[Utterance]:
        shards = self._sets[path]
        is_audio = shards.index.kind == "audio"
        for place, record in shards.records():
            member = Member(shards, record.shard, record.offset, record.size, record.crc32)
            yield Utterance(
                id=record.id,
                speaker=sys.intern(record.speaker),
                place=place,
                words=None if record.text is None else transcript_of(record.text),
                audio=Audio(member) if is_audio else None,
                features=None if is_audio else f"{member}:{member.offset}",
                copy_of=record.copy_of,
                shard=record.shard,
                member=None if is_audio else member,
            )
