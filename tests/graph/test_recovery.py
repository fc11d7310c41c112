"""Trees and lexicons read back out of graphs, against those that the graphs were made from."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnetbuild.errors import InputError
from nnetbuild.graph.hclg import decoding_graph
from nnetbuild.graph.lexicon import POSITIONS
from nnetbuild.graph.recovery.pronunciations import GraphLexicon
from nnetbuild.graph.recovery.tree import tree_of
from nnetbuild.graph.settings import GraphSettings
from nnetbuild.hmm.context import Hmms, windows_of
from nnetbuild.hmm.topology import Topology
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import Fst
from nnetbuild.io.text import read_symbols
from tests.support.random_graphs import random_hmms, random_lang

ONE_STATE = TransitionModel.monophone(Topology.chain([1, 2, 3]), {1: 0, 2: 2, 3: 4})
SIL, A, B = (ONE_STATE.first_id + 1).tolist()  # The transition-ids that leave each phone.


def words_in(lang, graph):
    said = set(graph.arcs["output"].tolist()) - {0}
    return {word: sorted(map(tuple, lang.pronunciations()[word])) for word in said}


def hmms_of(hmms, phones):
    windows = windows_of(phones, hmms.tree.width, hmms.tree.centre)
    return [hmms.first_ids(window) for window in windows]


@settings(max_examples=12)
@given(st.integers(0, 10_000), st.sampled_from([(1, 0), (2, 1), (2, 0), (3, 1)]), st.booleans())
def test_every_sentence_gets_the_hmms_that_it_had(tmp_path_factory, seed, window, is_chain):
    random = np.random.default_rng(seed)
    lang = random_lang(random, tmp_path_factory.mktemp("lang"))
    hmms = random_hmms(random, lang, *window, is_chain)
    graph = decoding_graph(lang, lang.read_grammar(), hmms, GraphSettings())

    lexicon = GraphLexicon(graph, hmms.transitions, (), ())
    assert dict(lexicon) == words_in(lang, graph)
    assert [lexicon.silence] == lang.silence

    recovered = Hmms(tree_of(graph, hmms.transitions), hmms.transitions)
    ways = [way for word in lexicon for way in lexicon[word]]
    has_silence = lexicon.silence in hmms.transitions.phone_of[graph.arcs["input"]]
    for _ in range(30):
        phones = []
        for choice in random.integers(len(ways), size=random.integers(1, 5)):
            phones += [*ways[choice], *lang.silence * int(has_silence and random.random() < 0.3)]
        assert hmms_of(recovered, phones) == hmms_of(hmms, phones)
    # A context that the graph lacks gets one of the model's HMMs too.
    assert hmms_of(recovered, random.choice(lang.topology.phones, 50).tolist())


@pytest.mark.parametrize("window", [(2, 1), (3, 1)])
def test_words_that_a_grammar_never_allows_alone_are_read_by_their_positions(window, tmp_path):
    random = np.random.default_rng(window)
    lang = random_lang(random, tmp_path)
    hmms = random_hmms(random, lang, *window, is_chain=True)
    words = [lang.words[f"W{number}"] for number in range(7)]
    phrase = [(state, state + 1, word, word, 0.0) for state, word in enumerate(words)]
    graph = decoding_graph(lang, Fst.from_arcs(phrase, {7: 0.0}), hmms, GraphSettings())
    ends = {
        phone
        for name, phone in read_symbols(lang.phones_file).items()
        if POSITIONS.get(name[-2:]) in ("end", "singleton")
    }
    assert not GraphLexicon(graph, hmms.transitions, (), ())
    assert dict(GraphLexicon(graph, hmms.transitions, (), ends)) == words_in(lang, graph)


def test_more_context_than_two_neighbours_is_refused(tmp_path):
    random = np.random.default_rng(1)
    lang = random_lang(random, tmp_path)
    hmms = random_hmms(random, lang, 4, 1, is_chain=True)
    graph = decoding_graph(lang, lang.read_grammar(), hmms, GraphSettings())
    with pytest.raises(InputError, match="put the model's 'tree' beside it"):
        tree_of(graph, hmms.transitions)


def test_phones_without_positions_and_a_word_that_is_silence():
    arcs = [(0, 0, SIL, 3, 0.0), (0, 2, SIL, 0, 0.0), (2, 0, 0, 0, 0.0)]
    arcs += [(0, 1, A, 0, 0.0), (1, 0, 0, 1, 0.0), (1, 0, B, 2, 0.0)]
    lexicon = GraphLexicon(Fst.from_arcs(arcs, {0: 0.0}), ONE_STATE, (), ())
    assert dict(lexicon) == {1: [(2,)], 2: [(2, 3)], 3: [(1,)]}


def test_a_word_that_is_a_loop_of_phones_is_passed_over():
    loop = range(1, 12)
    arcs = [(source, target, A, 0, 0.0) for source in loop for target in [0, *loop]]
    arcs += [(0, 1, 0, 1, 0.0), (0, 0, B, 2, 0.0)]
    assert dict(GraphLexicon(Fst.from_arcs(arcs, {0: 0.0}), ONE_STATE, (), ())) == {2: [(3,)]}


def test_endless_paths_without_a_word_are_refused():
    loop = range(14)
    graph = Fst.from_arcs([(a, b, A, 0, 0.0) for a in loop for b in loop], {13: 0.0})
    with pytest.raises(InputError, match="cannot be told apart"):
        GraphLexicon(replace(graph, final_costs=np.full(14, np.inf, "f4")), ONE_STATE, (), ())
