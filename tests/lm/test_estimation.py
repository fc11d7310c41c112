"""Estimating models of words and of phones."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.lm.estimation import arpa_lines
from nnetbuild.lm.phone_lm import PhoneCounts


def test_a_word_model_has_kneser_neys_probabilities():
    lines = arpa_lines([["a", "b"], ["a"]], order=2, vocabulary=["c"])
    rows = [line.split("\t") for line in lines if "\t" in line]
    probabilities = {ngram: 10 ** float(log10) for log10, ngram, *_ in rows}
    # As unigrams, a, b and </s> count 1, 1 and 2, so the discount is 1/2. For bigrams it is 3/5.
    unseen = 1 / 2 * 3 / 4 / 4
    unigram_b = (1 - 1 / 2) / 4 + unseen
    assert probabilities["c"] == pytest.approx(unseen, rel=1e-5)
    assert probabilities["b"] == pytest.approx(unigram_b, rel=1e-5)
    assert probabilities["a b"] == pytest.approx((1 - 3 / 5) / 2 + 3 / 5 * unigram_b, rel=1e-5)


@given(
    st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=8), min_size=1, max_size=8),
    st.integers(1, 5),
    st.integers(0, 6),
)
def test_the_phone_lm_is_normalized_and_says_all_that_it_saw(sentences, order, extra):
    counts = PhoneCounts(order)
    for phones in sentences:
        counts.add(phones)
    lm = counts.model(extra)
    leaving = np.bincount(lm.sources, np.exp(-lm.arcs["cost"]), lm.num_states)
    np.testing.assert_allclose(leaving + np.exp(-lm.final_costs), 1, rtol=1e-5)
    for phones in sentences:
        state = lm.start
        for phone in phones:
            (state,) = lm.arcs["target"][(lm.sources == state) & (lm.arcs["input"] == phone)]
        assert np.isfinite(lm.final_costs[state])
