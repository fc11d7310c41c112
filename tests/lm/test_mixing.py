"""N-gram models as arrays: making, storing and mixing them."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.graph.grammar import arpa_to_fst
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.fst import Fst
from nnetbuild.io.fst_header import Header
from nnetbuild.io.mapped import MappedReader
from nnetbuild.io.ngram_fst import START, read_ngram_body, state_after, write_ngram_fst
from nnetbuild.lm.estimation import arpa_lines
from nnetbuild.lm.mixing import costs_of, interpolated
from nnetbuild.lm.ngram_building import model_of_grammar, model_of_sentences

IDS = {"a": 1, "b": 2, "c": 3, "é": 5}
SENTENCES = st.lists(st.sampled_from(sorted(IDS)), min_size=1, max_size=5)
TEXTS = st.lists(SENTENCES, min_size=1, max_size=8)
ORDERS = st.integers(2, 4)
NEXT = np.array([0, *IDS.values()], np.int32)


def probabilities_after(model, sentence):
    """Return those of the end and of each word, after every beginning of the sentence."""
    states = [START]
    for word in sentence:
        states.append(state_after(model, states[-1], IDS[word]))
    return np.array([np.exp(-costs_of(model, np.full_like(NEXT, s), NEXT)) for s in states])


@given(TEXTS, TEXTS, ORDERS, ORDERS, st.floats(0.05, 0.95), SENTENCES)
def test_a_mixture_sums_to_one_and_has_the_mean_for_what_was_seen(
    text, other_text, order, other_order, weight, sentence
):
    first, second = (
        model_of_sentences(text, IDS, order),
        model_of_sentences(other_text, IDS, other_order),
    )
    mixed = interpolated(first, second, weight)
    np.testing.assert_allclose(probabilities_after(mixed, sentence).sum(axis=1), 1, atol=1e-3)

    longest = text if order >= other_order else other_text
    places = np.arange(len(longest[0]) + 1), [*(1 + list(IDS).index(w) for w in longest[0]), 0]
    ours, one, other = (probabilities_after(m, longest[0])[places] for m in (mixed, first, second))
    np.testing.assert_allclose(ours, (1 - weight) * one + weight * other, rtol=1e-4)


@given(TEXTS, ORDERS, SENTENCES)
def test_a_model_survives_its_file_and_its_graph(tmp_path_factory, text, order, sentence):
    model = model_of_sentences(text, IDS, order)
    path = tmp_path_factory.mktemp("ngram") / "Gr.fst"
    names = {number: word for word, number in IDS.items()}
    write_ngram_fst(path, model, names)
    reader = MappedReader(path)
    assert dict(Header.read(reader, ["ngram"]).symbols) == names
    expected = probabilities_after(model, sentence)
    for copy in (read_ngram_body(reader), model_of_grammar(model.to_fst())):
        np.testing.assert_allclose(probabilities_after(copy, sentence), expected, rtol=1e-5)


def test_kaldis_grammar_is_read_as_the_model_that_it_was_made_from(tmp_path):
    random = np.random.default_rng(0)
    text = [random.choice(list(IDS), random.integers(1, 6)).tolist() for _ in range(12)]
    write_lines(tmp_path / "lm.arpa", arpa_lines(text, 4))
    grammar = arpa_to_fst(tmp_path / "lm.arpa", {"<eps>": 0, **IDS, "#0": 6, "<s>": 7, "</s>": 8})
    theirs, ours = model_of_grammar(grammar), model_of_sentences(text, IDS, 4)
    for sentence in [*text, list("abcébacé")]:
        expected = probabilities_after(ours, sentence)
        assert probabilities_after(theirs, sentence) == pytest.approx(expected, rel=1e-4)


def test_a_list_of_phrases_is_no_ngram_model():
    arcs = [(0, 1, 1, 1, 0.0), (1, 2, 2, 2, 0.0), (0, 2, 3, 3, math.log(2))]
    assert model_of_grammar(Fst.from_arcs(arcs, {2: 0.0})) is None
