"""Kaldi's endpoint rules."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.search.endpoints import EndpointRules, Progress


@pytest.mark.parametrize(
    ("length", "silence", "cost", "has_ended"),
    [
        (4.9, 4.9, 0, False),
        (5, 5, math.inf, True),
        (3, 0.4, 0, False),
        (3, 0.5, 2, True),
        (3, 0.9, 3, False),
        (3, 1, 8, True),
        (3, 1.9, 9, False),
        (3, 2, math.inf, True),
        (20, 0, math.inf, True),
    ],
)
def test_the_defaults_are_kaldis(length, silence, cost, has_ended):
    assert EndpointRules().have_ended(Progress(length, silence, cost)) == has_ended


@given(st.floats(0.01, 10), st.floats(0, 0.49))
def test_the_silence_to_go_is_just_enough(speech, silence):
    rules = EndpointRules()
    wait = rules.silence_to_go(Progress(speech + silence, silence, 0))
    for more, has_ended in ((wait - 0.001, False), (wait + 0.001, True)):
        assert rules.have_ended(Progress(speech + silence + more, silence + more, 0)) == has_ended
