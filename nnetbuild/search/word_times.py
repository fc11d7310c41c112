"""When each word of a path is said, and how sure the search is of it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.hmm.context import Segments
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.search.decoder import Hypothesis
from nnetbuild.search.lattice import Lattice

Spans = list[tuple[int, int]]  # For each word, its first output frame and the one after its last.

# Kaldi's marks on a phone: it begins a word, ends one, or is a word by itself.
_FIRST_PHONE_MARKS = ("_B", "_S")
_LAST_PHONE_MARKS = ("_E", "_S")

# Posteriors are too sure. These were fitted on held-out training speakers of Mini LibriSpeech.
_UNSEEN_RIVALS = 0.001  # The share of paths that are in no lattice.
_ODDS_POWER = 0.75
_ODDS_FACTOR = 0.74


def spans_by_phones(
    hypothesis: Hypothesis, transitions: TransitionModel, names: Mapping[int, str]
) -> Spans:
    """Return the words' frames, from the marks in the `names` of the path's phones."""
    spans = spans_by_marks(hypothesis, transitions, names)
    return _rough_spans(hypothesis) if spans is None else spans


def spans_by_marks(
    hypothesis: Hypothesis, transitions: TransitionModel, names: Mapping[int, str]
) -> Spans | None:
    """As `spans_by_phones`, but return None unless the marks show every word."""
    if not hypothesis.words:
        return []
    phones, bounds = Segments.of(hypothesis.alignment, transitions)
    starts = []
    ends = []
    for index, phone in enumerate(phones):
        name = names.get(phone, "")
        if name.endswith(_FIRST_PHONE_MARKS):
            starts.append(int(bounds[index]))
        if name.endswith(_LAST_PHONE_MARKS):
            ends.append(int(bounds[index + 1]))
    if len(starts) == len(ends) + 1:  # The search stopped inside a word.
        ends.append(len(hypothesis.alignment))
    spans = list(zip(starts, ends, strict=False))
    return spans if len(spans) == len(hypothesis.words) else None


def spans_by_pronunciations(
    hypothesis: Hypothesis,
    transitions: TransitionModel,
    pronunciations: Mapping[int, Sequence[Sequence[int]]],
    pauses: Collection[int],
) -> Spans:
    """Return the words' frames, by finding each word's phones in turn among those of the path.

    That needs no marks. Only the phones in `pauses` may lie between words.
    """
    phones, bounds = Segments.of(hypothesis.alignment, transitions)

    def past_pauses(position: int) -> Iterator[int]:
        yield position
        while position < len(phones) and phones[position] in pauses:
            position += 1
            yield position

    # For each word, by the phone that it may end before: its first, and the end of the word before.
    ways: list[dict[int, tuple[int, int]]] = []
    ends = [0]
    for word in hypothesis.words:
        ways.append(
            {
                first + len(spelling): (first, previous_end)
                for previous_end in ends
                for first in past_pauses(previous_end)
                for spelling in pronunciations.get(word, ())
                if phones[first : first + len(spelling)] == list(spelling)
            }
        )
        ends = list(ways[-1])
    end = next((end for end in ends if len(phones) in past_pauses(end)), None)
    if end is None:
        return _rough_spans(hypothesis)
    spans = []
    for way in reversed(ways):
        first, previous_end = way[end]
        spans.append((int(bounds[first]), int(bounds[end])))
        end = previous_end
    return spans[::-1]


def spans_by_letters(hypothesis: Hypothesis, blank: int, space: int) -> Spans:
    """Return the words' frames in a CTC model's path, each from its first letter to its last.

    `blank` and `space` are the numbers of those two outputs of the model.
    """
    outputs = hypothesis.alignment - 1  # Transition-ids count from 1.
    letter_frames = np.flatnonzero((outputs != blank) & (outputs != space))
    spaces_before = np.cumsum(outputs == space)[letter_frames]
    frames_by_word = np.split(letter_frames, np.flatnonzero(np.diff(spaces_before)) + 1)
    spans = [(int(frames[0]), int(frames[-1]) + 1) for frames in frames_by_word if len(frames)]
    return spans if len(spans) == len(hypothesis.words) else _rough_spans(hypothesis)


def _rough_spans(hypothesis: Hypothesis) -> Spans:
    """Return the frames from each word's label to the next, for a path that shows no better."""
    return list(pairwise([*hypothesis.word_frames, len(hypothesis.alignment)]))


def confidences(
    hypothesis: Hypothesis, lattice: Lattice, costs: Array, reach: float
) -> list[float]:
    """Return the posterior of each word of the hypothesis, given the costs of the lattice's arcs.

    An arc with a word counts for the nearest place where the hypothesis has that word, if that
    is at most `reach` frames away.
    """
    has_word = lattice.arcs["output"] != 0
    arcs = lattice.arcs[has_word]
    posteriors = lattice.posteriors(costs)[has_word]
    words = np.array(hypothesis.words)
    word_frames = np.array(hypothesis.word_frames)
    totals = np.zeros(len(words))
    for word in np.unique(words):
        places = np.flatnonzero(words == word)
        midpoints = (word_frames[places[:-1]] + word_frames[places[1:]]) / 2
        word_arcs = np.flatnonzero(arcs["output"] == word)
        arc_frames = arcs["frame"][word_arcs]
        nearest_places = places[np.searchsorted(midpoints, arc_frames)]
        is_near = abs(arc_frames - word_frames[nearest_places]) <= reach
        np.add.at(totals, nearest_places, posteriors[word_arcs] * is_near)
    return list(np.minimum(totals, 1).tolist())


def calibrated(posterior: float) -> float:
    """Return the chance that a word with this posterior is right, which is never 0 or 1."""
    odds = (posterior + _UNSEEN_RIVALS) / (1 - posterior + _UNSEEN_RIVALS)
    true_odds: float = _ODDS_FACTOR * odds**_ODDS_POWER
    return true_odds / (1 + true_odds)
