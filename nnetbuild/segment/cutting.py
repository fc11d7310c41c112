"""From a match to utterances: the words that can be trusted, cut at pauses."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.segment.matching import Match
from nnetbuild.segment.settings import SegmentSettings
from nnetbuild.segment.text_graph import FIRST_WORD, HUB, PAUSE

_FEWEST_WORDS = 5  # Fewer in a row may be matched by chance.
_LOWEST_MEAN_SCORE = 0.4
_PASSAGE_WORDS = 60  # So many are kept even out of the text's order.
_WINDOW_SECONDS = 0.5
_LONGEST_UNKNOWN_SECONDS = 1.5
_MOST_PADDING = 0.75  # Seconds of silence at each end of an utterance.
_MOST_PADDING_BESIDE_A_GAP = 0.25
_SHORTEST_WANTED_SECONDS = 2.0


class TextWord(NamedTuple):
    """What cutting needs to know of a word of the text."""

    is_known: bool  # Whether it has a pronunciation.
    may_begin: bool  # An utterance may not, inside a number that is written as one.


class Piece(NamedTuple):
    """An utterance: its times in seconds, and the numbers of its words in the text."""

    start: float
    end: float
    words: range


class _Said(NamedTuple):
    """A word of the text, with its first frame and the one after its last."""

    number: int
    start: int
    end: int


class _Cut(NamedTuple):
    """A place between words, in frames: where the one before it ends, and the next one starts."""

    before: int
    after: int
    word: int  # The number of the word after it.

    @property
    def length(self) -> int:
        return self.after - self.before


class Cutter:
    """Makes the utterances of one recording."""

    def __init__(
        self,
        match: Match,
        text: Sequence[TextWord],
        frame_seconds: float,
        settings: SegmentSettings,
    ) -> None:
        self._match = match
        self._labels = match.labels
        self._text = text
        self._seconds = frame_seconds
        self._settings = settings
        self._is_bad = _scores_around(match, self._frames(_WINDOW_SECONDS)) < settings.min_score
        is_pause = np.where(match.labels == HUB, match.is_quiet, match.labels == PAUSE)
        self._sounds = np.flatnonzero(~is_pause | (self._is_bad & ~match.is_quiet))

    def pieces(self) -> list[Piece]:
        """Return the utterances, in the order of time."""
        runs = _in_order(list(filter(self._is_convincing, self._runs())))
        parts = (part for run in runs for part in self._good_parts(run))
        convincing = filter(self._is_convincing, parts)
        return [piece for part in convincing for piece in self._split(self._cuts_of(part))]

    def _is_convincing(self, run: Sequence[_Said]) -> bool:
        """Say whether words in a row are many enough and fit well enough not to be there by chance.

        Each word counts the same, because wrong ones are squeezed into a few frames.
        """
        if len(run) < min(_FEWEST_WORDS, len(self._text)):
            return False
        gains, ranges = self._match.gains, self._match.ranges
        scores = [gains[start:end].sum() / ranges[start:end].sum() for _, start, end in run]
        return bool(np.mean(scores) >= _LOWEST_MEAN_SCORE)

    def _frames(self, seconds: float) -> int:
        return round(seconds / self._seconds)

    def _runs(self) -> Iterator[list[_Said]]:
        """Yield the words that the path takes between one visit to the hub and the next."""
        run = []
        changes = np.flatnonzero(np.diff(self._labels, prepend=0, append=0)).tolist()
        for start, end in pairwise(changes):
            label = int(self._labels[start])
            if label >= FIRST_WORD:
                run.append(_Said(label - FIRST_WORD, start, end))
            elif label == HUB and run:
                yield run
                run = []
        if run:
            yield run

    def _good_parts(self, run: Sequence[_Said]) -> list[list[_Said]]:
        """Divide a run at the words that fit badly, and at the pauses that hold speech."""
        parts: list[list[_Said]] = [[]]
        for word in run:
            is_too_long = word.end - word.start > self._frames(_LONGEST_UNKNOWN_SECONDS)
            is_doubtful = is_too_long and not self._text[word.number].is_known
            if is_doubtful or self._is_bad[word.start : word.end].any():
                parts.append([])
            elif parts[-1] and self._quiet_from(parts[-1][-1].end) < word.start:
                parts.append([word])
            else:
                parts[-1].append(word)
        return parts

    def _quiet_from(self, frame: int) -> int:
        """Return where the pause that begins at a frame ends."""
        following = self._sounds[np.searchsorted(self._sounds, frame) :]
        return int(following[0]) if len(following) else len(self._labels)

    def _quiet_until(self, frame: int) -> int:
        """Return where the pause that ends at a frame begins."""
        earlier = self._sounds[: np.searchsorted(self._sounds, frame)]
        return int(earlier[-1]) + 1 if len(earlier) else 0

    def _cuts_of(self, run: Sequence[_Said]) -> list[_Cut]:
        """Return the pauses within and around a run at which an utterance may begin or end."""
        first, last = run[0], run[-1]
        cuts = [
            _Cut(self._quiet_until(first.start), first.start, first.number),
            *(
                _Cut(word.end, following.start, following.number)
                for word, following in pairwise(run)
            ),
            _Cut(last.end, self._quiet_from(last.end), last.number + 1),
        ]
        return [cut for cut in cuts if self._is_allowed(cut)]

    def _is_allowed(self, cut: _Cut) -> bool:
        is_at_an_end = cut.before == 0 or cut.after == len(self._labels)
        is_pause = cut.length >= self._frames(self._settings.min_pause)
        is_between_phrases = cut.word == len(self._text) or self._text[cut.word].may_begin
        return (is_at_an_end or is_pause) and is_between_phrases

    def _split(self, cuts: Sequence[_Cut]) -> Iterator[Piece]:
        """Yield the speech from the first cut to the last, divided at its longest pauses."""
        waiting = [cuts]
        while waiting:
            part = waiting.pop()
            if len(part) < 2:
                continue
            first, last = part[0], part[-1]
            start = first.after * self._seconds - self._padding(first, first is cuts[0])
            end = last.before * self._seconds + self._padding(last, last is cuts[-1])
            if end - start <= self._settings.max_seconds:
                yield Piece(round(start, 3), round(end, 3), range(first.word, last.word))
            elif len(part) > 2:
                chosen = self._best_cut(part)
                waiting += [part[chosen:], part[: chosen + 1]]

    def _best_cut(self, cuts: Sequence[_Cut]) -> int:
        """Return the index of the longest inner pause, if possible one that is not near an end."""
        margin = self._frames(_SHORTEST_WANTED_SECONDS)
        earliest, latest = cuts[0].after + margin, cuts[-1].before - margin
        return max(
            range(1, len(cuts) - 1),
            key=lambda index: (earliest <= cuts[index].before <= latest, cuts[index].length),
        )

    def _padding(self, cut: _Cut, is_outermost: bool) -> float:
        """Return the seconds of a pause that go to an utterance beside it."""
        seconds = cut.length * self._seconds
        if cut.before == 0 or cut.after == len(self._labels):
            return min(seconds, _MOST_PADDING)
        return min(seconds / 2, _MOST_PADDING_BESIDE_A_GAP if is_outermost else _MOST_PADDING)


def _scores_around(match: Match, window: int) -> Array:
    """Return for each frame the score of the window that it is the middle of."""
    if not len(match.gains):
        return match.gains
    gains, ranges = (
        np.convolve(values, np.ones(window))[window // 2 :][: len(values)]
        for values in (match.gains, match.ranges)
    )
    scores: Array = gains / ranges
    return scores


def _in_order(runs: Sequence[list[_Said]]) -> list[list[_Said]]:
    """Return the runs that follow the text's order and have the most words, and any long passage.

    The others are common phrases, or chance, within speech that the text lacks.
    """
    firsts, lasts = (np.array([run[end].number for run in runs]) for end in (0, -1))
    totals = np.zeros(len(runs), int)  # The most words in a chain that ends with each run.
    previous = {}
    for index, run in enumerate(runs):
        # Runs may overlap, as when a reader goes back to the start of a sentence.
        fitting = totals * (firsts <= firsts[index]) * (lasts < lasts[index])
        if fitting.any():
            previous[index] = int(fitting.argmax())
        totals[index] = fitting.max() + len(run)
    chain = [int(totals.argmax())] if runs else []
    while chain and chain[-1] in previous:
        chain.append(previous[chain[-1]])
    return [run for index, run in enumerate(runs) if index in chain or len(run) >= _PASSAGE_WORDS]
