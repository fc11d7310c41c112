"""`export --format vosk`, judged by Vosk and by Kaldi's online decoder."""

import shutil

import pytest

import nnetbuild
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.fst import read_fst
from nnetbuild.model_dir.directory import ModelDirectory
from tests.support.commands import refused, run_ok
from tests.support.published import (
    kaldi_online_words,
    recordings_in,
    share_of_same_words,
)
from tests.support.real_vosk import vosk_words

# A padded 3D convolution that passes its input on, which released Kaldi cannot read.
CONVOLUTION = [
    "component name=conv type=CuDNN3DConvolutionComponent input-x-dim=1 input-y-dim=8 "
    "input-z-dim=5 filt-x-dim=1 filt-y-dim=3 filt-z-dim=1 filt-x-step=1 filt-y-step=1 "
    "filt-z-step=1 pad-y-dim=1 matrix=filter.mat",
    "component-node name=conv component=conv input=input",
    "component-node name=lda component=lda "
    "input=Append(Offset(conv, -1), conv, Offset(conv, 1), ReplaceIndex(ivector, t, 0))",
]


@pytest.fixture
def model(published, an4, tmp_path):
    """A flat directory as a recipe leaves it, with i-vectors and online CMVN."""
    root, vosk = tmp_path / "model", published.v2_static
    shutil.copytree(vosk / "ivector", root / "ivector")
    shutil.copytree(an4 / "chain/graph", root / "graph", copy_function=shutil.copyfile)
    for path in ("am/final.mdl", "am/global_cmvn.stats", "conf/mfcc.conf"):
        shutil.copy(vosk / path, root)
    for path in ("chain/tree", "chain/frame_subsampling_factor", "lang/phones.txt"):
        shutil.copyfile(an4 / path, root / path.partition("/")[2])
    write_lines(root / "cmvn_opts", [])
    write_lines(root / "online_cmvn", [])
    return root


@pytest.fixture
def recordings(an4_test):
    return list(recordings_in(an4_test).values())[::13]


def our_words(model, recordings):
    transcribe = nnetbuild.Transcriber(model, device="cpu")
    return [[word.word for word in transcribe(path)] for path in recordings]


def test_vosk_and_kaldi_find_our_words(model, recordings, kaldi, an4, tmp_path):
    write_lines(tmp_path / "filter.mat", ["[ 0 1 0 0 ]"])
    write_lines(tmp_path / "conv.config", CONVOLUTION)
    run_ok("init", model / "final.mdl", tmp_path / "conv.config", model / "final.mdl")
    out = tmp_path / "for vosk"
    run_ok("export", model, out, "--format=vosk")

    ours = our_words(model, recordings)
    assert share_of_same_words(ours, vosk_words(out, recordings)) > 0.95
    files = out / "conf/online.conf", out / "am/final.mdl", out / "graph"
    assert share_of_same_words(ours, kaldi_online_words(kaldi, *files, recordings, tmp_path)) > 0.95
    boundaries = "phones/word_boundary.int"
    assert (out / "graph" / boundaries).read_text() == (an4 / "lang" / boundaries).read_text()
    assert (out / "am/tree").read_bytes() == (model / "tree").read_bytes()


def test_an_arpa_model_becomes_what_vosk_rescores_with(model, published, recordings, an4, tmp_path):
    run_ok("lm", an4 / "train/text", tmp_path / "lm.arpa", "--order=3")
    rescoring = f"--rescore={tmp_path}/lm.arpa", f"--old-lm={an4}/lang"
    run_ok("export", model, tmp_path / "out", "--format=vosk", *rescoring)
    with_ours = vosk_words(tmp_path / "out", recordings)
    shutil.copytree(published.v2_rescore / "rescore", tmp_path / "out/rescore", dirs_exist_ok=True)
    assert with_ours == vosk_words(tmp_path / "out", recordings)
    assert all(with_ours)


def test_the_models_search_settings_go_with_it(model, tmp_path):
    write_lines(model / "decode.conf", ["--acoustic-scale=2", "--beam=9", "--word-ins-penalty=0.5"])
    run_ok("export", model, tmp_path / "out", "--format=vosk")
    search = ModelDirectory.find(tmp_path / "out").read_search_options()
    assert (search["beam"], search["acoustic_scale"]) == (9, 1.8)  # Vosk scales the graph by 0.9.
    assert "--acoustic-scale=2\n" in (tmp_path / "out/conf/online.conf").read_text()
    before, after = (read_fst(root / "graph/HCLG.fst").arcs for root in (model, tmp_path / "out"))
    assert after["cost"] - before["cost"] == pytest.approx(0.5 * (before["output"] != 0), abs=1e-5)


@pytest.mark.parametrize("layout", ["v1", "v2_lookahead", "v2_rescore", "v2_pitch"])
def test_a_vosk_model_keeps_its_words(published, layout, recordings, tmp_path):
    original = getattr(published, layout)
    run_ok("export", original, tmp_path / "out", "--format=vosk")
    assert vosk_words(tmp_path / "out", recordings[:3]) == vosk_words(original, recordings[:3])
    assert (tmp_path / "out/rescore").exists() == (original / "rescore").exists()


@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [
        ("online_cmvn", None, "train.norm_means=false"),
        ("cmvn_opts", ["--cmn-window=100"], "Kaldi's default options"),
        ("ivector/online_cmvn_iextractor", [], "online-cmvn-iextractor"),
        ("frame_subsampling_factor", ["1"], "every third frame"),
    ],
)
def test_what_vosk_would_misread_is_refused(model, tmp_path, name, lines, message):
    if lines is None:
        (model / name).unlink()
    else:
        write_lines(model / name, lines)
    assert message in refused("export", model, tmp_path / "out", "--format=vosk")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_backward_recurrence_is_refused(model, tmp_path):
    config = [
        "component name=mix type=AffineComponent input-dim=80 output-dim=40",
        "component-node name=conv component=mix input=Append(input, IfDefined(Offset(conv, 3)))",
        CONVOLUTION[-1],
    ]
    write_lines(tmp_path / "backward.config", config)
    run_ok("init", model / "final.mdl", tmp_path / "backward.config", model / "final.mdl")
    assert "delay=-3" in refused("export", model, tmp_path / "out", "--format=vosk")


def test_mistaken_commands(model, tmp_path):
    assert "exists already" in refused("export", model, model, "--format=vosk")
    out = tmp_path / "out"
    assert "--format onnx" in refused("export", model, out, "--format=vosk", "--int8")
    assert "--format vosk" in refused("export", model, out, f"--graph={model}/graph")
