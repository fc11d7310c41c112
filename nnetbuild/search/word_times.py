"""When each word of a path is said, and how sure the search is of it."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.hmm.context import Segments
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.text import read_symbols
from nnetbuild.search.decoder import Hypothesis
from nnetbuild.search.lattice import Lattice

Spans = list[tuple[int, int]]  # Output frames, from the first up to the end.


def phone_names(*folders: Path) -> dict[int, str]:
    """From the first folder that has a phones.txt."""
    paths = (path for folder in folders if (path := folder / "phones.txt").exists())
    return next(({n: name for name, n in read_symbols(path).items()} for path in paths), {})


def spans_by_phones(
    hypothesis: Hypothesis, transitions: TransitionModel, names: Mapping[int, str]
) -> Spans:
    """From the phones that are marked as a word's first and last."""
    if not hypothesis.words:
        return []
    phones, bounds = Segments.of(hypothesis.alignment, transitions)
    marks = [names.get(phone, "")[-2:] for phone in phones]
    starts = [int(bounds[n]) for n, mark in enumerate(marks) if mark in ("_B", "_S")]
    ends = [int(bounds[n + 1]) for n, mark in enumerate(marks) if mark in ("_E", "_S")]
    if len(starts) == len(ends) + 1:  # The search stopped inside a word.
        ends.append(len(hypothesis.alignment))
    return _checked(list(zip(starts, ends, strict=False)), hypothesis)


def spans_by_letters(hypothesis: Hypothesis, blank: int, space: int) -> Spans:
    tokens = hypothesis.alignment - 1
    letters = np.flatnonzero((tokens != blank) & (tokens != space))
    words = np.split(letters, np.flatnonzero(np.diff(np.cumsum(tokens == space)[letters])) + 1)
    return _checked([(int(own[0]), int(own[-1]) + 1) for own in words if len(own)], hypothesis)


def _checked(spans: Spans, hypothesis: Hypothesis) -> Spans:
    """Without marks, all that is known is roughly where the graph put each word's label."""
    if len(spans) == len(hypothesis.words):
        return spans
    frames = [*hypothesis.word_frames, len(hypothesis.alignment)]
    return list(pairwise(frames))


def confidences(
    hypothesis: Hypothesis, lattice: Lattice, costs: Array, reach: float
) -> list[float]:
    """The posterior of each word: of its arcs within `reach` frames that no twin is nearer to."""
    has_word = lattice.arcs["output"] != 0
    arcs, posteriors = lattice.arcs[has_word], lattice.posteriors(costs)[has_word]
    words, frames = np.array(hypothesis.words), np.array(hypothesis.word_frames)
    totals = np.zeros(len(words))
    for word in np.unique(words):
        twins, own = np.flatnonzero(words == word), np.flatnonzero(arcs["output"] == word)
        midpoints = (frames[twins[:-1]] + frames[twins[1:]]) / 2
        nearest = twins[np.searchsorted(midpoints, arcs["frame"][own])]
        is_near = abs(arcs["frame"][own] - frames[nearest]) <= reach
        np.add.at(totals, nearest, posteriors[own] * is_near)
    return list(np.minimum(totals, 1).tolist())
