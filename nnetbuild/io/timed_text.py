"""Words with their times, and the formats that hold them: CTM, SRT, VTT and TextGrid."""

import html
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

# A subtitle ends at a pause, or before it gets too long to read.
_CUE_PAUSE_SECONDS = 0.7
_LONGEST_CUE_SECONDS = 6.0
_LONGEST_CUE_CHARACTERS = 42
_SHORTEST_INTERVAL_SECONDS = 1e-6  # Anything shorter is a rounding error.
_STYLE_CODE = re.compile(r"\{(?=\\|\w:)")  # The brace of {\an8} or {y:i}.


class Word(NamedTuple):
    """A word, with its times in seconds, and a confidence from 0 to 1 where there is one."""

    word: str
    start: float
    end: float
    confidence: float | None = None


def ctm_lines(key: str, words: Sequence[Word], channel: str = "1") -> Iterator[str]:
    """Yield `key channel start duration word` for each word, with its confidence if it has one."""
    recording = "_".join(key.split())
    for word, start, end, confidence in words:
        line = f"{recording} {channel} {start:.2f} {end - start:.2f} {word}"
        yield line if confidence is None else f"{line} {confidence:.2f}"


def subtitle_lines(utterances: Iterable[Sequence[Word]], *, is_vtt: bool = False) -> Iterator[str]:
    """Yield the lines of a SubRip or WebVTT file, as each utterance comes.

    Its words are grouped into numbered subtitles (cues).
    """
    if is_vtt:
        yield from ("WEBVTT", "")
    cues = (cue for words in utterances for cue in _cues_of(words))
    for number, cue in enumerate(cues, 1):
        times = f"{_srt_time(cue[0].start)} --> {_srt_time(cue[-1].end)}"
        text = _text_of(cue)
        yield str(number)
        yield times.replace(",", ".") if is_vtt else times
        yield html.escape(text, quote=False) if is_vtt else _without_markup(text)
        yield ""


def _cues_of(words: Sequence[Word]) -> list[list[Word]]:
    cues: list[list[Word]] = []
    for word in words:
        if cues and _fits_in_cue(word, cues[-1]):
            cues[-1].append(word)
        else:
            cues.append([word])
    return cues


def _fits_in_cue(word: Word, cue: Sequence[Word]) -> bool:
    return (
        word.start - cue[-1].end < _CUE_PAUSE_SECONDS
        and word.end - cue[0].start <= _LONGEST_CUE_SECONDS
        and len(_text_of([*cue, word])) <= _LONGEST_CUE_CHARACTERS
    )


def _text_of(words: Sequence[Word]) -> str:
    return " ".join(word.word for word in words)


def _without_markup(text: str) -> str:
    """Return text that a player shows as it is. Not all know entities, so AT&T stays so."""
    if html.unescape(text) != text:
        text = text.replace("&", "&amp;")
    return _STYLE_CODE.sub("&#123;", text.replace("<", "&lt;").replace(">", "&gt;"))


def _srt_time(time: float) -> str:
    seconds, milliseconds = divmod(round(1000 * time), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02d}:{minutes:02d}:{seconds:02d},{milliseconds:03d}"


def textgrid_lines(tiers: Mapping[str, Sequence[Word]], duration: float) -> Iterator[str]:
    """Yield the lines of a TextGrid, in Praat's long form, for a recording of `duration` seconds.

    `tiers` maps a name, such as "words" or "phones", to its items in order of time.
    """
    yield 'File type = "ooTextFile"'
    yield 'Object class = "TextGrid"'
    yield ""
    yield "xmin = 0"
    yield f"xmax = {duration:.3f}"
    yield "tiers? <exists>"
    yield f"size = {len(tiers)}"
    yield "item []:"
    for number, (name, words) in enumerate(tiers.items(), 1):
        yield f"    item [{number}]:"
        for line in _tier_lines(name, _intervals(words, duration), duration):
            yield f"        {line}"


def _tier_lines(name: str, intervals: Sequence[Word], duration: float) -> Iterator[str]:
    yield 'class = "IntervalTier"'
    yield f'name = "{name}"'
    yield "xmin = 0"
    yield f"xmax = {duration:.3f}"
    yield f"intervals: size = {len(intervals)}"
    for number, interval in enumerate(intervals, 1):
        escaped = interval.word.replace('"', '""')
        yield f"intervals [{number}]:"
        yield f"    xmin = {interval.start:.3f}"
        yield f"    xmax = {interval.end:.3f}"
        yield f'    text = "{escaped}"'


def _intervals(words: Sequence[Word], duration: float) -> list[Word]:
    """Return the words with empty ones in the gaps, since a tier must cover the recording."""
    intervals = []
    previous_end = 0.0
    for word in words:
        intervals += [Word("", previous_end, word.start), word]
        previous_end = word.end
    intervals.append(Word("", previous_end, duration))
    return [word for word in intervals if word.end - word.start > _SHORTEST_INTERVAL_SECONDS]
