"""Training with cross-entropy: learning, resuming, diverging, and checking the data."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import nnetbuild
from nnetbuild.io.atomic import owned_directory
from nnetbuild.train.checkpoints import read_checkpoint
from nnetbuild.train.feeding import prefetched
from nnetbuild.train.priors import estimate_priors
from tests.support.commands import refused, run, run_ok
from tests.support.files import json_lines
from tests.support.toy_task import ToyTask


def test_training_learns_and_counts(task):
    run_ok(*task.command("--epochs=3", "--learning-rate=0.01", "--keep-checkpoints=2"))
    held_out = (task.dir / "valid_uttlist").read_text().split()
    frames = sum(len(labels) for key, labels in task.labels.items() if key not in held_out)
    facts = json.loads(run_ok("info", task.dir / "checkpoints/last", "--json").out)
    step = facts["step"]
    assert (facts["epoch"], facts["frames"]) == (3, 3 * frames)
    assert (facts["workers"], facts["accumulation"], facts["effective_batch"]) == (1, 1, 8)
    names = [f"epoch{n:03d}-step{step * n // 3:07d}.safetensors" for n in (2, 3)]
    assert sorted(os.listdir(task.dir / "checkpoints")) == ["best", *names, "last"]
    assert os.readlink(task.dir / "checkpoints/last") == names[1]

    log = json_lines(task.dir / "log.jsonl")
    assert (log[-1]["event"], log[-1]["step"]) == ("final", step)
    assert log[-1]["accuracy"] > 0.7
    assert set(log[0]["max_change"]) == {"conv", "hidden", "final"}
    last_interval = [line for line in log if line["event"] == "train"][-1]
    assert last_interval["learning_rate"] == pytest.approx(1e-3)

    model = nnetbuild.load(task.dir / "final.mdl")
    assert model.provenance == {"epoch": 3, "step": step}
    pdfs = task.transitions.pdf_of[np.concatenate(list(task.labels.values()))]
    np.testing.assert_allclose(model.priors, np.bincount(pdfs) / len(pdfs), rtol=1e-5)
    assert not np.allclose(model.transitions.log_probs, task.transitions.log_probs)


def test_the_final_model_is_the_mean_of_the_last(task):
    options = "--epochs=1", "--checkpoint-steps=1", "--keep-checkpoints=99", "--held-out-fraction=0"
    run_ok(*task.command(*options, "--average-fraction=0.25"))
    files = sorted((task.dir / "checkpoints").glob("epoch*"))
    count = read_checkpoint(files[-1]).state["average"]["count"]
    assert count == pytest.approx(len(files) / 4, abs=1)
    weights = [nnetbuild.load(f).components["final"].weight.detach() for f in files[-count:]]
    final = nnetbuild.load(task.dir / "final.mdl").components["final"].weight.detach()
    np.testing.assert_allclose(final, np.mean([w.numpy() for w in weights], axis=0), atol=1e-6)


def test_an_unseen_pdf_cannot_outscore_the_others():
    priors = estimate_priors(np.array([5000, 5000, 0]), np.array([0.4, 0.59, 0.01]))
    np.testing.assert_allclose(priors, [0.495, 0.495, 0.0099], atol=1e-3)


@pytest.mark.slow
def test_sigkill_resumes_to_the_same_bytes(tmp_path):
    task = ToyTask(tmp_path, utterances=300)
    options = "--epochs=2", "--checkpoint-steps=7", "--momentum=0.5", "--average-fraction=0.9"
    options += ("--time-mask=2", "--log-steps=3")
    run_ok(*task.command(*options, directory=tmp_path / "whole"))
    command = [sys.executable, "-m", "nnetbuild", *task.command(*options)]
    for step in (14, 49):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while (
                not any(task.dir.glob(f"checkpoints/*step{step:07d}*s")) and process.poll() is None
            ):
                time.sleep(0.002)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert not (task.dir / "final.mdl").exists()
    assert "resuming from" in run_ok(*task.command(*options)).err
    for name in ("final.mdl", "log.jsonl", "checkpoints/last"):
        assert (task.dir / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_running_again_changes_nothing_and_more_epochs_go_on(task):
    run_ok(*task.command("--epochs=1"))
    first = [(task.dir / name).read_bytes() for name in ("final.mdl", "log.jsonl")]
    run_ok(*task.command("--epochs=1"))
    assert [(task.dir / name).read_bytes() for name in ("final.mdl", "log.jsonl")] == first
    assert "epochs changes from 1 to 2" in run_ok(*task.command("--epochs=2")).err
    assert nnetbuild.load(task.dir / "final.mdl").provenance["epoch"] == 2
    assert "already past" in refused(*task.command("--epochs=1"))
    assert "different seed" in refused(*task.command("--epochs=3", "--seed=1"))
    task.features["u000"] += 1
    task.write()
    assert "different data" in refused(*task.command("--epochs=3"))


def test_a_huge_learning_rate_survives_with_max_change(task):
    run_ok(*task.command("--learning-rate=1e6", "--epochs=2"))
    assert all(p.isfinite().all() for p in nnetbuild.load(task.dir / "final.mdl").parameters())
    assert json_lines(task.dir / "log.jsonl")[0]["max_change"]["final"] == 1


@pytest.mark.parametrize("with_batch_norm", [True, False])
@pytest.mark.parametrize("natural_gradient", [True, False])
def test_a_huge_learning_rate_stops_without_max_change(with_batch_norm, natural_gradient, task):
    if not with_batch_norm:
        task.net.write_text(task.net.read_text().replace("BatchNormC", "RectifiedLinearC"))
    unlimited = "--max-param-change=0", "--component-max-change=false", "--checkpoint-steps=1"
    unlimited += (f"--natural-gradient={natural_gradient}",)
    result = run(*task.command("--learning-rate=1e6", *unlimited))
    assert result.status == 1
    assert "first component that went wrong is 'conv'. Lower the learning rate" in result.err
    assert not (task.dir / "final.mdl").exists()
    last = nnetbuild.load(task.dir / "checkpoints/last")
    assert max(p.abs().max() for p in last.parameters()) < 10
    run_ok(*task.command("--learning-rate=0.001", "--epochs=1"))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda t: t.features.update(u007=t.features["u007"][:, :7]), ["u007", "7", "takes 8"]),
        (lambda t: t.features.update(u007=t.features["u007"][1:]), ["u007", "frames", "alignment"]),
        (lambda t: t.features["u039"].put(3, np.nan), ["u039", "NaN"]),
        (lambda t: t.labels["u007"].put(3, 999), ["u007", "999"]),
        (lambda t: t.labels["u007"].put(3, 0), ["u007", "label 0"]),
        (lambda t: setattr(t, "labels", {"other": np.ones(3, int)}), ["no utterance"]),
        (
            lambda t: t.net.write_text(t.net.read_text().replace("$num_targets", "9")),
            ["9", "8 pdfs"],
        ),
        (lambda t: t.net.write_text(t.net.read_text().replace("LogSoft", "Soft")), ["LogSoftmax"]),
    ],
)
def test_data_is_checked_before_the_first_step(spoil, words, task):
    spoil(task)
    task.write()
    message = refused(*task.command())
    assert all(word in message for word in words), message
    assert not (task.dir / "checkpoints").exists()


def test_settings_come_from_yaml_and_then_from_flags(task, tmp_path):
    config = tmp_path / "train.yaml"
    config.write_text("epochs: 9\nlearning-rate: 1e-3\nnatural_gradient: no\n")
    run_ok(*task.command("--config", config, "--epochs=1"))
    stored = read_checkpoint(task.dir / "checkpoints/last").settings
    assert stored["epochs"] == 1
    assert stored["learning_rate"] == 1e-3
    assert stored["natural_gradient"] is False
    config.write_text("epochs: 9\nmomentun: 0.5\n")
    message = refused(*task.command("--config", config))
    assert message == f"{config}:2: unknown key 'momentun'; did you mean 'momentum'?\n"


def test_a_model_is_fine_tuned_with_its_own_normalization(task, tmp_path):
    run_ok(*task.command("--epochs=2", "--norm-vars", "--learning-rate=0.01"))
    task.net = task.dir / "final.mdl"
    assert "overwrite" in refused(*task.command())
    run_ok(*task.command("--epochs=1", "--learning-rate=1e-6", directory=tmp_path / "tuned"))
    assert (tmp_path / "tuned/cmvn_opts").read_text() == "--norm-means=true --norm-vars=true\n"
    assert json_lines(tmp_path / "tuned/log.jsonl")[-1]["accuracy"] > 0.6

    task.net = task.dir / "checkpoints/best"
    assert "starting model" in refused(*task.command(directory=tmp_path / "tuned"))
    run_ok(*task.command("--epochs=1", directory=tmp_path / "other"))
    assert "--norm-vars=true" in (tmp_path / "other/cmvn_opts").read_text()


def test_a_second_run_is_refused(task):
    with owned_directory(task.dir):
        assert "another run" in refused(*task.command())


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-100],
        lambda data: data[:-9000] + bytes(1000) + data[-8000:],
        lambda data: data.replace(b'position\\": 0', b'position\\": 5'),
        lambda data: data.replace(b'"sha256"', b'"sha257"'),
    ],
    ids=["cut", "zeroed", "in the header", "in the checksum's name"],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, task):
    run_ok(*task.command("--epochs=2"))
    expected = (task.dir / "final.mdl").read_bytes()
    (task.dir / "final.mdl").unlink()
    last = (task.dir / "checkpoints/last").resolve()
    last.write_bytes(damage(last.read_bytes()))
    assert "damaged" in refused("info", last)
    log = run_ok(*task.command("--epochs=2")).err
    assert f"{last.name}.damaged: " in log
    assert "resuming from epoch 1," in log
    assert (task.dir / "final.mdl").read_bytes() == expected


def test_with_no_whole_checkpoint_none_is_touched(task):
    run_ok(*task.command("--epochs=1"))
    files = sorted(task.dir.glob("checkpoints/epoch*"))
    for file in files:
        file.write_bytes(file.read_bytes()[:-100])
    assert f"{files[-1].name}: " in refused(*task.command("--epochs=2"))
    assert sorted(task.dir.glob("checkpoints/epoch*")) == files


def test_bf16_learns_as_float32_does(task, tmp_path):
    objectives = []
    for precision in ("float32", "bf16"):
        run_ok(*task.command(f"--precision={precision}", directory=tmp_path / precision))
        objectives.append(json_lines(tmp_path / precision / "log.jsonl")[-1]["objective"])
    assert 0 < abs(objectives[0] - objectives[1]) < 0.05
    assert "needs a CUDA device" in refused(*task.command("--precision=tf32"))


def test_prefetching_keeps_the_order_and_the_errors():
    items = prefetched(1 / n for n in (4, 2, 0))
    assert [next(items), next(items)] == [0.25, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(items)
