import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild import InputError
from nnetbuild.hmm.topology import Topology
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import Fst, read_fst, write_fst
from nnetbuild.io.long_matrix import LongMatrix
from nnetbuild.search.decoder import Decoder
from nnetbuild.search.scoring import score
from nnetbuild.search.settings import ScoreSettings, SearchSettings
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


def exact_cost(arcs, finals, scores):
    costs = {0: 0.0}

    def relax(into, target, cost):
        into[target] = min(into.get(target, np.inf), cost)

    for frame in range(len(scores) + 1):
        for source, target, label, _, cost in arcs * 5:
            if not label and source in costs:
                relax(costs, target, costs[source] + cost)
        if frame < len(scores):
            before, costs = costs, {}
            for source, target, label, _, cost in arcs:
                if label and source in before:
                    acoustic = scores[frame, TRANSITIONS.pdf_of[label]]
                    relax(costs, target, before[source] + cost - acoustic)
    return min(costs.get(state, np.inf) + cost for state, cost in finals.items())


@given(ARCS, FINALS, st.integers(0, 8))
def test_a_wide_beam_finds_the_best_path(arcs, finals, frames):
    scores = np.random.default_rng(frames).normal(size=(frames, 3))
    settings = SearchSettings(acoustic_scale=1, beam=1e9)
    found = Decoder(Fst.from_arcs(arcs, finals), TRANSITIONS, settings).decode(scores)
    expected = exact_cost(arcs, finals, scores)
    assert found.is_complete == (expected < np.inf)
    if found.is_complete:
        assert found.cost == pytest.approx(expected, abs=1e-4)
        assert len(found.alignment) == frames


@pytest.mark.parametrize("max_active", [2, 7000])
def test_a_long_recording_outgrows_the_trace_and_is_still_right(max_active):
    label_of = {1: 1, 2: 3, 3: 5}
    arcs = [(a, b, label_of[b], b * (a != b), 0.1) for a in range(4) for b in (1, 2, 3)]
    truth = np.random.default_rng(0).integers(3, size=20_000).repeat(5)
    settings = SearchSettings(acoustic_scale=1, max_active=max_active)
    decoder = Decoder(Fst.from_arcs(arcs, dict.fromkeys((1, 2, 3), 0.0)), TRANSITIONS, settings)
    found = decoder.decode(5 * np.eye(3)[truth])
    assert np.array_equal(TRANSITIONS.pdf_of[found.alignment], truth)
    assert found.words == [pdf + 1 for pdf, _ in itertools.groupby(truth)]


def test_unusable_graphs_are_refused():
    looping = Fst.from_arcs([(0, 1, 0, 0, -1.0), (1, 0, 0, 0, 0.0)], {0: 0.0})
    with pytest.raises(InputError, match="cycle"):
        Decoder(looping, TRANSITIONS, SearchSettings()).decode(np.zeros((1, 3)))
    with pytest.raises(InputError, match="another model"):
        Decoder(Fst.from_arcs([(0, 0, 99, 0, 0.0)], {0: 0.0}), TRANSITIONS, SearchSettings())


@given(ARCS, FINALS, st.data())
def test_fst_files_round_trip_and_damage_is_caught(tmp_path_factory, arcs, finals, data):
    path, fst = tmp_path_factory.mktemp("fst") / "a.fst", Fst.from_arcs(arcs, finals)
    write_fst(path, fst)
    assert read_fst(path).to_bytes() == fst.to_bytes()
    path.write_bytes(fst.to_bytes()[: data.draw(st.integers(4, len(fst.to_bytes()) - 1))])
    with pytest.raises(InputError, match="truncated"):
        read_fst(path)
    fst.arcs["target"][0] = 77
    write_fst(path, fst)
    with pytest.raises(InputError, match="damaged"):
        read_fst(path)


def test_scoring():
    references = {"a": ["O", "B", "C"], "b": ["D"], "c": []}
    hypotheses = {"a": ["OH", "X", "C", "Y"], "c": ["Z"]}
    result = score(references, hypotheses, ScoreSettings(same_words=("O=OH",)))
    assert str(result) == "%WER 100.00 [ 4 / 4, 2 ins, 1 del, 1 sub ]"


def test_scoring_equals_kaldi(an4):
    result = run_ok("score", an4 / "test_hires/text", an4 / "cnn/hyp.txt")
    assert result.out.startswith("%WER 8.93 [ 69 / 773")


@pytest.mark.parametrize("name", ["cnn", "tdnn", "chain"])
def test_kaldis_models_give_kaldis_hypotheses(name, an4, tmp_path):
    paths = (
        f"--model={an4}/{name}/final.mdl",
        f"--graph={an4}/{'chain' if name == 'chain' else 'tri'}/graph",
        f"--data={an4}/test_hires",
    )
    run_ok("decode", *paths, "--dir", tmp_path, "--threads=1")
    ours, theirs = merged(tmp_path / "text"), merged(an4 / name / "hyp.txt")
    assert sum(ours[key] == theirs[key] for key in theirs) >= 128


@given(st.lists(st.integers(0, 30), max_size=4), st.sampled_from([2, 7000]))
def test_scores_that_come_in_blocks_give_the_same_path(cuts, max_active):
    arcs = [(a, b, 2 * b - 1, b * (a != b), 0.1 * a) for a in range(4) for b in (1, 2, 3)]
    graph = Fst.from_arcs([*arcs, (3, 0, 0, 4, -0.2)], {2: 0.0})
    decoder = Decoder(graph, TRANSITIONS, SearchSettings(acoustic_scale=1, max_active=max_active))
    scores = np.random.default_rng(0).normal(size=(30, 3))
    found = decoder.decode(LongMatrix(scores.shape, iter(np.split(scores, sorted(cuts)))))
    np.testing.assert_equal(tuple(found), tuple(decoder.decode(scores)))
