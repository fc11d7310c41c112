"""Context-dependent trees, their alignments and their graphs."""

import contextlib
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.errors import InputError
from nnetbuild.hmm.clustering import TreeStatistics, cluster_phones, grow_tree
from nnetbuild.hmm.context import Segments
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.hmm.tree import Tree
from nnetbuild.io.reader import Reader
from nnetbuild.io.tables import read_archive
from tests.support.commands import refused, run_ok
from tests.support.files import merged

pytestmark = pytest.mark.xdist_group("an4")


def alignments(path):
    return dict(read_archive(str(path), Reader.integers))


@pytest.mark.parametrize("name", ["tri", "chain"])
def test_kaldis_trees_give_kaldis_transition_states(name, an4, kaldi, tmp_path):
    tree = Tree.load(an4 / name / "tree")
    transitions = TransitionModel.load(an4 / name / "final.mdl")
    assert tree.transitions(transitions.topology).states == transitions.states
    tree.save(tmp_path / "ours")
    kaldi("copy-tree", tmp_path / "ours", tmp_path / "theirs")
    assert (tmp_path / "theirs").read_bytes() == (an4 / name / "tree").read_bytes()


@given(st.data())
def test_a_damaged_tree_gives_a_message(an4, tmp_path_factory, data):
    content = (an4 / "chain/tree").read_bytes()
    path = tmp_path_factory.getbasetemp() / "tree"
    cut = data.draw(st.integers(0, len(content) - 2))
    path.write_bytes(content[:cut])
    with pytest.raises(InputError, match="tree"):
        Tree.load(path)
    path.write_bytes(content[:cut] + data.draw(st.binary(max_size=2)) + content[cut + 1 :])
    with contextlib.suppress(InputError):
        Tree.load(path).pdf((1, 1), 0)


def test_the_tree_finds_the_context_that_matters():
    random = np.random.default_rng(0)
    statistics = TreeStatistics()
    sets = [[1], [2], [3], [4]]
    events = np.column_stack([random.integers(1, 5, (4000, 3)), np.zeros(4000, int)])
    left, centre = events[:, 0], events[:, 1]
    means = 10 * (centre > 2) + 3 * ((centre == 1) & (left > 2))
    statistics.add(events, means[:, None] + random.normal(size=(4000, 2)))
    questions = cluster_phones(statistics, 1, sets)
    assert frozenset([3, 4]) in questions
    tree = grow_tree(statistics, 1, sets, questions, leaves=5, min_frames=10)
    pdfs = [tree.pdf((phone, 1, 2), 0) for phone in (1, 2, 3, 4)]
    assert pdfs[0] == pdfs[1] != pdfs[2] == pdfs[3]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=8), st.integers(1, 4))
def test_subsampling_keeps_every_phone(lengths, factor):
    segments = Segments(lengths, np.cumsum([0, *lengths]))
    frames = -(-sum(lengths) // factor)
    if frames < len(lengths):
        with pytest.raises(InputError, match="too few"):
            segments.subsampled(factor)
    else:
        owners = segments.subsampled(factor).owners
        assert len(owners) == frames
        assert set(owners) == set(range(len(lengths)))


@pytest.fixture(scope="module")
def data(an4, an4_sample, tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    run_ok(
        "features", "--data", an4_sample, "--dir", folder, "--mfcc-config", an4 / "conf/mfcc.conf"
    )
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [["--context=triphone"], ["--topology=chain"], ["--topology=chain", "--context=triphone"]],
)
def test_kaldi_agrees_with_our_tree_and_its_alignments(options, data, an4, kaldi, tmp_path):
    common = ["--data", data, "--lang", an4 / "lang"]
    folder = tmp_path / "tree"
    run_ok("tree", *common, "--ali", an4 / "tri", "--dir", folder, "--leaves=200", *options)
    assert "num-pdfs 200" in kaldi("tree-info", folder / "tree")
    is_chain = "--topology=chain" in options
    kaldi(
        "convert-ali",
        f"--frame-subsampling-factor={3 if is_chain else 1}",
        an4 / "tri/final.mdl",
        folder / "final.mdl",
        folder / "tree",
        f"ark:gunzip -c {an4}/tri/ali.1.gz |",
        f"ark:{tmp_path}/theirs",
    )
    ours = alignments(folder / "ali.1.gz")
    theirs = alignments(tmp_path / "theirs")
    run_ok("align", *common, "--model", folder / "final.mdl", "--dir", tmp_path / "again")
    again = alignments(tmp_path / "again/ali.1.gz")
    model = TransitionModel.load(folder / "final.mdl")
    assert len(ours) == len(again) == 300
    mine, kaldis, realigned = (
        np.concatenate([table[key] for key in ours]) for table in (ours, theirs, again)
    )
    # The two round the phones' boundaries differently, when they subsample.
    assert np.array_equal(mine[~model.is_self_loop[mine]], kaldis[~model.is_self_loop[kaldis]])
    assert (mine == kaldis).mean() >= (0.7 if is_chain else 1)
    assert (model.phone_of[mine] == model.phone_of[realigned]).mean() > 0.8


@pytest.mark.parametrize(
    ("name", "tree"), [pytest.param("tdnn", "tri", marks=pytest.mark.slow), ("chain", "chain")]
)
def test_our_graph_of_kaldis_tree_gives_kaldis_hypotheses(name, tree, an4, tmp_path):
    run_ok("graph", "--model", an4 / tree / "final.mdl", "--lang", an4 / "lang", "--dir", tmp_path)
    paths = f"--model={an4}/{name}/final.mdl", f"--graph={tmp_path}", f"--data={an4}/test_hires"
    run_ok("decode", *paths, "--dir", tmp_path, "--threads=1")
    ours, theirs = merged(tmp_path / "text"), merged(an4 / name / "hyp.txt")
    assert sum(ours[key] == theirs[key] for key in theirs) >= 128


def test_a_missing_or_foreign_tree_is_named(an4, tmp_path):
    shutil.copyfile(an4 / "chain/final.mdl", tmp_path / "final.mdl")
    command = "graph", "--model", tmp_path / "final.mdl", "--lang", an4 / "lang", "--dir", tmp_path
    assert "there is no 'tree' here" in refused(*command)
    shutil.copyfile(an4 / "tri/tree", tmp_path / "tree")
    assert "not the tree of the model" in refused(*command)
