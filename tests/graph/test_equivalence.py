"""Decoding graphs of random lexicons, grammars and trees, against OpenFst's and Kaldi's."""

import math

import numpy as np
import pytest

from nnetbuild.errors import InputError
from nnetbuild.graph.algorithms.determinization import determinized_composition
from nnetbuild.graph.algorithms.minimization import minimized
from nnetbuild.graph.expansion import with_hmms, with_self_loops
from nnetbuild.graph.hclg import decoding_graph
from nnetbuild.graph.operations import Transducer
from nnetbuild.graph.settings import GraphSettings
from nnetbuild.io.fst import ARC, Fst, read_fst, write_fst
from nnetbuild.io.objects import writing_object
from tests.support.random_graphs import random_hmms, random_lang

WINDOWS = [(1, 0), (2, 1), (2, 0), (3, 1), (4, 1)]  # Widths and centres.
SETTINGS = GraphSettings(self_loop_scale=0.3)
NUM_PATHS = 15
LONGEST_PATH = 60


def plain_graph(lang, grammar, hmms):
    """HCLG by OpenFst's composition alone."""
    lexicon = Transducer.of(read_fst(lang.files.disambiguated_lexicon)).sorted_by_output()
    lg = lexicon.compose(Transducer.of(grammar))
    clg, windows = lg.in_context(hmms.tree.width, hmms.tree.centre, lang.disambiguation)
    costs = hmms.transitions.costs(SETTINGS.self_loop_scale)
    return with_self_loops(with_hmms(clg.arrays(), windows, hmms), hmms.transitions, costs)


def arcs_of(graph, state):
    return graph.arcs[graph.first_arc[state] : graph.first_arc[state + 1]].tolist()


def random_inputs(random, graph):
    """The transition-ids of a random path. A long one could have too many readings."""
    state = graph.start
    inputs = []
    while True:
        if len(inputs) > LONGEST_PATH:
            state = graph.start
            inputs = []
        arcs = arcs_of(graph, state)
        if graph.final_costs[state] < math.inf and (not arcs or random.random() < 0.4):
            return [label for label in inputs if label]
        label, _, _, state = arcs[random.integers(len(arcs))]
        inputs.append(label)


def sentences_of(graph, inputs):
    """The least cost of each sequence of words that the graph gives for these transition-ids."""
    sentences = {}
    best_costs = {}
    pending = [(graph.start, 0, (), 0.0)]
    while pending:
        state, position, words, cost = pending.pop()
        if cost >= best_costs.get((state, position, words), math.inf):
            continue
        best_costs[state, position, words] = cost
        total = cost + graph.final_costs[state]
        if position == len(inputs) and total < sentences.get(words, math.inf):
            sentences[words] = total
        for label, word, arc_cost, target in arcs_of(graph, state):
            if not label or [label] == inputs[position : position + 1]:
                longer = (*words, word) if word else words
                pending.append((target, position + bool(label), longer, cost + arc_cost))
    return sentences


def assert_equivalent(random, graph, reference):
    for source in [graph, reference] * NUM_PATHS:
        inputs = random_inputs(random, source)
        expected = sentences_of(reference, inputs)
        assert expected
        assert sentences_of(graph, inputs) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("is_chain", [False, True])
@pytest.mark.parametrize(("width", "centre"), WINDOWS)
def test_the_graph_has_the_paths_of_a_plain_composition(width, centre, is_chain, tmp_path):
    random = np.random.default_rng([width, centre, is_chain])
    lang = random_lang(random, tmp_path)
    hmms = random_hmms(random, lang, width, centre, is_chain)
    grammar = read_fst(lang.files.grammar)
    graph = decoding_graph(lang, grammar, hmms, SETTINGS)
    assert_equivalent(random, graph, plain_graph(lang, grammar, hmms))


def test_a_grammar_may_have_epsilons_dead_ends_and_equal_words(tmp_path):
    random = np.random.default_rng(0)
    lang = random_lang(random, tmp_path)
    hmms = random_hmms(random, lang, width=3, centre=1, is_chain=False)
    first, second, third = (lang.words[word] for word in ("W0", "W1", "W2"))
    arcs = [
        (0, 1, first, first, 0.5),
        (0, 2, first, first, 1.5),
        (0, 4, third, third, 0.1),
        (0, 3, second, second, math.inf),
        (1, 3, second, second, 0.2),
        (2, 3, third, third, 0.3),
        (3, 0, 0, 0, 0.7),
        (4, 4, first, first, 0.0),
    ]
    graph = decoding_graph(lang, Fst.from_arcs(arcs, {3: 0.4}), hmms, SETTINGS)
    possible = Fst.from_arcs([arc for arc in arcs if arc[-1] < math.inf], {3: 0.4})
    assert_equivalent(random, graph, plain_graph(lang, possible, hmms))
    with pytest.raises(InputError, match="can say no sentence"):
        decoding_graph(lang, Fst.from_arcs(arcs, {}), hmms, SETTINGS)


