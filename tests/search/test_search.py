"""The beam search: its best path, the state that it keeps, and graphs that are made on demand."""

import itertools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild import InputError
from nnetbuild.hmm.topology import Topology
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import ARC, Fst, read_fst, write_fst
from nnetbuild.io.long_matrix import LongMatrix
from nnetbuild.search.decoder import Decoder
from nnetbuild.search.graph import Expansion, StaticGraph
from nnetbuild.search.settings import SearchSettings
from tests.support.commands import run_ok
from tests.support.files import merged

TRANSITIONS = TransitionModel.monophone(Topology.standard([1], []), {1: 0})
STATES = st.integers(0, 4)
ARCS = st.lists(
    st.tuples(STATES, STATES, st.integers(0, 6), st.integers(0, 3), st.floats(0, 4, width=32)),
    min_size=1,
    max_size=20,
)
FINALS = st.dictionaries(STATES, st.floats(0, 2, width=32), min_size=1)
SETTINGS = st.builds(
    SearchSettings,
    acoustic_scale=st.just(1.0),
    beam=st.sampled_from([1.0, 15.0]),
    min_active=st.sampled_from([0, 200]),
    max_active=st.sampled_from([3, 7000]),
    lattice_beam=st.sampled_from([1.0, 8.0]),
    word_ins_penalty=st.sampled_from([0.0, 0.3]),
)
SEEDS = st.integers(0, 10_000)


class LazyGraph:
    """Gives an FST's states only when asked, and numbers them in the order that arcs reach them."""

    start = 0

    def __init__(self, fst):
        self.fst = fst
        self.originals = [fst.start]
        self.numbers = {fst.start: 0}
        self.expanded = []

    def expand(self, states):
        self.expanded += states.tolist()
        originals = [self.originals[state] for state in states]
        first_arc = self.fst.first_arc
        pieces = [self.fst.arcs[first_arc[state] : first_arc[state + 1]] for state in originals]
        arcs = np.concatenate(pieces)
        arcs["target"] = [self._number(target) for target in arcs["target"].tolist()]
        bounds = np.cumsum([0] + [len(piece) for piece in pieces])
        return Expansion(states, bounds, arcs, self.fst.final_costs[originals])

    def _number(self, original):
        if original not in self.numbers:
            self.numbers[original] = len(self.originals)
            self.originals.append(original)
        return self.numbers[original]


def random_fst(num_states, seed):
    """Three arcs leave each state. A third are epsilon arcs, which only lead to higher states."""
    random = np.random.default_rng(seed)
    sources = np.arange(num_states).repeat(3)
    size = len(sources)
    arcs = np.zeros(size, ARC)
    arcs["target"] = random.integers(num_states, size=size)
    is_epsilon = (arcs["target"] > sources) & (random.random(size) < 2 / 3)
    arcs["input"] = np.where(is_epsilon, 0, random.integers(1, 7, size))
    arcs["output"] = random.integers(4, size=size)
    arcs["cost"] = random.integers(-1, 8, size) / 4  # Few values, so that there are ties.
    final_costs = random.choice([0.0, 1.0, np.inf, np.inf], num_states)
    return Fst.from_arrays(0, sources, arcs, final_costs)


def random_scores(frames, seed=0):
    return np.random.default_rng(seed).normal(size=(frames, 3)).astype(np.float32)


def comparable(hypothesis):
    """Return all that a hypothesis holds, in values that == compares exactly."""
    lattice = hypothesis.lattice
    return hypothesis._replace(
        alignment=hypothesis.alignment.tolist(),
        lattice=lattice and (lattice.arcs.tobytes(), lattice.final_costs.tolist()),
    )


def exact_cost(arcs, finals, scores):
    costs = {0: 0.0}

    def relax(into, target, cost):
        into[target] = min(into.get(target, np.inf), cost)

    for frame in range(len(scores) + 1):
        for source, target, label, _, cost in arcs * 5:
            if not label and source in costs:
                relax(costs, target, costs[source] + cost)
        if frame < len(scores):
            before = costs
            costs = {}
            for source, target, label, _, cost in arcs:
                if label and source in before:
                    acoustic = scores[frame, TRANSITIONS.pdf_of[label]]
                    relax(costs, target, before[source] + cost - acoustic)
    return min(costs.get(state, np.inf) + cost for state, cost in finals.items())


