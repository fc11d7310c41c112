"""An extractor's directory in each of its forms, and damaged."""

import hashlib
import shutil

import numpy as np
import pytest

from nnetbuild.errors import InputError
from nnetbuild.model_dir.extractor import ExtractorDirectory
from tests.features.ivector.helpers import assert_near, written_ivectors
from tests.support.commands import refused, run_ok
from tests.support.files import write_matrices, write_matrix

OBJECTS = ["final.ie", "final.dubm", "final.mat", "global_cmvn.stats"]


@pytest.fixture
def folder(kaldis_extractor, tmp_path):
    return shutil.copytree(kaldis_extractor, tmp_path / "extractor")


def problem_of(folder):
    with pytest.raises(InputError) as raised:
        ExtractorDirectory(folder).read()
    return str(raised.value)


def test_text_files_and_vosks_splice_conf(kaldi, folder, two_speakers, tmp_path):
    command = ["ivectors", "--extractor", folder, "--data", two_speakers, "--dir"]
    run_ok(*command, tmp_path / "binary")
    digest = hashlib.md5((folder / "final.ie").read_bytes()).hexdigest()
    assert (tmp_path / "binary/final.ie.id").read_text() == f"{digest}\n"
    programs = ["ivector-extractor-copy", "gmm-global-copy", "copy-matrix"]
    for program, name in zip(programs, OBJECTS, strict=False):
        kaldi(program, "--binary=false", name, name, cwd=folder)
    (folder / "splice_opts").rename(folder / "splice.conf")
    run_ok(*command, tmp_path / "text")
    assert_near(written_ivectors(tmp_path / "text"), written_ivectors(tmp_path / "binary"))


def test_final_ie_is_written_as_kaldi_does(folder, tmp_path):
    ExtractorDirectory(tmp_path).write(ExtractorDirectory(folder).read())
    _, _, written = (tmp_path / "final.ie").read_bytes().partition(b"<M>")
    assert (folder / "final.ie").read_bytes().endswith(b"<M>" + written)


@pytest.mark.parametrize("name", [*OBJECTS, "online_cmvn.conf", "splice_opts"])
def test_a_missing_file(name, folder):
    (folder / name).unlink()
    assert problem_of(folder).endswith(f"it lacks {name}")


@pytest.mark.parametrize("name", OBJECTS)
def test_a_cut_file(name, folder):
    whole = (folder / name).read_bytes()
    for length in np.linspace(0, len(whole) - 3, 12, dtype=int):
        (folder / name).write_bytes(whole[:length])
        assert problem_of(folder).startswith(f"{folder / name}: ")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "splice_opts",
            "--left-context=3",
            "final.mat: it has 281 columns, but splice_opts joins 8",
        ),
        ("splice_opts", "--left-context=-1", "splice_opts:1: "),
        ("online_cmvn.conf", "--skip-dims=40", "online_cmvn.conf: skip-dims has 40"),
        ("final.mat", np.ones((39, 280)), "final.mat: it gives frames of dimension 39"),
        ("final.mat", np.full((40, 280), np.nan), "final.mat: row 0 holds NaN"),
        ("global_cmvn.stats", np.ones((2, 14)), "global_cmvn.stats has dimension 13"),
        ("global_cmvn.stats", np.zeros((2, 41)), "global_cmvn.stats: expected CMVN statistics"),
        ("final.ie", "<DiagGMM> ", "expected <IvectorExtractor>"),
        ("final.ie", "<IvectorExtractor> <w> [ 1 ] ", "--use-weights=false"),
    ],
)
def test_a_wrong_file(name, content, message, folder):
    if isinstance(content, str):
        (folder / name).write_text(content)
    else:
        write_matrix(folder / name, content)
    assert message in problem_of(folder)


def test_another_ubm(kaldi, folder, two_speakers):
    command = ["gmm-global-init-from-feats", "--num-gauss=3", "--num-iters=2"]
    kaldi(*command, f"ark:{two_speakers}/feats.ark", folder / "final.dubm")
    assert "final.dubm: it has 3 Gaussians, but final.ie has 8" in problem_of(folder)


def test_odd_features(folder, tmp_path):
    command = ["ivectors", "--extractor", folder, "--data", tmp_path, "--dir", tmp_path / "out"]
    write_matrices(tmp_path / "feats.ark", {"narrow": np.ones((5, 13))})
    assert "feats.scp:1: utterance 'narrow': the features have dimension 13" in refused(*command)
    assert not (tmp_path / "out/ivector_online.scp").exists()
    write_matrices(tmp_path / "feats.ark", {"empty": np.ones((0, 0)), "short": np.ones((1, 40))})
    assert "'empty' has no frames" in run_ok(*command, "--compress").err
    assert [len(rows) for rows in written_ivectors(tmp_path / "out").values()] == [0, 1]
