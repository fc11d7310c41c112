"""The Mini LibriSpeech recipe, on a small sample in that corpus's layout."""

import json
import multiprocessing
import os
import signal
import tarfile
from pathlib import Path

import pytest

from nnetbuild.data.corpus import read_transcripts
from tests.support.commands import run, run_ok, script, stages_in
from tests.support.librispeech import UNLISTED_WORD, write_language, write_part
from tests.support.paths import DEMO, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("mini_librispeech")]

RECIPE = ROOT / "conf/mini_librispeech/cnn_tdnnf.yaml"
QUICK = [
    f"--set={setting}"
    for setting in (
        "perturb.speeds=1",
        "gmm.iterations=6",
        "gmm.leaves=100",
        "tree.leaves=60",
        "train.epochs=2",
        "train.minibatch_size=4",
        "device=cpu",
    )
]
FOLDERS = ("features", "lang", "gmm", "ali", "lang_estimated", "tree", "train", "graph", "model")
DECODES = ("decode", "decode_rescored")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder in which the script has downloaded the sample from a mirror, and run to the end."""
    folder = tmp_path_factory.mktemp("mini_librispeech")
    audio, language = folder / "mirror/31", folder / "mirror/11"
    audio.mkdir(parents=True)
    language.mkdir()
    for part, source, count in [("train-clean-5", "train", 48), ("dev-clean-2", "test", 4)]:
        write_part(folder / "source" / part, DEMO / "corpus" / source, count)
        with tarfile.open(audio / f"{part}.tar.gz", "w:gz") as archive:
            archive.add(folder / "source" / part, f"LibriSpeech/{part}")
    names = ("librispeech-lexicon.txt", "3-gram.pruned.3e-7.arpa.gz", "3-gram.arpa.gz")
    write_language(*(language / name for name in names))

    result = script("mini_librispeech/run.sh", f"--url=file://{folder}/mirror", *QUICK, cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder


def test_the_recipe_keeps_every_utterance_and_rescores(project):
    work = project / "exp/mini_librispeech"
    transcripts = read_transcripts(work / "features/text")
    assert any(UNLISTED_WORD in words for words in transcripts.values())
    assert (work / "ali/failed.txt").read_text() == (work / "train/skipped.txt").read_text() == ""
    for name in DECODES:
        assert next(iter(read_transcripts(work / name / "text"))) == "synth_alicia-1-00"
        assert "<UNK>" not in (work / name / "text").read_text()
    results = json.loads((work / "results.json").read_text())
    assert results["rescored"]["first_pass"]["errors"] == results["errors"]


def test_the_script_names_what_a_corpus_lacks(project, tmp_path):
    result = script("mini_librispeech/run.sh", "--corpus", project / "source", cwd=tmp_path)
    assert result.returncode == 2
    assert "there is no LibriSpeech/train-clean-5" in result.stderr
    failed = script("mini_librispeech/run.sh", f"--url=file://{tmp_path}/none", cwd=tmp_path)
    assert failed.returncode == 1
    assert os.listdir(tmp_path / "downloads/mini_librispeech") == ["LibriSpeech"]


def run_until_killed(command, folder, survived):
    """Run a command, and die just before it puts a file in `folder`, once so many are there."""
    put_in_place = Path.replace
    placed = []

    def replace_or_die(path, target):
        if Path(target).is_relative_to(folder):
            placed.append(target)
            if len(placed) > survived:
                os.kill(os.getpid(), signal.SIGKILL)
        return put_in_place(path, target)

    Path.replace = replace_or_die
    run(*command)


@pytest.mark.before_release
def test_a_run_that_is_killed_in_every_stage_ends_as_one_that_is_not(project, tmp_path):
    whole, work = project / "exp/mini_librispeech", tmp_path.resolve()
    (work / "corpus").symlink_to(whole / "corpus")
    command = ("run", RECIPE, "--dir", work, *QUICK)
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["nnetbuild.recipe.running", __name__])
    for name in (*FOLDERS, *DECODES):
        # In training, it dies between two checkpoints.
        folder, survived = ("train/checkpoints", 4) if name == "train" else (name, 1)
        process = processes.Process(
            target=run_until_killed, args=(command, work / folder, survived)
        )
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL, name

    assert stages_in(run_ok(*command).err) == ["rescore"]
    for name in ("model/final.mdl", "model/graph/HCLG.fst", "decode_rescored/text"):
        assert (work / name).read_bytes() == (whole / name).read_bytes(), name