@given(ARCS, FINALS, st.integers(0, 8))
def test_a_wide_beam_finds_the_best_path(arcs, finals, frames):
    scores = np.random.default_rng(frames).normal(size=(frames, 3))
    settings = SearchSettings(acoustic_scale=1, beam=1e9)
    best = Decoder(Fst.from_arcs(arcs, finals), TRANSITIONS, settings).decode(scores)
    expected = exact_cost(arcs, finals, scores)
    assert best.is_complete == (expected < np.inf)
    if best.is_complete:
        assert best.cost == pytest.approx(expected, abs=1e-4)
        assert len(best.alignment) == frames


@pytest.mark.parametrize("max_active", [2, 7000])
def test_a_long_recording_outgrows_the_trace_and_is_still_right(max_active):
    label_of = {1: 1, 2: 3, 3: 5}
    arcs = [
        (source, target, label_of[target], 0 if source == target else target, 0.1)
        for source in range(4)
        for target in (1, 2, 3)
    ]
    truth = np.random.default_rng(0).integers(3, size=20_000).repeat(5)
    settings = SearchSettings(acoustic_scale=1, max_active=max_active)
    decoder = Decoder(Fst.from_arcs(arcs, dict.fromkeys((1, 2, 3), 0.0)), TRANSITIONS, settings)
    best = decoder.decode(5 * np.eye(3)[truth])
    assert np.array_equal(TRANSITIONS.pdf_of[best.alignment], truth)
    assert best.words == [pdf + 1 for pdf, _ in itertools.groupby(truth)]


def test_unusable_graphs_are_refused():
    looping = Fst.from_arcs([(0, 1, 0, 0, -1.0), (1, 0, 0, 0, 0.0)], {0: 0.0})
    with pytest.raises(InputError, match="cycle"):
        Decoder(looping, TRANSITIONS, SearchSettings()).decode(np.zeros((1, 3)))
    with pytest.raises(InputError, match="another model"):
        Decoder(Fst.from_arcs([(0, 0, 99, 0, 0.0)], {0: 0.0}), TRANSITIONS, SearchSettings())


@given(ARCS, FINALS, st.data())
def test_fst_files_round_trip_and_damage_is_caught(tmp_path_factory, arcs, finals, data):
    path = tmp_path_factory.mktemp("fst") / "a.fst"
    fst = Fst.from_arcs(arcs, finals)
    write_fst(path, fst)
    assert read_fst(path).to_bytes() == fst.to_bytes()
    path.write_bytes(fst.to_bytes()[: data.draw(st.integers(4, len(fst.to_bytes()) - 1))])
    with pytest.raises(InputError, match="truncated"):
        read_fst(path)
    fst.arcs["target"][0] = 77
    write_fst(path, fst)
    with pytest.raises(InputError, match="damaged"):
        read_fst(path)


@pytest.mark.parametrize("name", ["cnn", "tdnn", "chain"])
def test_kaldis_models_give_kaldis_hypotheses(name, an4, tmp_path):
    paths = (
        f"--model={an4}/{name}/final.mdl",
        f"--graph={an4}/{'chain' if name == 'chain' else 'tri'}/graph",
        f"--data={an4}/test_hires",
    )
    run_ok("decode", *paths, "--dir", tmp_path, "--threads=1")
    decoded = merged(tmp_path / "text")
    expected = merged(an4 / name / "hyp.txt")
    assert sum(decoded[key] == expected[key] for key in expected) >= 128


@given(st.lists(st.integers(0, 30), max_size=4), st.sampled_from([2, 7000]))
def test_scores_that_come_in_blocks_give_the_same_path(cuts, max_active):
    arcs = [
        (source, target, 2 * target - 1, 0 if source == target else target, 0.1 * source)
        for source in range(4)
        for target in (1, 2, 3)
    ]
    graph = Fst.from_arcs([*arcs, (3, 0, 0, 4, -0.2)], {2: 0.0})
    decoder = Decoder(graph, TRANSITIONS, SearchSettings(acoustic_scale=1, max_active=max_active))
    scores = np.random.default_rng(0).normal(size=(30, 3))
    best = decoder.decode(LongMatrix(scores.shape, iter(np.split(scores, sorted(cuts)))))
    np.testing.assert_equal(tuple(best), tuple(decoder.decode(scores)))


