"""Words with their times, and the formats that hold them: CTM, SRT and TextGrid."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

_CUE_PAUSE, _CUE_SECONDS, _CUE_CHARACTERS = 0.7, 6.0, 42


class Word(NamedTuple):
    """A word, with its times in seconds, and a confidence from 0 to 1 where there is one."""

    word: str
    start: float
    end: float
    confidence: float | None = None


def ctm_lines(key: str, words: Sequence[Word]) -> Iterator[str]:
    for word, start, end, confidence in words:
        certainty = "" if confidence is None else f" {confidence:.2f}"
        yield f"{'_'.join(key.split())} 1 {start:.2f} {end - start:.2f} {word}{certainty}"


def srt_lines(words: Sequence[Word]) -> Iterator[str]:
    cues: list[list[Word]] = []
    for word in words:
        if (
            cues
            and word.start - cues[-1][-1].end < _CUE_PAUSE
            and word.end - cues[-1][0].start <= _CUE_SECONDS
            and sum(len(own.word) + 1 for own in cues[-1]) + len(word.word) <= _CUE_CHARACTERS
        ):
            cues[-1].append(word)
        else:
            cues.append([word])
    for number, cue in enumerate(cues, 1):
        yield from (str(number), f"{_clock(cue[0].start)} --> {_clock(cue[-1].end)}")
        yield from (" ".join(word.word for word in cue), "")


def _clock(seconds: float) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02d}:{whole // 60 % 60:02d}:{whole % 60:02d},{milliseconds:03d}"


def textgrid_lines(tiers: Mapping[str, Sequence[Word]], duration: float) -> Iterator[str]:
    """Praat's long form. A tier's gaps become empty intervals."""
    extent = ["xmin = 0", f"xmax = {duration:.3f}"]
    yield from ('File type = "ooTextFile"', 'Object class = "TextGrid"', "", *extent)
    yield from ("tiers? <exists>", f"size = {len(tiers)}", "item []:")
    for number, (name, words) in enumerate(tiers.items(), 1):
        intervals, reached = [], 0.0
        for word in [*words, Word("", duration, duration)]:
            pair = Word("", reached, word.start), word
            intervals += [own for own in pair if own.end - own.start > 1e-6]
            reached = word.end
        yield f"    item [{number}]:"
        heading = ['class = "IntervalTier"', f'name = "{name}"', *extent]
        yield from (f"        {line}" for line in [*heading, f"intervals: size = {len(intervals)}"])
        for index, (text, start, end, _) in enumerate(intervals, 1):
            escaped = text.replace('"', '""')
            yield f"        intervals [{index}]:"
            for line in (f"xmin = {start:.3f}", f"xmax = {end:.3f}", f'text = "{escaped}"'):
                yield f"            {line}"
