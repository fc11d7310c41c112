"""Several workers, accumulation, and what happens when a run is cut short."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import nnetbuild
from tests.support.commands import refused, run, run_ok
from tests.support.files import copy_part, json_lines
from tests.support.networks import TOY_CONFIG
from tests.support.paths import DEMO, FIXTURES
from tests.support.slurm import SLURM_GROUP, until
from tests.support.toy_task import ToyTask

PLAIN = (
    TOY_CONFIG.replace("type=BatchNormComponent dim=24 block-dim=3", "type=NoOpComponent dim=24")
    .replace("self-repair-scale=1e-05", "")
    .replace("dropout-proportion=0.1", "dropout-proportion=0")
)
COUNTS = ("epoch", "step", "frames")
STEP_OPTIONS = (
    "--natural-gradient=false",
    "--epochs=2",
    "--momentum=0.5",
    "--time-mask=3",
    "--max-param-change=0.1",
    "--held-out-fraction=0.075",
    "--log-steps=4",
)


@pytest.fixture
def task(tmp_path):
    return ToyTask(tmp_path)


def info(folder):
    return json.loads(run_ok("info", folder / "checkpoints/last", "--json").out)


def counts(folder):
    """Return a run's epochs, steps and frames, as its files' names, log and `info` give them."""
    names = sorted(file.name for file in folder.glob("checkpoints/epoch*"))
    lines = [[line[key] for key in COUNTS] for line in json_lines(folder / "log.jsonl")]
    facts = info(folder)
    return names, lines, [facts[key] for key in (*COUNTS, "effective_batch")]


def total_frames(task, folder):
    held_out = (folder / "valid_uttlist").read_text().split()
    return sum(len(rows) for key, rows in task.features.items() if key not in held_out)


def start(*arguments, launcher=()):
    command = [sys.executable, *launcher, "-m", "nnetbuild", *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("options", "workers", "accumulation"),
    [
        (["--minibatch-size=6", "--accumulation=2"], 1, 2),
        pytest.param(["--minibatch-size=6", "--workers=2"], 2, 1, marks=pytest.mark.slow),
        (["--minibatch-size=3", "--workers=2", "--accumulation=2"], 2, 2),
    ],
)
def test_a_divided_step_equals_a_whole_one(options, workers, accumulation, task, tmp_path):
    task.net.write_text(PLAIN)
    run_ok(*task.command(*STEP_OPTIONS, "--minibatch-size=12", directory=tmp_path / "whole"))
    run_ok(*task.command(*STEP_OPTIONS, *options))
    whole = nnetbuild.load(tmp_path / "whole/final.mdl")
    divided = nnetbuild.load(task.dir / "final.mdl")
    torch.testing.assert_close(divided.state_dict(), whole.state_dict(), atol=1e-5, rtol=1e-4)
    assert counts(task.dir) == counts(tmp_path / "whole")
    assert info(task.dir).items() >= {"workers": workers, "accumulation": accumulation}.items()
    assert info(task.dir)["frames"] == 2 * total_frames(task, task.dir)
    assert any(line.get("global_max_change") for line in json_lines(task.dir / "log.jsonl"))


@pytest.mark.slow
def test_a_worker_may_have_nothing_to_do(tmp_path):
    task = ToyTask(tmp_path, utterances=1)
    task.net.write_text(PLAIN)
    options = "--chunk-width=100", "--natural-gradient=false", "--epochs=2"
    run_ok(*task.command(*options, directory=tmp_path / "alone"))
    run_ok(*task.command(*options, "--workers=2"))
    assert (task.dir / "final.mdl").read_bytes() == (tmp_path / "alone/final.mdl").read_bytes()


@pytest.mark.slow
def test_models_averaged_under_torchrun_learn(task):
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
    launcher += "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    process = start(*task.command("--averaging-period=3", "--epochs=6"), launcher=launcher)
    log = process.communicate(timeout=200)[1]
    assert process.returncode == 0, log
    assert json_lines(task.dir / "log.jsonl")[-1]["accuracy"] > 0.6
    assert info(task.dir)["workers"] == 2


def workers_of(process):
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    return sorted(int(pid) for task in tasks for pid in (task / "children").read_text().split())


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True])
def test_a_run_that_is_cut_short_goes_on_with_other_workers(killed, task):
    options = "--epochs=12", "--checkpoint-steps=5", "--minibatch-size=4"
    process = start(*task.command(*options, "--workers=2"))
    until(lambda: len(list(task.dir.glob("checkpoints/epoch*"))) > 1, 200)
    os.kill(workers_of(process)[1], signal.SIGKILL if killed else signal.SIGTERM)
    log = process.communicate(timeout=60)[1]
    assert process.returncode == (137 if killed else 75), log
    assert "Traceback" not in log
    step = info(task.dir)["step"]
    assert killed or f"step {step}, with a checkpoint" in log
    assert f"step {step}," in run_ok(*task.command(*options, "--accumulation=7")).err
    facts = info(task.dir)
    assert (facts["epoch"], facts["workers"], facts["effective_batch"]) == (12, 1, 28)
    assert facts["frames"] == 12 * total_frames(task, task.dir)


def test_a_full_disk_costs_no_earlier_checkpoint(task, tmp_path, monkeypatch):
    run_ok(*task.command("--epochs=3", directory=tmp_path / "whole"))

    def fsync(descriptor):
        if "epoch002" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        result = run(*task.command("--epochs=3"))
    assert result.status == 1
    assert re.search("epoch002.*: No space left", result.err)
    assert not list(task.dir.glob("checkpoints/.*"))
    assert "resuming from epoch 1" in run_ok(*task.command("--epochs=3")).err
    assert (task.dir / "final.mdl").read_bytes() == (tmp_path / "whole/final.mdl").read_bytes()


@pytest.mark.slow
def test_a_mistake_that_another_worker_meets_is_the_users(task, capfd):
    task.features["u001"] = task.features["u001"][:-1]
    task.write()
    assert "exited with 2" in refused(*task.command("--workers=2"))
    assert "utterance 'u001' has" in capfd.readouterr().err


@pytest.fixture
def queue(slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return slurm


def submit(recipe, work, *settings):
    flags = "--backend=slurm", "--workers=2", "--threads=1", *(f"--set={s}" for s in settings)
    return run_ok("submit", recipe, "--dir", work, *flags).out.split()[-1]


@pytest.mark.slow
@SLURM_GROUP
def test_two_experiments_on_slurm_need_only_the_store(queue, store, tmp_path):
    corpus = tmp_path / "local"
    sides = f"--lexicon={DEMO}/corpus/lexicon.txt", f"--lm={DEMO}/corpus/lm.arpa"
    for name, every in (("train", 5), ("test", 4)):
        copy_part(DEMO / "corpus" / name, corpus / name, slice(None, None, every))
        run_ok("shard", corpus / name, corpus / f"{name}.shards", "--num-shards=3", *sides)
        run_ok("upload", corpus / f"{name}.shards", f"{store.url}/{name}")
    shutil.rmtree(corpus)
    url = store.url
    data = [f"data.train={url}/train", f"data.test={url}/test", f"data.lm={url}/train/lm.arpa"]
    data += [f"data.lexicon={url}/train/lexicon.txt", "perturb.speeds=1", "gmm.iterations=6"]
    data += ["train.minibatch_size=4"]
    experiments = {
        "first": ["train.epochs=3"],
        "second": ["train.epochs=1", "train.accumulation=2"],
    }
    jobs = {
        name: submit(DEMO / "recipe.yaml", tmp_path / name, *data, *changes)
        for name, changes in experiments.items()
    }
    for name, job in jobs.items():
        log = run_ok("logs", job, "--follow").out
        assert "worker 1: epoch 1" in log
        assert "%WER" in log
        assert info(tmp_path / name / "train")["workers"] == 2

    # One process gives the same features, alignments and words.
    first = tmp_path / "first"
    alone = tmp_path / "alone"
    settings = (f"--set={setting}" for setting in data)
    run_ok(
        "run", DEMO / "recipe.yaml", "--dir", alone, *settings, "--stop-stage=align", "--threads=1"
    )
    for name in ("features/feats.ark", "ali/ali.1.gz"):
        assert (alone / name).read_bytes() == (first / name).read_bytes()
    paths = f"--model={first}/model/final.mdl", f"--graph={first}/model/graph", f"--dir={alone}/out"
    assert float(run_ok("decode", *paths, f"--data={url}/test").out.split()[1]) < 25
    assert (alone / "out/text").read_text() == (first / "decode/text").read_text()


@pytest.mark.slow
@SLURM_GROUP
def test_scancel_loses_no_step(queue, tmp_path):
    project = shutil.copytree(
        FIXTURES / "v1", tmp_path / "p", ignore=shutil.ignore_patterns("work")
    )
    job = submit(project / "recipe.yaml", tmp_path / "exp", "train.epochs=10000")
    until(lambda: len(list(tmp_path.glob("exp/train/checkpoints/epoch*"))) > 1, 200)
    queue("scancel", "--user=root")
    log = run("logs", job, "--follow").out
    assert f"step {info(tmp_path / 'exp/train')['step']}, with a checkpoint" in log
    assert json.loads(run_ok("status", job, "--json").out)["state"] == "cancelled"
