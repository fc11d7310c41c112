"""Whole recipes: the demo, a small one like it, and the scripts that start them."""

import json
import os
import re
import shutil
import subprocess
import tarfile

import numpy as np
import pytest

from nnetbuild.data.corpus import read_corpus, read_transcripts
from nnetbuild.io.atomic import owned_directory
from nnetbuild.io.reader import Reader
from nnetbuild.io.tables import read_archive
from nnetbuild.io.text import read_symbols
from nnetbuild.recipe.settings import read_recipe
from tests.support.commands import refused, run_ok, script, stages_in
from tests.support.files import copy_part, json_lines
from tests.support.kaldi import kaldi_decodes
from tests.support.paths import DEMO, ROOT

pytestmark = pytest.mark.xdist_group("demo")
TEST_SET = DEMO / "corpus/test"
SMALL_RECIPE = """
net: net.config
threads: 1
device: cpu
data: {train: train, test: test, lexicon: lexicon.txt, lm: lm.arpa}
features: {num_mel_bins: 24}
perturb: {volume: true}
gmm: {iterations: 4, gaussians_per_pdf: 2}
train: {epochs: 2, chunk_width: 48, label_stride: 3, learning_rate: 0.005, frequency_mask: 6}
"""


@pytest.fixture(scope="module")
def small_project(tmp_path_factory):
    """A recipe like the demo's on three of its speakers, and `work`, in which it has finished."""
    folder = tmp_path_factory.mktemp("small")
    copy_part(DEMO / "corpus/train", folder / "train", slice(36))
    copy_part(TEST_SET, folder / "test", slice(4))
    for name in ("net.config", "corpus/lexicon.txt", "corpus/lm.arpa"):
        shutil.copy(DEMO / name, folder)
    (folder / "recipe.yaml").write_text(SMALL_RECIPE)
    run_ok(*rerun(folder / "work"))
    return folder


@pytest.fixture
def work(small_project, tmp_path):
    """The finished work directory in a copy of the small project, which a test may change."""
    return shutil.copytree(small_project, tmp_path / "project", symlinks=True) / "work"


def rerun(work, *options):
    """Return the command that runs the recipe beside a work directory."""
    return "run", work.parent / "recipe.yaml", "--dir", work, *options


def stages_run(work, *options):
    return stages_in(run_ok(*rerun(work, *options)).err)


def test_the_demo_recognises_unseen_voices(demo_work):
    results = json.loads((demo_work / "results.json").read_text())
    assert results["wer"] < 7  # Processors round differently, and give from 4.6 to 6.0.
    assert results["held_out_wer"] < 2
    assert "synthetic" in results["note"]
    assert {"epoch", "step"} <= results.keys()
    train, test = (read_corpus(DEMO / "corpus" / name).utterances for name in ("train", "test"))
    assert not {u.speaker for u in train} & {u.speaker for u in test}
    assert sum(file.stat().st_size for file in (DEMO / "corpus").rglob("*")) < 3_000_000


@pytest.mark.slow
@pytest.mark.before_release
def test_the_demo_with_warped_filters_is_below_five_percent(demo_work, tmp_path):
    work = shutil.copytree(demo_work, tmp_path / "work", symlinks=True)
    run_ok("demo", "--dir", work, "--threads=1", "--device=cpu", "--set=train.frequency_warp=1.5")
    assert json.loads((work / "results.json").read_text())["wer"] < 5


def test_the_model_folder_works_on_its_own(demo_work, tmp_path):
    model = shutil.copytree(demo_work / "model", tmp_path / "moved")
    paths = f"--model={model}/final.mdl", f"--graph={model}/graph", f"--data={TEST_SET}"
    run_ok("decode", *paths, "--dir", tmp_path / "out", "--threads=1")
    assert (tmp_path / "out/text").read_text() == (demo_work / "decode/text").read_text()


