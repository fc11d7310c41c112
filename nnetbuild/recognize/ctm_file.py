"""A CTM file in either of Kaldi's forms: by utterance, or by recording."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from nnetbuild.data.placements import Placement
from nnetbuild.io.atomic import atomic_write
from nnetbuild.io.timed_text import Word, ctm_lines

# Takes an utterance's id and its words, whose times count from its own start.
AddWords = Callable[[str, Sequence[Word]], None]


@contextmanager
def writing_ctm(path: Path, placements: Mapping[str, Placement] | None) -> Iterator[AddWords]:
    """Yield a function that adds words. The file appears when the block succeeds.

    With `placements`, it is by recording, and sorted by recording, channel and time for sclite.
    """
    by_channel: dict[tuple[str, str], list[Word]] = {}
    with atomic_write(path) as file:

        def add(utterance_id: str, words: Sequence[Word]) -> None:
            if placements is None:
                file.writelines(f"{line}\n".encode() for line in ctm_lines(utterance_id, words))
                return
            recording, channel, offset = placements[utterance_id]
            by_channel.setdefault((recording, channel), []).extend(
                word._replace(start=word.start + offset, end=word.end + offset) for word in words
            )

        yield add
        for (recording, channel), words in sorted(by_channel.items()):
            words.sort(key=lambda word: word.start)
            file.writelines(f"{line}\n".encode() for line in ctm_lines(recording, words, channel))
