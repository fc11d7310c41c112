"""Determinizing lattices, and changing their language model, against brute force and Kaldi."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.io.fst import Fst, write_fst
from nnetbuild.lm.grammar_scorer import GrammarScorer
from nnetbuild.search.determinization import determinize
from nnetbuild.search.lattice import LATTICE_ARC, Lattice
from nnetbuild.search.rescoring import with_costs_of

SCALE = 0.5
COST = st.integers(-4, 12).map(lambda quarters: quarters / 4)  # Exact, and often tied.
WORD = st.integers(0, 2)


def lattice_of(arcs, final_costs):
    """Each arc is a source, a target, a transition-id, a word, and the two costs."""
    records = [
        (label, word, graph, acoustic, target, source, source)
        for source, target, label, word, graph, acoustic in sorted(arcs)
    ]
    return Lattice(np.array(records, LATTICE_ARC), np.array(final_costs, float))


@st.composite
def lattices(draw):
    last = draw(st.integers(1, 5))
    pairs = [(state, state + 1) for state in range(last)]
    for _ in range(draw(st.integers(0, 9))):
        source = draw(st.integers(0, last - 1))
        pairs.append((source, draw(st.integers(source + 1, last))))
    arcs = [(*pair, draw(st.integers(0, 3)), draw(WORD), draw(COST), draw(COST)) for pair in pairs]
    final_costs = [draw(st.just(math.inf) | COST) for _ in range(last)]
    return lattice_of(arcs, [*final_costs, draw(COST)])


def all_paths(lattice, state=0):
    """Yield the words, the alignment, the graph cost and the acoustic cost of every path."""
    if lattice.final_costs[state] < math.inf:
        yield (), (), lattice.final_costs[state], 0.0
    for arc in lattice.arcs[lattice.arcs["source"] == state]:
        word = (int(arc["output"]),) if arc["output"] else ()
        if hasattr(lattice, "transition_ids"):
            ids = tuple(lattice.alignment_of([arc]).tolist())
        else:
            ids = (int(arc["input"]),) if arc["input"] else ()
        for words, alignment, graph, acoustic in all_paths(lattice, arc["target"]):
            yield word + words, ids + alignment, graph + arc["graph"], acoustic + arc["acoustic"]


def cheapest_costs(paths):
    costs = {}
    for words, _, graph, acoustic in paths:
        costs[words] = min(costs.get(words, math.inf), graph + SCALE * acoustic)
    return costs


@given(lattices(), st.sampled_from([0.1, 2.0, 100.0]), st.sampled_from([None, 0, 500]))
def test_each_sentence_within_the_beam_has_one_path_which_is_its_best(lattice, beam, work_limit):
    word_lattice, reached_beam = determinize(lattice, SCALE, beam, work_limit)
    assert reached_beam == beam or work_limit is not None
    paths = set(all_paths(lattice))
    kept = list(all_paths(word_lattice))
    assert paths.issuperset(kept)
    expected = cheapest_costs(paths)
    costs = cheapest_costs(kept)
    assert len(costs) == len(kept)
    assert costs.items() <= expected.items()
    least = min(expected.values())
    assert min(costs.values()) == least
    assert {words for words, cost in expected.items() if cost < least + reached_beam} <= set(costs)
    best = word_lattice.best_hypothesis(SCALE, is_complete=True)
    assert best.cost == least
    assert (tuple(best.words), tuple(best.alignment)) in {path[:2] for path in kept}


def bushy_lattice(num_frames, width, seed=0):
    """A lattice in which any word may come at any time, the worst case for determinizing."""
    random = np.random.default_rng(seed)
    arcs = [(0, 1 + column, 0, 0, 0.0, 0.0) for column in range(width)]
    for source in range(1, 1 + num_frames * width):
        next_frame = 1 + ((source - 1) // width + 1) * width
        for target in range(next_frame, next_frame + width):
            word = random.integers(1, 4) * (random.random() < 0.3)
            arcs.append((source, target, random.integers(1, 50), word, *random.uniform(0, 4, 2)))
    return lattice_of(arcs, [math.inf] * (1 + num_frames * width) + [0.5] * width)


def test_the_work_limit_narrows_the_beam_of_a_lattice_that_would_explode():
    lattice = bushy_lattice(num_frames=200, width=4)
    word_lattice, beam = determinize(lattice, SCALE, beam=50, work_limit=1_000_000)
    assert 0 < beam < 5
    assert len(word_lattice.arcs) < 10_000
    expected = dict(lattice.best(lattice.costs(SCALE), 5))
    assert dict(word_lattice.best(word_lattice.costs(SCALE), 5)) == pytest.approx(expected)


def kaldis_paths(kaldi, table, folder):
    """Return the alignment and the two costs of each of the 300 best paths, by their words."""
    names = ("alignment", "words", "graph", "acoustic")
    best = f"ark:lattice-to-nbest --n=300 --acoustic-scale={SCALE} {table} ark:- |"
    kaldi("nbest-to-linear", best, *(f"ark,t:{folder / name}" for name in names))
    columns = [
        [line.split()[1:] for line in (folder / name).read_text().splitlines()] for name in names
    ]
    return {
        tuple(words): (alignment, float(graph), float(acoustic))
        for alignment, words, [graph], [acoustic] in zip(*columns, strict=True)
    }


def test_kaldi_reads_it_and_determinizes_to_the_same_paths(kaldi, tmp_path):
    lattice = bushy_lattice(num_frames=12, width=3)
    word_lattice = determinize(lattice, SCALE, beam=6).lattice
    (tmp_path / "states").write_bytes(b"key " + lattice.to_bytes())
    (tmp_path / "words.ark").write_bytes(b"key " + word_lattice.to_bytes())
    options = "--beam=6", f"--acoustic-scale={SCALE}"
    kaldi("lattice-determinize-pruned", *options, "ark:states", "ark:kaldi.ark", cwd=tmp_path)
    paths = kaldis_paths(kaldi, f"ark:{tmp_path}/words.ark", tmp_path)
    expected = kaldis_paths(kaldi, f"ark:{tmp_path}/kaldi.ark", tmp_path)
    assert len(paths) == 300
    assert paths.keys() == expected.keys()
    for words, (alignment, *costs) in paths.items():
        assert alignment == expected[words][0]
        assert costs == pytest.approx(expected[words][1:], abs=2e-3)


def grammar_cost(arcs, final_costs, words, state=0):
    costs = [final_costs.get(state, math.inf)] if not words else [math.inf]
    for source, target, _, word, cost in arcs:
        if source == state and (not word or words[:1] == (word,)):
            rest = words[1:] if word else words
            costs.append(cost + grammar_cost(arcs, final_costs, rest, target))
    return min(costs)


STATE = st.integers(0, 2)


@given(
    lattice=lattices(),
    arcs=st.lists(st.tuples(STATE, STATE, st.just(9), WORD, COST), min_size=4, max_size=12),
    final_costs=st.dictionaries(STATE, COST, min_size=1),
)
def test_a_grammars_best_path_is_taken_out(lattice, arcs, final_costs, tmp_path_factory):
    arcs = [
        (source, target, label, word, cost)
        for source, target, label, word, cost in arcs
        if word or source < target  # No cycle of epsilon arcs.
    ]
    path = tmp_path_factory.getbasetemp() / "random_G.fst"
    write_fst(path, Fst.from_arcs(arcs, final_costs))
    word_lattice = determinize(lattice, SCALE, beam=100).lattice
    expected = [
        (words, alignment, graph - cost, acoustic)
        for words, alignment, graph, acoustic in all_paths(word_lattice)
        if (cost := grammar_cost(arcs, final_costs, words)) < math.inf
    ]
    rescored = with_costs_of(GrammarScorer(path), word_lattice, scale=-1)
    assert sorted(all_paths(rescored) if rescored else []) == sorted(expected)
    if rescored:
        assert rescored.posteriors(rescored.costs(SCALE)).min() > 0  # It has no dead ends.