def test_only_what_depends_on_a_change_is_redone(work, tmp_path):
    assert stages_run(work) == []
    assert stages_run(work, "--set", "train.log_steps=7") == []
    assert stages_run(work, "--set", "decode.beam=11") == ["model", "decode"]
    assert stages_run(work, "--stop-stage=model") == ["model"]
    assert stages_run(work) == ["decode"]
    assert stages_run(work, "--stage=8", "--force") == ["decode"]
    assert stages_run(work, "--stage=8", "--set=decode.beam=9") == ["decode"]
    results = json.loads((work / "results.json").read_text())
    assert (results["beam"], results["out_of_date"]) == (9, ["model"])
    assert stages_run(work) == ["decode"]
    (work / "graph/HCLG.fst").unlink()
    assert stages_run(work) == ["graph"]

    lm = tmp_path / "lm.arpa"
    net = tmp_path / "net.config"
    lm.write_text((DEMO / "corpus/lm.arpa").read_text().replace("-1.0414\tONE", "-2\tONE"))
    net.write_text((DEMO / "net.config").read_text() + "# A new comment.\n")
    changes = f"--set=data.lm={lm}", f"--set=net={net}"
    assert stages_run(work, *changes) == ["lang", "graph", "model", "decode"]
    assert stages_run(work, *changes, "--set=train.epochs=1") == [
        "train",
        "graph",
        "model",
        "decode",
    ]


def test_a_mistake_does_not_cost_a_trained_model(work, tmp_path):
    before = (work / "train/final.mdl").read_bytes()
    (work / "train/notes").write_text("mine")
    (tmp_path / "bad.config").write_text(
        (DEMO / "net.config").read_text().replace("$num_targets", "50")
    )
    assert "pdfs" in refused(*rerun(work, f"--set=net={tmp_path}/bad.config"))
    assert "restored" in run_ok(*rerun(work)).err
    assert (work / "train/final.mdl").read_bytes() == before
    assert (work / "train/notes").read_text() == "mine"


def test_stages_do_not_write_over_other_things(work, tmp_path):
    data = f"--data={work}/features"
    lang = f"--lang={work}/lang"
    model = f"--model={work}/gmm/final.mdl"
    assert "another model" in refused("gmm", data, lang, f"--dir={work}/train")
    assert "another model" in refused("align", model, data, lang, f"--dir={work}/train")
    paths = f"--model={work}/model/final.mdl", f"--graph={work}/graph"
    assert "data directory" in refused("decode", *paths, data, f"--dir={work}/features")

    (tmp_path / "fbank.conf").write_text("--num-mel-bins=24 --low-freq=300")
    options = f"--data={work.parent}/test", f"--fbank-config={tmp_path}/fbank.conf"
    run_ok("features", *options, f"--dir={tmp_path}/other")
    result = run_ok("decode", *paths, f"--data={tmp_path}/other", f"--dir={tmp_path}/out")
    assert "in low_freq" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tdnn_lstm", "cnn_tdnnf"])
@pytest.mark.before_release
def test_xconfig_examples_learn(name, demo_work, tmp_path):
    data = copy_part(demo_work / "features", tmp_path / "data", slice(None, None, 2))
    paths = f"--data={data}", f"--ali={demo_work}/ali", f"--dir={tmp_path}/exp"
    options = "--epochs=1", "--chunk-width=48", "--label-stride=3", "--checkpoint-steps=40"
    options += "--minibatch-size=12", "--learning-rate=0.008"
    run_ok("train", f"--net={ROOT}/conf/examples/{name}.xconfig", *paths, *options, "--threads=1")
    log = [line for line in json_lines(tmp_path / "exp/log.jsonl") if line["event"] == "held_out"]
    assert log[-1]["objective"] > log[0]["objective"] + 0.1
    assert log[-1]["accuracy"] > 0.7


def test_an_interrupted_stage_resumes(work):
    stamp = work / ".stages/train.json"
    finished = json.loads(stamp.read_text())
    stamp.write_text(json.dumps({key: finished[key] for key in ("version", "fingerprint")}))
    before = (work / "train/final.mdl").read_bytes()
    (work / "train/final.mdl").unlink()
    (work / "train/checkpoints/last").resolve().unlink()
    assert "resuming from" in run_ok(*rerun(work)).err
    assert (work / "train/final.mdl").read_bytes() == before


def test_mistakes_stop_a_recipe_before_it_starts(tmp_path):
    (tmp_path / "bad.config").write_text(
        (DEMO / "net.config").read_text().replace("l2-reg", "l2reg")
    )
    for options, message in (
        (["--stage=trian"], "did you mean 'train'"),
        (["--stage=4"], "stage 0 (features) has not been run"),
        (["--set=train.epoch=3"], "did you mean 'epochs'"),
        (["--set=train.epochs="], "key=null"),
        (["--set=data.lm=nowhere"], "no such file"),
        ([f"--set=net={tmp_path}/bad.config"], "did you mean 'l2-regularize'"),
    ):
        assert message in refused("demo", "--dir", tmp_path / "work", *options)
    assert not (tmp_path / "work/features").exists()


