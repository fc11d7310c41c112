"""An alignment directory's table of scores, with the most doubtful transcript first."""

import logging
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from nnetbuild.errors import quoted
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.records import blaming
from nnetbuild.io.text import read_lines
from nnetbuild.recognize.fit import LOWEST_GOOD_SCORE, LOWEST_GOOD_WINDOW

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


def write_scores(directory: Path, scores: Iterable[AlignmentScore]) -> None:
    """Write the table, and warn of the transcripts that look wrong."""
    rows = sorted(scores, key=lambda row: (not row.looks_wrong, row.worst))
    lines = (
        f"{utterance}\t{score:.3f}\t{worst:.3f}\t{start:.2f}\t{transcript}"
        for utterance, score, worst, start, transcript in rows
    )
    path = directory / SCORES_FILE
    write_lines(path, chain(["\t".join(AlignmentScore._fields)], lines))
    if wrong := [row for row in rows if row.looks_wrong]:
        log.warning(
            "%d of %d transcripts look wrong, most of all that of %s at %.1f s; %s ranks them",
            len(wrong),
            len(rows),
            quoted(wrong[0].utterance),
            wrong[0].worst_start,
            path,
        )


def read_scores(directory: Path) -> Iterator[AlignmentScore]:
    """Yield the rows of the table, those that look wrong first, or none if there is no table."""
    path = directory / SCORES_FILE
    for place, line in islice(read_lines(path), 1, None) if path.exists() else ():
        with blaming(place):
            utterance, score, worst, start, *words = line.split()
            numbers = float(score), float(worst), float(start)
        yield AlignmentScore(utterance, *numbers, " ".join(words))
