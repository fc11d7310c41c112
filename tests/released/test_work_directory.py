"""A work directory that the first release finished must not be redone.

Commit 2c35441 made fixtures/lfmmi_work_v1 in /data, with `nnetbuild run recipe.yaml --dir exp`.
All nine stages ran: LF-MMI with a tree, on speech at two speeds. transcript.txt is what its
`transcribe` printed for the corpus's one recording. Never regenerate these.
"""

import json
import shutil

import pytest
import torch

import nnetbuild
from tests.support.commands import run_ok, stages_in
from tests.support.paths import FIXTURES

STAGES = json.loads((FIXTURES / "interface_v1.json").read_text())["stages"]


@pytest.fixture
def work(tmp_path):
    return shutil.copytree(FIXTURES / "lfmmi_work_v1", tmp_path / "moved", symlinks=True) / "exp"


def run_recipe(work, *options):
    return run_ok("run", work.parent / "recipe.yaml", "--dir", work, *options).err


def files_of_stages(work):
    return {path: path.read_bytes() for path in work.glob("[!.]*/**/*") if path.is_file()}


def test_a_rerun_skips_every_stage(work):
    files = files_of_stages(work)
    results = json.loads((work / "results.json").read_text())
    log = run_recipe(work)
    for name, number in STAGES.items():
        assert f"stage {number} ({name}): unchanged, skipped" in log
    assert stages_in(log) == []
    assert files_of_stages(work) == files
    assert json.loads((work / "results.json").read_text()).items() >= results.items()


def test_stage_5_is_training(work):
    log = run_recipe(work, "--stage", "5", "--force", "--set=train.epochs=1")
    assert stages_in(log) == ["train", "graph", "model", "decode"]
    assert "out of date" not in log


def test_the_checkpoint_resumes_to_the_old_model(work):
    train = work / "train"
    expected = nnetbuild.load(train / "final.mdl")
    (train / "final.mdl").unlink()
    (train / "checkpoints/last").resolve().unlink()
    log = run_recipe(work, "--stop-stage=5")
    assert stages_in(log) == ["train"]
    assert "resuming from epoch 19, step 133" in log
    resumed = nnetbuild.load(train / "final.mdl")
    assert resumed.provenance == expected.provenance
    # Processors round differently, so the bytes may differ.
    for name, parameter in resumed.named_parameters():
        torch.testing.assert_close(parameter, expected.get_parameter(name), atol=1e-4, rtol=0)


def test_the_model_transcribes_to_the_old_words(work):
    recording = work.parent / "corpus/train/synth_anika.opus"
    words = (work.parent / "transcript.txt").read_text().split()
    assert run_ok("transcribe", work, recording, "--threads=1").out.split() == words
    transcriber = nnetbuild.Transcriber(work / "model", device="cpu")
    assert [word.word for word in transcriber(recording)] == words


def test_decoding_again_gives_the_old_hypotheses(work):
    paths = work / "decode/text", work / "decode/held_out/text"
    hypotheses = [path.read_text() for path in paths]
    assert stages_in(run_recipe(work, "--stage=8", "--force")) == ["decode"]
    assert [path.read_text() for path in paths] == hypotheses
