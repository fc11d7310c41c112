"""Every command reads a model directory alike, whether it is given the model or a checkpoint."""

import shutil

import pytest

import nnetbuild
from tests.support.commands import refused, run_ok
from tests.support.paths import DEMO

pytestmark = pytest.mark.xdist_group("demo")
RECORDING = DEMO / "corpus/test/synth_zac.opus"


@pytest.fixture
def work(demo_work, tmp_path):
    ignored = shutil.ignore_patterns("features")
    return shutil.copytree(demo_work, tmp_path / "work", symlinks=True, ignore=ignored)


@pytest.fixture
def data(tmp_path):
    """The utterances of one test speaker."""
    folder = tmp_path / "data"
    folder.mkdir()
    for name in ("segments", "text", "utt2spk"):
        lines = (DEMO / "corpus/test" / name).read_text().splitlines(keepends=True)
        (folder / name).write_text("".join(line for line in lines if "synth_zac" in line))
    (folder / "wav.scp").write_text(f"synth_zac {RECORDING}\n")
    return folder


def command_line(command, model, work, data, out):
    return {
        "align": ["--model", model, "--lang", work / "lang", "--data", data, "--dir", out],
        "graph": ["--model", model, "--lang", work / "lang", "--dir", out],
        "decode": ["--model", model, "--graph", work / "graph", "--data", data, "--dir", out],
        "transcribe": [model, RECORDING],
    }[command]


@pytest.mark.parametrize("command", ["align", "graph", "decode", "transcribe"])
def test_a_checkpoint_gives_the_results_of_the_model_in_it(command, work, data, tmp_path):
    checkpoint, model = work / "train/checkpoints/last", work / "train/last.mdl"
    run_ok("copy", checkpoint, model)
    results = []
    for source in (checkpoint, model):
        out = tmp_path / source.name
        printed = run_ok(command, *command_line(command, source, work, data, out)).out
        results.append((printed, {file.name: file.read_bytes() for file in out.glob("*")}))
    assert results[0] == results[1]
    assert any(results[0])


def test_the_transcriber_takes_a_checkpoint(work):
    # The recipe's scale is stored only with its finished model.
    words = nnetbuild.Transcriber(work / "train/checkpoints/best", acoustic_scale=0.3)(RECORDING)
    finished = nnetbuild.Transcriber(work)(RECORDING)
    assert abs(len(words) - len(finished)) < 0.2 * len(finished)


@pytest.mark.parametrize("command", ["align", "decode", "transcribe"])
def test_no_command_ignores_online_cmvn(command, work, data, tmp_path):
    (work / "model/online_cmvn").touch()
    arguments = command_line(command, work / "model/final.mdl", work, data, tmp_path / "out")
    assert "global_cmvn.stats: cannot be read" in refused(command, *arguments)
    assert not (tmp_path / "out").exists()


def test_aligning_with_one_model_never_replaces_another(work, data):
    before = (work / "train/final.mdl").read_bytes()
    run_ok("align", *command_line("align", work / "train/final.mdl", work, data, work / "train"))
    arguments = command_line("align", work / "train/checkpoints/last", work, data, work / "train")
    assert "another model's directory" in refused("align", *arguments)
    assert (work / "train/final.mdl").read_bytes() == before