def test_a_busy_or_foreign_directory_is_left_alone(tmp_path):
    with owned_directory(tmp_path):
        assert "another run" in refused("demo", "--dir", tmp_path)
    (tmp_path / "features").mkdir()
    (tmp_path / "features/mine").touch()
    assert "no recipe made this" in refused("demo", "--dir", tmp_path)
    assert (tmp_path / "features/mine").exists()


def test_alignment_names_and_counts_what_it_cannot_align(work):
    lines = (work / "features/text").read_text().splitlines()
    lines[0] += " ELEVEN"
    lines[1] += " SEVEN" * 50
    (work / "features/text").write_text("\n".join(lines))
    paths = f"--data={work}/features", f"--lang={work}/lang", f"--dir={work}/again"
    log = run_ok("align", f"--model={work}/model/final.mdl", *paths, "--threads=1").err
    assert "'ELEVEN' is not in the lexicon" in log
    assert "too few for its transcript" in log
    assert f"aligned {len(lines) - 2} of {len(lines)}" in log


@pytest.mark.slow
def test_kaldi_aligns_alike_with_our_lang_tree_and_gmm(demo_work, kaldi, tmp_path):
    (tmp_path / "w").symlink_to(demo_work)
    words = read_symbols(demo_work / "lang/words.txt")
    transcripts = list(read_transcripts(demo_work / "features/text").items())[::5]
    with (tmp_path / "text.int").open("w") as file:
        for utterance, transcript in transcripts:
            print(utterance, *(words[word] for word in transcript), file=file)
    model = "w/gmm/tree", "w/gmm/final.mdl", "w/lang/L.fst"
    kaldi("compile-train-graphs", *model, "ark:text.int", "ark:graphs", cwd=tmp_path)
    features = (
        "ark:apply-cmvn --utt2spk=ark:w/features/utt2spk ark:w/features/cmvn.ark "
        "ark:w/features/feats.ark ark:- | transform-feats w/gmm/cepstra.mat ark:- ark:- | "
        "add-deltas ark:- ark:- |"
    )
    scales = "--acoustic-scale=0.1", "--self-loop-scale=0.1", "--beam=200"
    kaldi("gmm-align-compiled", *scales, model[1], "ark:graphs", features, "ark:ali", cwd=tmp_path)
    expected = dict(read_archive(str(tmp_path / "ali"), Reader.integers))
    aligned = dict(read_archive(str(demo_work / "ali/ali.1.gz"), Reader.integers))
    agreement = [aligned[utterance] == expected[utterance] for utterance, _ in transcripts]
    assert np.concatenate(agreement).mean() > 0.999


@pytest.mark.slow
def test_kaldi_decodes_with_our_tdnn_and_our_graph(work, kaldi, tmp_path):
    config = (DEMO / "net.config").read_text()
    affine = "type=NaturalGradientAffineComponent input-dim=216 output-dim=240"
    (tmp_path / "tdnn.config").write_text(re.sub("type=CuDNN3D.*", affine, config))
    changes = f"net={tmp_path}/tdnn.config", "train.minibatch_size=4", f"data.test={TEST_SET}"
    stages_run(work, *(f"--set={change}" for change in changes))
    results = json.loads((work / "results.json").read_text())
    assert results["deletions"] < results["words"] / 2  # Agreeing on silence would show nothing.
    model = work / "model"
    data = tmp_path / "test"
    run_ok("features", "--data", TEST_SET, "--dir", data, "--fbank-config", model / "fbank.conf")
    scale = results["acoustic_scale"]
    theirs = kaldi_decodes(kaldi, tmp_path, model / "final.mdl", model / "graph", data, scale)
    assert theirs == read_transcripts(work / "decode/text")