@given(st.integers(1, 60), SEEDS, SETTINGS, st.lists(st.integers(0, 20)), st.booleans())
def test_results_do_not_depend_on_how_the_frames_are_cut(num_states, seed, settings, cuts, lattice):
    decoder = Decoder(random_fst(num_states, seed), TRANSITIONS, settings)
    scores = random_scores(20, seed)
    search = decoder.start(lattice=lattice)
    for first, end in itertools.pairwise([0, *sorted(cuts), len(scores)]):
        block = scores[first:end].copy()
        search.advance(block)
        block[:] = np.nan  # A caller may use its buffer again.
        at_once = decoder.start(lattice=lattice)
        at_once.advance(scores[:end])
        assert comparable(search.partial()) == comparable(at_once.partial())
        assert comparable(search.finish()) == comparable(at_once.finish())
    assert comparable(search.finish()) == comparable(decoder.decode(scores, lattice=lattice))


def test_a_partial_path_need_not_end_in_a_final_state():
    arcs = [(0, 1, 0, 7, -0.5), (1, 2, 1, 8, 1.0), (1, 3, 1, 9, 2.0)]
    decoder = Decoder(Fst.from_arcs(arcs, {3: 0.25}), TRANSITIONS, SearchSettings())
    search = decoder.start(lattice=True)
    assert comparable(search.partial()) == ([7], [], -0.5, False, [0], None)
    search.advance(np.zeros((1, 3)))
    assert comparable(search.partial()) == ([7, 8], [1], 0.5, False, [0, 0], None)
    assert comparable(search.finish())[:5] == ([7, 9], [1], 1.75, True, [0, 0])
    for _ in range(2):  # No arc takes a second frame.
        search.advance(np.zeros((1, 3)))
        assert comparable(search.partial()) == ([], [], 0.0, False, [], None)
        assert comparable(search.finish()) == ([], [], 0.0, False, [], None)


def test_scores_that_are_refused_leave_the_search_as_it_was():
    decoder = Decoder(random_fst(20, seed=0), TRANSITIONS, SearchSettings())
    scores = random_scores(10)
    search = decoder.start(lattice=True)
    search.advance(scores[:4])
    with pytest.raises(InputError, match="4 scores for 3 pdfs"):
        search.advance(np.zeros((2, 4)))
    with pytest.raises(InputError, match="NaN"):
        search.advance(np.full((2, 3), np.nan))
    search.advance(scores[4:])
    assert comparable(search.finish()) == comparable(decoder.decode(scores, lattice=True))


def test_advancing_allocates_nothing_the_size_of_the_graph():
    num_states = 100_000
    search = Decoder(random_fst(num_states, seed=0), TRANSITIONS, SearchSettings(beam=2)).start()
    scores = random_scores(20)
    search.advance(scores[:1])
    tracemalloc.start()
    for frame in range(1, len(scores)):
        search.advance(scores[frame : frame + 1])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(search.partial().alignment) == len(scores)
    assert peak_bytes < num_states


@given(st.integers(1, 300), SEEDS, SETTINGS, st.integers(0, 12))
def test_a_lazy_graph_gives_what_the_static_one_does(num_states, seed, settings, frames):
    fst = random_fst(num_states, seed)
    static = Decoder(StaticGraph(fst), TRANSITIONS, settings, TRANSITIONS.costs())
    lazy = Decoder(LazyGraph(fst), TRANSITIONS, settings, TRANSITIONS.costs())
    for utterance in range(2):  # The second finds some of the states expanded.
        scores = random_scores(frames, seed + utterance)
        expected = comparable(static.decode(scores, lattice=True))
        assert comparable(lazy.decode(scores, lattice=True)) == expected


