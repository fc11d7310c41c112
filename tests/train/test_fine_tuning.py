"""Fine-tuning Kaldi's chain model on audio and transcripts."""

import shutil

import pytest
import torch

import nnetbuild
from nnetbuild.data.corpus import read_transcripts
from nnetbuild.search.scoring import score
from nnetbuild.search.settings import ScoreSettings
from tests.support.commands import refused, run_ok
from tests.support.files import json_lines
from tests.support.kaldi import kaldi_decodes
from tests.support.paths import DEMO

pytestmark = pytest.mark.xdist_group("an4")


def command(model, data, an4, directory, *options):
    paths = f"--net={model}/final.mdl", f"--data={data}", f"--lang={an4}/lang"
    return "train", *paths, f"--dir={directory}", "--epochs=1", "--threads=1", *options


@pytest.fixture
def few(an4_sample, tmp_path):
    data = shutil.copytree(an4_sample, tmp_path / "data")
    for file in data.iterdir():
        file.write_text("".join(file.read_text().splitlines(keepends=True)[:24]))
    return data


@pytest.fixture
def model(an4, tmp_path):
    """Laid out like one of Vosk's, which have no den.fst."""
    for source, target in (
        ("chain/final.mdl", "am/final.mdl"),
        ("chain/tree", "am/tree"),
        ("conf/mfcc_hires.conf", "conf/mfcc.conf"),
    ):
        (tmp_path / target).parent.mkdir(exist_ok=True)
        shutil.copyfile(an4 / source, tmp_path / target)
    return tmp_path / "am"


@pytest.mark.slow
def test_one_epoch_keeps_it_good_in_kaldi_with_the_old_graph(an4, an4_sample, kaldi, tmp_path):
    log = run_ok(*command(an4 / "chain", an4_sample, an4, tmp_path)).err
    assert "chain/den.fst" in log
    test = an4 / "test_hires"
    words = kaldi_decodes(kaldi, tmp_path, tmp_path / "final.mdl", an4 / "chain/graph", test, 1, 3)
    assert (
        score(read_transcripts(test / "text"), words, ScoreSettings(same_words=("O=OH",))).wer <= 6
    )


def test_without_a_denominator_one_is_estimated_and_layers_freeze(model, few, an4, tmp_path):
    log = run_ok(*command(model, few, an4, tmp_path / "new", "--freeze=tdnn1.*")).err
    assert "estimated the denominator" in log
    assert (tmp_path / "new/frame_subsampling_factor").read_text() == "3\n"
    assert json_lines(tmp_path / "new/log.jsonl")[0]["objective"] > -0.5
    old, new = (nnetbuild.load(folder / "final.mdl") for folder in (model, tmp_path / "new"))
    assert new.priors is None
    for name, stays in (
        ("tdnn1.affine", True),
        ("tdnnf2.affine", False),
        ("output-xent.affine", False),
    ):
        assert torch.equal(old.components[name].weight, new.components[name].weight) == stays


def test_what_is_missing_is_named(model, few, an4, tmp_path):
    new = tmp_path / "new"
    demo_lang = tmp_path / "lang"
    run_ok("lang", "--lexicon", DEMO / "corpus/lexicon.txt", "--dir", demo_lang)
    arguments = command(model, few, an4, new)
    assert "needs --lang" in refused(*(part for part in arguments if "--lang" not in part))
    assert "phones are not those of" in refused(*arguments, f"--lang={demo_lang}")
    assert "--replace-output" in refused(*arguments, "--objective=ctc")
    assert "leaves does not apply" in refused(*arguments, "--leaves=100")
    (model / "tree").unlink()
    assert "Copy in the tree that it was trained with" in refused(*arguments)
    (tmp_path / "conf/mfcc.conf").unlink()
    assert "--mfcc-config" in refused(*arguments)
    assert not (new / "final.mdl").exists()


@pytest.mark.slow
def test_unknown_words_are_named_even_where_the_lexicon_has_an_oov(model, few, an4, tmp_path):
    first, *rest = (few / "text").read_text().splitlines(keepends=True)
    (few / "text").write_text("".join([first.replace("\n", " ZEBRA\n"), *rest]))
    log = run_ok(*command(model, few, an4, tmp_path / "new")).err
    assert "1 of 24 utterances have unknown words" in log
    assert f"{first.split()[0]} (ZEBRA)" in log