@pytest.mark.parametrize(("width", "centre", "is_chain"), [(2, 1, True), (3, 1, False)])
def test_the_graph_has_the_paths_of_kaldis(width, centre, is_chain, kaldi, tmp_path, monkeypatch):
    random = np.random.default_rng(width)
    lang = random_lang(random, tmp_path)
    hmms = random_hmms(random, lang, width, centre, is_chain)
    monkeypatch.chdir(tmp_path)
    hmms.tree.save(tmp_path / "tree")
    with writing_object(tmp_path / "final.mdl") as writer:
        hmms.transitions.write(writer)
    steps = [
        "fsttablecompose lang/L_disambig.fst lang/G.fst a",
        "fstdeterminizestar --use-log=true a b",
        f"fstcomposecontext --context-size={width} --central-position={centre}"
        " --read-disambig-syms=lang/phones/disambig.int labels b a",
        "fstarcsort a b",
        "make-h-transducer --disambig-syms-out=ids labels tree final.mdl H",
        "fsttablecompose H b a",
        "fstdeterminizestar --use-log=true a b",
        "fstrmsymbols ids b a",
        "fstrmepslocal a b",
        "fstminimizeencoded b a",
        f"add-self-loops --self-loop-scale={SETTINGS.self_loop_scale} final.mdl a HCLG.fst",
    ]
    for step in steps:
        kaldi(*step.split())
    graph = decoding_graph(lang, read_fst(lang.files.grammar), hmms, SETTINGS)
    reference = read_fst(tmp_path / "HCLG.fst")
    assert_equivalent(random, graph, reference)
    assert len(graph.arcs) <= len(reference.arcs)


def test_a_word_that_is_known_only_at_the_end_comes_out():
    lexicon = Fst.from_arcs([(0, 1, 1, 1, 0.0), (0, 2, 1, 2, 0.0), (2, 1, 2, 0, 0.0)], {1: 0.5})
    grammar = Fst.from_arcs([(0, 1, 1, 1, 1.0), (0, 1, 2, 2, 2.0)], {1: 0.0})
    graph = determinized_composition(lexicon, grammar)
    assert sentences_of(graph, [1]) == pytest.approx({(1,): 1.5})
    assert sentences_of(graph, [1, 2]) == pytest.approx({(2,): 2.5})


def test_homophones_that_are_not_told_apart_are_refused():
    lexicon = Fst.from_arcs([(0, 0, 1, 1, 0.0), (0, 0, 1, 2, 0.0)], {0: 0.0})
    grammar = Fst.from_arcs([(0, 0, 1, 1, 0.0), (0, 0, 2, 2, 0.0)], {0: 0.0})
    with pytest.raises(InputError, match="cannot be determinized"):
        determinized_composition(lexicon, grammar)


@pytest.mark.parametrize(("finals", "num_states"), [({0: 0.0, 20: 0.0}, 20), ({0: 0, 20: 1}, 40)])
def test_minimizing_merges_cycles_and_sees_distant_differences(finals, num_states):
    ring = [(state, (state + 1) % 40, 1, 0, 0.5) for state in range(40)]
    assert minimized(Fst.from_arcs(ring, finals)).num_states == num_states


def test_a_file_of_many_pieces_is_the_same_to_openfst(tmp_path):
    random = np.random.default_rng(0)
    num_states = 70_000
    arcs = np.zeros(200_000, ARC)
    arcs["input"] = np.arange(len(arcs))
    arcs["target"] = random.integers(num_states, size=len(arcs))
    sources = random.integers(num_states, size=len(arcs))
    sources[::2] = 7  # This state alone is longer than a piece.
    graph = Fst.from_arrays(3, sources, arcs, random.random(num_states))
    write_fst(tmp_path / "graph", graph)
    for copy in (read_fst(tmp_path / "graph"), Transducer.of(graph).arrays()):
        assert copy.start == graph.start
        for name in ("first_arc", "arcs", "final_costs"):
            assert np.array_equal(getattr(copy, name), getattr(graph, name))
