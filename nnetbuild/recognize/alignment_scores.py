"""An alignment directory's table of scores, with the most doubtful transcript first."""

import logging
from array import array
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnetbuild.data.utterances import Utterance
from nnetbuild.errors import quoted
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.records import blaming
from nnetbuild.io.text import read_lines
from nnetbuild.recognize.fit import LOWEST_GOOD_SCORE, LOWEST_GOOD_WINDOW, Fit

log = logging.getLogger(__name__)

SCORES_FILE = "scores.tsv"


class AlignmentScore(NamedTuple):
    """A row of the table. `worst` is the score of the second of speech from `worst_start` on."""

    utterance: str
    score: float
    worst: float
    worst_start: float
    transcript: str

    @property
    def looks_wrong(self) -> bool:
        """Whether the transcript, or a part of it, is unlikely to be what was said."""
        return self.score < LOWEST_GOOD_SCORE or self.worst < LOWEST_GOOD_WINDOW


class ScoreTable:
    """Gathers the scores of a corpus, in little memory, and writes them with the worst first."""

    def __init__(self, frame_seconds: float) -> None:
        self._frame_seconds = frame_seconds
        self._utterances: list[Utterance] = []
        self._numbers = array("d")  # Three for each.

    def add(self, utterance: Utterance, fit: Fit) -> None:
        """Note how well an utterance's alignment fits."""
        self._utterances.append(utterance)
        self._numbers.extend([fit.score, fit.worst, fit.worst_frame * self._frame_seconds])

    def write(self, directory: Path) -> None:
        """Write the table, and warn of the transcripts that look wrong."""
        total = len(self._utterances)
        is_wrong = np.array([self._row(number).looks_wrong for number in range(total)], bool)
        order = np.lexsort([np.array(self._numbers[1::3]), ~is_wrong])
        lines = (
            f"{utterance}\t{score:.3f}\t{worst:.3f}\t{start:.2f}\t{transcript}"
            for utterance, score, worst, start, transcript in map(self._row, order)
        )
        path = directory / SCORES_FILE
        write_lines(path, chain(["\t".join(AlignmentScore._fields)], lines))
        if is_wrong.any():
            first = self._row(order[0])
            log.warning(
                "%d of %d transcripts look wrong, most of all that of %s at %.1f s; %s ranks them",
                is_wrong.sum(),
                total,
                quoted(first.utterance),
                first.worst_start,
                path,
            )

    def _row(self, number: int) -> AlignmentScore:
        utterance = self._utterances[number]
        score, worst, start = self._numbers[3 * number : 3 * number + 3]
        return AlignmentScore(utterance.id, score, worst, start, " ".join(utterance.transcript))


def read_scores(directory: Path) -> Iterator[AlignmentScore]:
    """Yield the rows of the table, those that look wrong first, or none if there is no table."""
    path = directory / SCORES_FILE
    for place, line in islice(read_lines(path), 1, None) if path.exists() else ():
        with blaming(place):
            utterance, score, worst, start, *words = line.split()
            numbers = float(score), float(worst), float(start)
        yield AlignmentScore(utterance, *numbers, " ".join(words))
