"""`--no-pipes` holds for every name that could be a command, and a path never is one."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import nnetbuild
from nnetbuild.io.streams import commands_allowed
from nnetbuild.io.tables import read_table
from tests.support.commands import refused, run
from tests.support.files import write_matrices
from tests.support.paths import FIXTURES

DECODE = "decode --model work/model/final.mdl --graph graph --data data --dir out"
TRAIN = "train --net net.config --data data --ali ali --dir out --epochs 1 --threads 1"
RUN = "run recipe.yaml --dir out --stop-stage train"
COMPUTE = "compute work/model/final.mdl scp:data/feats.scp ark:out"
SHARD = "shard data out --num-shards 1"
IVECTORS = "--ivectors scp:data/ivectors.scp"
RECIPE_IVECTORS = (
    "--set train_ivectors.ivectors=scp:data/ivectors.scp "
    "--set test_ivectors.ivectors=scp:data/ivectors.scp"
)
PARTS = ("train", "test")
CASES = [
    *(("feats.scp", command) for command in (DECODE, TRAIN, RUN, COMPUTE, SHARD)),
    *(("cmvn.scp", command) for command in (DECODE, TRAIN, RUN, SHARD)),
    ("wav.scp", "features --data data --dir out"),
    ("wav.scp", "shard data out --num-shards 1 --audio"),
]


@pytest.fixture
def here(tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / "v1", tmp_path / "v1", symlinks=True)
    monkeypatch.chdir(folder)
    write_matrices(folder / "data/feats.ark", dict(read_table("ark:data/feats.ark")))
    return folder


def put_command_in(table):
    """Make the table's first entry a command, which leaves a mark if it is run."""
    first, *others = table.read_text().splitlines() if table.exists() else ["u000"]
    table.write_text("\n".join([f"{first.split()[0]} touch mark |", *others, ""]))


@pytest.mark.parametrize(("table", "command"), CASES)
def test_a_command_in_an_scp_runs_only_without_the_flag(table, command, here):
    put_command_in(here / "data" / table)
    assert "--no-pipes forbids" in refused(*command.split(), "--no-pipes")
    assert not (here / "mark").exists()
    shutil.rmtree(here / "out", ignore_errors=True)
    assert "--no-pipes" not in run(*command.split()).err
    assert (here / "mark").exists()


@pytest.mark.parametrize(
    "command",
    [
        f"{DECODE} {IVECTORS}",
        f"{TRAIN} {IVECTORS}",
        f"{COMPUTE} {IVECTORS}",
        f"{RUN} {RECIPE_IVECTORS}",
    ],
)
def test_a_table_of_ivectors_follows_the_flag(command, here):
    put_command_in(here / "data/ivectors.scp")
    assert "--no-pipes forbids" in refused(*command.split(), "--no-pipes")
    assert "has no input 'ivector'" in refused(*command.split())


def test_the_variable_does_the_same_and_the_flag_sets_none(here, monkeypatch):
    put_command_in(here / "data/feats.scp")
    refused(*COMPUTE.split(), "--no-pipes")
    assert "NNETBUILD_NO_PIPES" not in os.environ
    monkeypatch.setenv("NNETBUILD_NO_PIPES", "1")
    assert "--no-pipes forbids" in refused(*COMPUTE.split())
    assert not (here / "mark").exists()


@pytest.mark.parametrize(
    "command",
    [
        ["info", "touch mark |"],
        ["copy", "work/model/final.mdl", "| touch mark; cat >/dev/null"],
        ["copy", "work/model/final.mdl", "out", "--edits-config=touch mark |"],
        ["compute", "work/model/final.mdl", "ark:touch mark |", "ark:out"],
        ["compute", "work/model/final.mdl", "ark:data/feats.ark", "ark:| touch mark"],
        [*DECODE.split(), "--ivectors=ark:touch mark |"],
        [*DECODE.split(), "--model=touch mark |"],
        [*TRAIN.split(), "--net=touch mark |"],
        [*RUN.split(), *(f"--set={part}_ivectors.ivectors=ark:touch mark |" for part in PARTS)],
    ],
)
def test_any_other_command_runs_only_without_the_flag(command, here):
    assert "--no-pipes forbids" in refused(*command, "--no-pipes")
    assert not (here / "mark").exists()
    run(*command)
    assert (here / "mark").exists()


def test_the_ban_holds_in_threads_and_in_python(here, monkeypatch):
    with commands_allowed(False), ThreadPoolExecutor(1) as pool:
        assert "forbids" in str(pool.submit(nnetbuild.load, "touch mark |").exception())
    monkeypatch.setenv("NNETBUILD_NO_PIPES", "1")
    with pytest.raises(nnetbuild.InputError, match="forbids"):
        nnetbuild.load("touch mark |")
    assert not (here / "mark").exists()


def test_a_model_may_be_the_output_of_a_command(here):
    assert "%WER 0.00" in run(*DECODE.split(), "--model=cat work/model/final.mdl |").out


def test_a_path_is_never_a_command(here):
    shutil.copy("net.config", "n;touch mark |")
    assert run(*RUN.split(), "--set=net=n;touch mark |").status == 0
    folder = "|touch mark;"
    assert run(*DECODE.split(), "--nbest=2", "--lattices", f"--dir={folder}").status == 0
    assert (here / folder / "lat.1.gz").exists()
    shutil.copytree("ali", f"{folder}ali")
    assert run(*TRAIN.split(), f"--ali={folder}ali", "--dir=|touch mark |").status == 0
    assert nnetbuild.load(Path("work/model/final.mdl").rename("touch mark |")).priors is not None
    assert not (here / "mark").exists()
