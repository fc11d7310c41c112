"""Context-dependent trees, their alignments and their graphs."""

import shutil

import numpy as np
import pytest

from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.reader import Reader
from nnetbuild.io.tables import read_archive
from tests.support.commands import refused, run_ok
from tests.support.files import merged

pytestmark = pytest.mark.xdist_group("an4")


def alignments(path):
    return dict(read_archive(str(path), Reader.integers))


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
