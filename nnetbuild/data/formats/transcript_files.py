"""The files that hold one recording's transcript: plain text, subtitles and Praat's TextGrids."""

import html
import re
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from nnetbuild.data.formats.listing import parse_seconds
from nnetbuild.errors import InputError, located
from nnetbuild.io.documents import read_document
from nnetbuild.io.text import Place

_TIMED_LABEL = re.compile(r"\s*[0-9.]+\s+[0-9.]+\s+(\S.*)")  # As HTK and Audacity write them.

_CUE_TIMES = re.compile(r"\s*([0-9:.,]+)\s*-->\s*([0-9:.,]+)(\s.*)?")
_VOICE = re.compile(r"<v(?:\.\S+)?\s+([^>]+)>")
# Tags for style, voices and times. Any other, such as <unk>, is part of the text.
_MARKUP = re.compile(
    r"<rt>.*?</rt>|</?(?:[bciuv]|font|lang|ruby|span)(?:[.\s][^>]*)?>|<[0-9:.]+>|\{\\[^}]*\}",
    re.IGNORECASE,
)

# Both of Praat's text forms are the same strings and numbers. One has labels between them.
_PRAAT_VALUE = re.compile(r'"((?:[^"]|"")*)"|(?<![^\s=])(-?[0-9.]+(?:[eE][-+]?[0-9]+)?)(?!\S)')
_TEXT_TIER = re.compile(r"(utt(erance)?|sentence|phrase|text|transcript(ion)?|ortho?\w*|speech)s?")
_WORD_TIER = re.compile(r"(.* - )?words?")
_OTHER_TIER = re.compile(r"(.* - )?(phone(me)?|syllable|tone|note|comment|translation)s?")
_SILENCE_LABELS = ("", "sil", "sp", "<sil>", "<eps>")


class Stretch(NamedTuple):
    """What is said between two times, in seconds, or with none in the whole recording."""

    place: Place
    text: str
    speaker: str | None = None
    start: float | None = None
    end: float | None = None


def read_plain(path: Path) -> Iterator[Stretch]:
    """Yield all of a file's text, without the times if each of its lines is a timed label."""
    lines = [line for line in read_document(path) if line.strip()]
    labels = [match[1] for match in map(_TIMED_LABEL.fullmatch, lines) if match]
    if len(labels) == len(lines) > 1:
        lines = [label for label in labels if label.strip() not in _SILENCE_LABELS]
    yield Stretch(Place(str(path), 1), " ".join(lines))


def read_subtitles(path: Path) -> Iterator[Stretch]:
    """Yield the cues of a SubRip or WebVTT file: a line of times, and the text under it."""
    lines = read_document(path)
    timings = [index for index, line in enumerate(lines) if "-->" in line]
    if not timings and any(line.strip() for line in lines[1:]):
        raise InputError("these are not subtitles: no line has 'start --> end'", path)
    for index, following in zip(timings, [*timings[1:], len(lines)], strict=False):
        place = Place(str(path), index + 1)
        times = _CUE_TIMES.fullmatch(lines[index])
        if not times:
            raise InputError("expected times such as 00:00:01,000 --> 00:00:02,500", place)
        with located(place):
            start, end = (parse_seconds(time, "a time") for time in times.groups()[:2])
        body = lines[index + 1 : following]
        if following < len(lines) and body and body[-1].strip().isdigit():
            body.pop()  # The next cue's number.
        # In WebVTT, a comment or the next cue's name may come after a blank line.
        marked = " ".join(takewhile(bool, body) if path.suffix.lower() == ".vtt" else body)
        text = html.unescape(_MARKUP.sub("", marked))
        voice = _VOICE.search(marked)
        if text.strip() and end != start:
            yield Stretch(place, text, html.unescape(voice[1]) if voice else None, start, end)


def read_textgrid(path: Path) -> Iterator[Stretch]:
    """Yield the intervals of the tier of transcripts, or of a tier for each speaker.

    If there is only a tier of words, as an aligner writes it, they are one transcript.
    """
    try:
        tiers = list(_interval_tiers(path))
    except (IndexError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError("this is not a whole TextGrid, saved as text", path) from None
    tiers = [(name, tier) for name, tier in tiers if not _OTHER_TIER.fullmatch(name.lower())]
    texts = [tier for name, tier in tiers if _TEXT_TIER.fullmatch(name.lower())]
    speakers = [(name, tier) for name, tier in tiers if not _is_of_words(name, tier)]
    if texts:
        yield from texts[0]
    elif speakers:
        for name, tier in speakers:
            speaker = None if _WORD_TIER.fullmatch(name.lower()) else name or None
            yield from (item._replace(speaker=speaker) for item in tier)
    else:
        words = sorted((word for _, tier in tiers for word in tier), key=lambda w: w.start or 0)
        yield Stretch(Place(str(path), 1), " ".join(word.text for word in words))


def _is_of_words(name: str, tier: list[Stretch]) -> bool:
    phrases = sum(len(item.text.split()) > 1 for item in tier)
    return bool(_WORD_TIER.fullmatch(name.lower())) and 2 * phrases < len(tier)


def _interval_tiers(path: Path) -> Iterator[tuple[str, list[Stretch]]]:
    """Yield the name and the labelled intervals of each tier that has any."""
    text = "\n".join(read_document(path))
    values = []
    line = 1
    position = 0
    for match in _PRAAT_VALUE.finditer(text):
        line += text.count("\n", position, match.start())
        position = match.start()
        values.append((match[2] or match[1].replace('""', '"'), line))
    values.reverse()

    def take(count: int) -> list[str]:
        return [values.pop()[0] for _ in range(count)]

    _, kind, _, _, num_tiers = take(5)
    if kind != "TextGrid":
        raise ValueError(kind)
    for _ in range(int(num_tiers)):
        kind, name, _, _, size = take(5)
        if kind != "IntervalTier":
            take(2 * int(size))  # Each point has a time and a label.
            continue
        intervals = []
        for _ in range(int(size)):
            place = Place(str(path), values[-1][1])
            start, end, label = take(3)
            if label.strip() not in _SILENCE_LABELS:
                intervals.append(Stretch(place, label, None, float(start), float(end)))
        if intervals:
            yield name.strip(), intervals


# By suffix, in lower case. Of several files for one recording, the first in this order is used.
READERS: dict[str, Callable[[Path], Iterator[Stretch]]] = {
    ".textgrid": read_textgrid,
    ".vtt": read_subtitles,
    ".srt": read_subtitles,
    ".lab": read_plain,
    ".txt": read_plain,
}
