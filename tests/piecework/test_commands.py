"""Commands and recipes that are interrupted, and run again."""

import os
import shutil

import pytest

from nnetbuild.piecework import sharing
from nnetbuild.train.loop import Trainer
from tests.support.commands import refused, run, run_ok
from tests.support.files import copy_part
from tests.support.paths import DEMO
from tests.support.shards import audio_data, files_in
from tests.support.toy_task import ToyTask

pytestmark = pytest.mark.xdist_group("demo")


def interrupted(owner, name, calls, *arguments):
    """Run a command, as if Ctrl-C came after so many calls of a function."""
    function = getattr(owner, name)
    counter = iter(range(calls))

    def counted(*args):
        if next(counter, None) is None:
            raise KeyboardInterrupt
        return function(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, counted)
        assert run(*arguments).status == 130


@pytest.mark.parametrize(
    ("command", "calls", "task"),
    [
        ("features --data {data} --speeds 0.9,1 --compress true", 5, "features"),
        ("align --data {data} --model {work}/gmm --lang {work}/lang", 5, "features"),
        ("align --data {data} --model {work}/gmm --lang {work}/lang", 35, "aligning"),
        ("decode --data {data} --model {work}/model --lattices true", 31, "decoding"),
    ],
)
def test_a_command_goes_on_to_the_same_files(command, calls, task, demo_work, tmp_path):
    data = copy_part(DEMO / "corpus/test", tmp_path / "data", slice(30))
    out = tmp_path / "out"
    words = [word.format(data=data, work=demo_work) for word in command.split()]
    arguments = *words, f"--dir={out}", "--threads=1"
    run_ok(*arguments)
    whole = files_in(out)
    shutil.rmtree(out)
    interrupted(sharing, "_write_piece", calls, *arguments)
    assert f"{task}: {calls % 30} of " in run_ok(*arguments).err
    assert files_in(out) == whole


def test_a_recipe_keeps_a_stages_pieces_unless_it_is_forced(tmp_path):
    data = audio_data(tmp_path / "data")
    arguments = "run", DEMO / "recipe.yaml", f"--dir={tmp_path}/work", f"--set=data.train={data}"
    arguments += "--stop-stage=features", "--threads=1"
    interrupted(sharing, "_write_piece", 5, *arguments)
    assert "features: 5 of 12 pieces" in run_ok(*arguments).err
    interrupted(sharing, "_write_piece", 5, *arguments, "--force")
    assert "pieces" not in run_ok(*arguments, "--force").err


def test_resumed_training_checks_the_data_again_only_if_it_has_changed(tmp_path, monkeypatch):
    task = ToyTask(tmp_path)
    command = task.command("--epochs=2", "--checkpoint-steps=3")
    run_ok(*task.command("--epochs=2", directory=tmp_path / "whole"))
    interrupted(Trainer, "_take_step", 4, *command)
    task.net.write_text(f"{task.net.read_text()}# A comment.\n")
    with monkeypatch.context() as patch:
        patch.delattr(sharing, "_write_piece")
        interrupted(Trainer, "_take_step", 4, *command, "--log-steps=2")

    task.features["u003"][0, 0] += 1
    task.write()
    os.utime(task.data / "feats.scp", (1, 1))
    assert "cannot resume with a different data" in refused(*command)
    ToyTask(tmp_path)
    run_ok(*command)
    assert (task.dir / "final.mdl").read_bytes() == (tmp_path / "whole/final.mdl").read_bytes()
    assert not (task.dir / ".pieces").exists()


def test_resumed_lfmmi_builds_no_tree_and_no_numerator_again(demo_work, tmp_path, monkeypatch):
    data = copy_part(demo_work / "features", tmp_path / "data", slice(30))
    net = tmp_path / "net.xconfig"
    net.write_text(
        "input name=input dim=$feat_dim\n"
        "output-layer name=output dim=$num_targets include-log-softmax=false\n"
    )
    command = "train", "--objective=lfmmi", f"--net={net}", f"--data={data}", "--threads=1"
    command += f"--ali={demo_work}/ali", f"--lang={demo_work}/lang", f"--dir={tmp_path}/out"
    command += "--epochs=2", "--device=cpu"
    interrupted(Trainer, "_take_step", 2, *command)
    monkeypatch.delattr(sharing, "_write_piece")
    assert "resuming from epoch 1" in run_ok(*command).err