def test_only_the_states_that_are_reached_are_expanded():
    fst = random_fst(200_000, seed=1)
    graph = LazyGraph(fst)
    settings = SearchSettings(acoustic_scale=1, min_active=20, max_active=50)
    decoder = Decoder(graph, TRANSITIONS, settings)
    assert graph.expanded == []
    scores = random_scores(40)
    expected = Decoder(fst, TRANSITIONS, settings).decode(scores, lattice=True)
    assert expected.is_complete
    for _ in range(2):
        assert comparable(decoder.decode(scores, lattice=True)) == comparable(expected)
    assert len(set(graph.expanded)) == len(graph.expanded)
    assert 1000 < len(graph.expanded) < len(graph.numbers) < fst.num_states / 10


def test_a_lazy_graph_may_give_states_that_were_not_asked_for():
    class Generous(LazyGraph):
        def expand(self, states):
            return super().expand(np.union1d(states, np.arange(0, len(self.numbers), 2)))

    fst = random_fst(300, seed=2)
    scores = random_scores(20)
    expected = Decoder(fst, TRANSITIONS, SearchSettings()).decode(scores, lattice=True)
    best = Decoder(Generous(fst), TRANSITIONS, SearchSettings()).decode(scores, lattice=True)
    assert comparable(best) == comparable(expected)


def test_faults_in_a_lazy_graph_are_reported_when_they_are_reached():
    class Stubborn(LazyGraph):
        def expand(self, states):
            return super().expand(np.array([self.start]))

    fst = Fst.from_arcs([(0, 1, 1, 0, 0.0), (1, 1, 99, 0, 0.0)], {1: 0.0})
    search = Decoder(LazyGraph(fst), TRANSITIONS, SearchSettings()).start(lattice=True)
    with pytest.raises(InputError, match="another model"):
        search.advance(random_scores(5))
    with pytest.raises(RuntimeError, match="cannot go on"):
        search.finish()
    with pytest.raises(ValueError, match="did not expand"):
        Decoder(Stubborn(fst), TRANSITIONS, SearchSettings()).decode(random_scores(1))


@pytest.mark.parametrize("seed", range(4))
def test_the_narrowest_lattice_still_has_the_best_path(seed):
    settings = SearchSettings(acoustic_scale=0.83, lattice_beam=1e-30)
    decoder = Decoder(random_fst(20, seed=3), TRANSITIONS, settings)
    best = decoder.decode(random_scores(50, seed), lattice=True)
    [sentence] = best.lattice.best(best.lattice.costs(0.83), 1)
    assert list(sentence.words) == best.words


@pytest.mark.parametrize("graph_type", [StaticGraph, LazyGraph])
def test_a_long_search_gives_the_same_path_with_and_without_its_lattice(graph_type):
    """The trace, the history and the lattice's links all outgrow their first arrays."""
    fst = random_fst(200, seed=3)
    scores = random_scores(1500)
    settings = SearchSettings(acoustic_scale=1, lattice_beam=4)
    expected = Decoder(fst, TRANSITIONS, settings).decode(scores)
    best = Decoder(graph_type(fst), TRANSITIONS, settings).decode(scores, lattice=True)
    assert comparable(best._replace(lattice=None)) == comparable(expected)
    assert len(best.lattice.arcs) > 20_000
    [sentence] = best.lattice.best(best.lattice.costs(1), 1)
    assert sentence.cost == pytest.approx(best.cost)


@pytest.mark.parametrize("graph_type", [StaticGraph, LazyGraph])
def test_searches_share_a_decoder_in_turns_and_in_threads(graph_type):
    fst = random_fst(5000, seed=4)
    settings = SearchSettings(acoustic_scale=1, max_active=100, lattice_beam=3)
    utterances = [random_scores(30, seed) for seed in range(8)]
    alone = Decoder(fst, TRANSITIONS, settings)
    expected = [comparable(alone.decode(scores, lattice=True)) for scores in utterances]

    decoder = Decoder(graph_type(fst), TRANSITIONS, settings)
    searches = [decoder.start(lattice=True) for _ in utterances]
    for frame in range(30):
        for search, scores in zip(searches, utterances, strict=True):
            search.advance(scores[frame : frame + 1])
    assert [comparable(search.finish()) for search in searches] == expected

    decoder = Decoder(graph_type(fst), TRANSITIONS, settings)
    with ThreadPoolExecutor(4) as pool:
        hypotheses = pool.map(lambda scores: decoder.decode(scores, lattice=True), utterances)
    assert [comparable(hypothesis) for hypothesis in hypotheses] == expected
