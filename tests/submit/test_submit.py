"""What `submit` checks, copies and names before a back end gets the job."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from nnetbuild.recipe.settings import read_recipe
from nnetbuild.submit.snapshot import write_snapshot
from tests.support.commands import refused, run_ok
from tests.support.paths import DEMO


@pytest.mark.slow
def test_a_real_recipe_runs_from_its_snapshot(project):
    flags = ("--dir", "exp", "--stop-stage", "train", "--set", "train.epochs=1")
    project.job_names.append(run_ok("submit", "recipe.yaml", *flags).out.strip())
    config = Path("net.config").read_text()
    Path("net.config").write_text("nonsense")
    assert "stage 5 (train)" in run_ok("logs", "exp-1", "--follow").out
    Path("net.config").write_text(config)
    assert "(train): unchanged" in run_ok("run", "recipe.yaml", *flags).err


def test_a_snapshot_says_the_same_and_holds_no_data(project):
    source = project.folder / "$work \t é" / "conf"
    source.mkdir(parents=True)
    shutil.copy(DEMO / "recipe.yaml", source)
    (source / "net.config").write_text("component name=a type=FixedScaleComponent scales=../s.vec")
    (source.parent / "s.vec").write_text("[ 1 ]")
    overrides = ["note=null!", "train_ivectors.ivectors=ark:a", "test_ivectors.ivectors=ark:/$b"]
    recipe = read_recipe(source / "recipe.yaml", project.work, overrides)
    copy = read_recipe(write_snapshot(recipe, project.work), project.work)
    assert copy.train_ivectors.table == f"ark:{project.folder}/a"
    assert replace(copy, net=recipe.net, train_ivectors=recipe.train_ivectors) == recipe
    assert (copy.net.parent / "../s.vec").is_file()
    files = {path.name for path in project.work.rglob("*") if path.is_file()}
    assert files == {"recipe.yaml", "net.config", "s.vec"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set data.train=nowhere", "no such data directory"),
        ("--set net=recipe.yaml", "recipe.yaml:1"),
        ("--stage trian", "did you mean 'train'"),
        ("--stage decode", "has not been run"),
        ("--stage 4 --stop-stage 3", "comes before"),
        ("--name a/b", "cannot name a job"),
        ("--partition gpu", "--partition: the local back end cannot honour"),
        ("--time soon", "time must be like"),
        ("--memory lots", "memory must be like"),
        ("--backend slurm --nodes 2 --workers 3", "must divide"),
        ("--backend slurm --gpus 2 --workers 3", "one GPU"),
        ("--backend slurm --device gpu", "auto, cpu, cuda"),
        ("--cmd queue.pl", "only run.pl and slurm.pl"),
        ("--dir recipe.yaml", "cannot be used as a directory"),
    ],
)
def test_mistakes_are_found_before_queueing(flags, message, project, monkeypatch):
    monkeypatch.setenv("PATH", "")  # Should a check fail, no real cluster gets the job.
    assert message in refused("submit", "recipe.yaml", "--dir", "exp", *flags.split())
    assert not project.work.exists()


def test_missing_features_are_found_before_queueing(project):
    Path("data/feats.ark").unlink()
    assert "feats.scp:1: utterance 'u000'" in refused("submit", "recipe.yaml", "--dir", "exp")


def test_names_are_unique_until_a_job_is_deleted(project):
    assert [project.submit("0", "--wait").out for _ in range(2)] == ["exp-1\n", "exp-2\n"]
    assert "already a job" in project.submit("0", "--name", "exp-1").err
    assert "did you mean 'exp-1'" in refused("logs", "ex-1")
    shutil.rmtree(project.work)
    assert "there is no job" in refused("status", "exp-1")
    assert project.submit("0", "--wait").out == "exp-1\n"


@pytest.mark.parametrize("flags", [[], ["--no-pipes"]])
def test_no_pipes_travels_in_the_command(flags, project):
    assert project.submit("0", "--wait", *flags).status == 0
    assert project.worker(0)["arguments"][2:] == ["--dir", str(project.work), *flags]