@pytest.mark.slow
def test_a_recipe_on_kaldis_features_alignments_and_graph(shared, an4, kaldi, tmp_path):
    corpus = tmp_path / "corpus"
    data = tmp_path / "data"
    subprocess.run(
        [ROOT / "recipes/an4/local/prepare_data.sh", shared / "data/an4", corpus], check=True
    )
    for name in ("text", "utt2spk"):
        assert (corpus / "train" / name).read_text() == (an4 / "train" / name).read_text()
        assert (corpus / "test" / name).read_text() == (an4 / "test_hires" / name).read_text()
    shutil.copytree(corpus / "train", data)
    recordings = (data / "wav.scp").read_text().splitlines(keepends=True)
    (data / "wav.scp").write_text("".join(recordings[::3]))
    options = f"--config={an4}/conf/mfcc_hires.conf", "scp:wav.scp", "ark,scp:feats.ark,feats.scp"
    kaldi("compute-mfcc-feats", *options, cwd=data)
    test = copy_part(an4 / "test_hires", tmp_path / "test", slice(None, None, 3))
    chosen = f"--include={test}/text", f"ark:{an4}/test_hires/feats.ark"
    kaldi("subset-feats", *chosen, "ark,scp:feats.ark,feats.scp", cwd=test)
    kaldi("copy-matrix", f"ark:{an4}/test_hires/cmvn.ark", "ark,scp:cmvn.ark,cmvn.scp", cwd=test)
    (tmp_path / "recipe.yaml").write_text(
        f"net: {an4}/tdnn/final.config\n"
        f"data: {{train: data, test: test, ali: {an4}/tri, graph: {an4}/tri/graph}}\n"
        "train: {epochs: 1, chunk_width: 96, minibatch_size: 4, held_out_fraction: 0.01}\n"
        "score: {same_words: O=OH}\n"
    )
    work = tmp_path / "work"
    result = run_ok("run", tmp_path / "recipe.yaml", "--dir", work, "--threads=1")
    assert float(result.out.split()[1]) < 26
    assert not (work / "gmm").exists()
    theirs = kaldi_decodes(kaldi, tmp_path, work / "model/final.mdl", an4 / "tri/graph", test, 0.1)
    (tmp_path / "theirs").write_text("".join(f"{k} {' '.join(v)}\n" for k, v in theirs.items()))
    agreement = run_ok("score", tmp_path / "theirs", work / "decode/text", "--same-words=O=OH")
    assert float(agreement.out.split()[1]) < 0.5


@pytest.mark.slow
def test_the_demo_script_works_from_any_directory(demo_work, tmp_path):
    work = shutil.copytree(demo_work, tmp_path / "work", symlinks=True)
    result = script("demo/run.sh", "--dir=work", "--stage", "7", cwd=work.parent)
    assert result.stdout.startswith("%WER ")
    assert script("demo/run.sh", "--dri", "work", cwd=work.parent).returncode == 2


@pytest.mark.slow
def test_the_an4_script_downloads_and_prepares(tmp_path):
    source = tmp_path / "an4-main"
    (source / "etc").mkdir(parents=True)
    (source / "wav").mkdir()
    for part in ("train", "test"):
        (source / f"etc/an4_{part}.fileids").write_text("an1-synth-b\n")
        (source / f"etc/an4_{part}.transcription").write_text("<s> ONE </s> (an1-synth-b)\r\n")
    shutil.copy(TEST_SET / "synth_m7.opus", source / "wav/an1-synth-b.wav")
    shutil.copy(DEMO / "corpus/lexicon.txt", source / "etc/an4.dic")
    shutil.copy(DEMO / "corpus/lm.arpa", source / "etc/an4.lm")
    with tarfile.open(tmp_path / "an4.tar.gz", "w:gz") as archive:
        archive.add(source, source.name)

    failed = script("an4/run.sh", f"--url=file://{tmp_path}/missing.tar.gz", cwd=tmp_path)
    assert (failed.returncode, os.listdir(tmp_path / "downloads")) == (1, [])
    result = script(
        "an4/run.sh", f"--url=file://{tmp_path}/an4.tar.gz", "--stop-stage=1", cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert "synth-an1-b ONE\n" in (tmp_path / "exp/an4/tdnn_3dcnn/features/text").read_text()
    assert "tdnn_3dcnn" in script("an4/run.sh", "--model=other", cwd=tmp_path).stderr


@pytest.mark.parametrize("path", sorted(ROOT.glob("conf/*/*.yaml")), ids=lambda path: path.stem)
def test_shipped_recipes_name_networks_that_build(path, tmp_path):
    net = read_recipe(path, tmp_path).net
    assert "outputs: output (9)" in run_ok("info", net, "--set=num_targets=9").out


@pytest.mark.parametrize("name", ["demo/recipe", "an4/tdnn_3dcnn"])
def test_shipped_3d_recipes_slide_a_filter_along_z(name, tmp_path):
    net = read_recipe(ROOT / f"conf/{name}.yaml", tmp_path).net
    facts = json.loads(run_ok("info", net, "--json", "--set=num_targets=9").out)
    convolutions = [node for node in facts["nodes"] if node["type"].startswith("CuDNN3D")]
    assert any(node["shape"]["z"] > 1 for node in convolutions)
    assert all(node["along_time"] for node in convolutions)
