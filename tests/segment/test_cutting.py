"""Making utterances of a match, which is made up here."""

from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.segment.cutting import Cutter, TextWord
from nnetbuild.segment.matching import Match
from nnetbuild.segment.settings import SegmentSettings
from nnetbuild.segment.text_graph import FIRST_WORD, HUB, PAUSE

FRAMES = 5  # Of each event, and half a second.


def pieces_of(events, unknown=(), joined=(), **settings):
    """Cut a word's number, a pause `.`, other speech `x`, or a word that fits badly, as a float."""
    labels = [
        {".": PAUSE, "x": HUB, "_": HUB}.get(event) or FIRST_WORD + int(event) for event in events
    ]
    is_quiet = [event in (".", "_") for event in events]  # `_` is quiet, and in the hub.
    gains = [0.0 if isinstance(event, float) else 1.0 for event in events]
    match = Match(
        *(np.repeat(each, FRAMES) for each in (labels, is_quiet, gains, [1.0] * len(gains)))
    )
    text = [TextWord(n not in unknown, n not in joined) for n in range(200)]
    return Cutter(match, text, 0.1, SegmentSettings(**settings)).pieces()


def words_of(*arguments, **settings):
    return [(p.words.start, p.words.stop) for p in pieces_of(*arguments, **settings)]


def test_speech_beside_a_mismatch_is_kept_only_from_a_pause():
    assert words_of([*range(6), "_", "x", "_", *range(6, 12)]) == [(0, 6), (6, 12)]
    assert words_of([0, 1, 2, ".", 3, 4, "x", 7, ".", 8, 9, 10, 11]) == [(0, 3), (8, 12)]


def test_a_word_that_fits_badly_takes_its_phrase_with_it():
    assert words_of([*range(5), ".", 5, 6.0, 7, ".", *range(8, 13)]) == [(0, 5), (8, 13)]
    assert words_of([0, 1, 2.0, ".", 3, ".", 4.0, 5, 6]) == []  # What is left may fit by chance.


def test_an_unknown_word_cannot_stand_for_a_sentence():
    before, after = [*range(5), "."], [".", *range(6, 11)]
    assert words_of([*before, 5, *after], unknown={5}) == [(0, 11)]
    assert words_of([*before, 5, 5, 5, 5, *after], unknown={5}) == [(0, 5), (6, 11)]


def test_only_a_long_passage_is_kept_out_of_order():
    gap = ["_", "x", "_"]
    events = [*range(9), *gap, *range(50, 56), *gap, *range(9, 18)]
    assert words_of(events) == [(0, 9), (9, 18)]
    assert words_of([*range(100, 170), *gap, *range(65)], max_seconds=99) == [(100, 170), (0, 65)]


def test_a_cut_is_at_the_longest_pause_outside_a_written_number():
    events = [*range(5), ".", *range(5, 10), ".", ".", *range(10, 15)]
    assert words_of(events, max_seconds=8) == [(0, 10), (10, 15)]
    assert words_of(events, joined={10}, max_seconds=8) == [(0, 5), (5, 15)]


@given(st.lists(st.sampled_from("wwwwww.._xb"), min_size=1, max_size=80), st.integers(2, 9))
def test_pieces_are_apart_and_hold_their_own_words_and_nothing_else(kinds, longest):
    events = [
        {"w": n, "b": float(n)}.get(kind, kind)
        for kind, n in zip(kinds, np.cumsum([k in "wb" for k in kinds]).tolist(), strict=True)
    ]
    pieces = pieces_of(events, max_seconds=longest)
    assert all(first.end <= second.start for first, second in pairwise(pieces))
    for start, end, words in pieces:
        assert 0 <= start < end <= min(start + longest + 1e-9, len(events) / 2)
        inside = [e for e in events[int(2 * start) : int(np.ceil(2 * end))] if e not in (".", "_")]
        assert inside == list(words)
        assert not any(isinstance(event, float) for event in inside)
