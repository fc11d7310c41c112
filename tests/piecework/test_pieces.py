"""Work that is kept in pieces: what a rerun takes over, and what it must not."""

import os
import shutil

import numpy as np
import pytest

from nnetbuild.arrays import Array
from nnetbuild.data.utterances import Utterance
from nnetbuild.errors import InputError
from nnetbuild.io.streams import read_bytes
from nnetbuild.io.text import Place
from nnetbuild.parallel.team import ALONE
from nnetbuild.piecework.kept import keeping_work
from nnetbuild.piecework.sharing import Task, any_workers, results_of
from tests.support.shards import flipped

UTTERANCES = [Utterance(f"u{number}", "s", Place("list", number)) for number in range(6)]


class Job:
    """Gives each utterance the bytes of a file of its own, and of one that all have in common."""

    def __init__(self, folder):
        self.folder = folder
        self.out = folder / "new/out"
        for name in ("common", *(utterance.id for utterance in UTTERANCES)):
            (folder / name).write_text(name)

    def run(self, settings=None, stop_at=None, error=KeyboardInterrupt, team=ALONE):
        self.computed = []

        def compute(utterance):
            if utterance.id == stop_at:
                raise error
            self.computed.append(utterance.id)
            return np.frombuffer(common + read_bytes(self.folder / utterance.id), np.uint8)

        with keeping_work(self.out, settings) as kept:
            common = read_bytes(self.folder / "common")
            task = Task(name="job", make_function=any_workers(compute), result_type=Array)
            return [row.tobytes().decode() for row in results_of(task, UTTERANCES, team, kept)]

    def change(self, name):
        (self.folder / name).write_text("!")
        os.utime(self.folder / name, (1, 1))


@pytest.fixture
def stopped(tmp_path):
    job = Job(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        job.run(stop_at="u4")
    return job


def test_a_rerun_does_only_what_is_left_and_then_keeps_nothing(stopped):
    stopped.change("u5")
    assert stopped.run() == [*(f"commonu{number}" for number in range(5)), "common!"]
    assert stopped.computed == ["u4", "u5"]
    assert not list(stopped.out.iterdir())


def test_other_workers_find_the_same_pieces(stopped):
    assert len(stopped.run(stop_at="u3", team=ALONE.on_cores(2))) == 6


@pytest.mark.parametrize("change", ["settings", "common", "u1", "damage", "cut"])
def test_no_piece_outlives_a_change(change, stopped):
    piece = min(stopped.out.glob(".pieces/*.zip"))
    if change == "damage":
        piece.write_bytes(flipped(piece.read_bytes(), 35))
    elif change == "cut":
        piece.write_bytes(piece.read_bytes()[:-9])
    elif change != "settings":
        stopped.change(change)
    results = stopped.run(settings=change if change == "settings" else None)
    assert len(stopped.computed) == 6
    shutil.rmtree(stopped.out)
    assert results == stopped.run()


def test_an_early_mistake_leaves_nothing_but_costs_no_earlier_run_its_work(tmp_path):
    job = Job(tmp_path)
    with pytest.raises(InputError):
        job.run(stop_at="u4", error=InputError("bad"))
    assert not (tmp_path / "new").exists()
    with pytest.raises(KeyboardInterrupt):
        job.run(stop_at="u2")
    with pytest.raises(InputError):
        job.run(stop_at="u4", error=InputError("bad"))
    job.run()
    assert job.computed == ["u4", "u5"]


def test_a_step_is_made_again_if_its_output_or_an_earlier_step_changes(tmp_path):
    made = []

    def fill(folder):
        made.append(folder.name)
        folder.mkdir(exist_ok=True)
        (folder / "file").write_text("")

    def run(first_setting):
        made.clear()
        with pytest.raises(KeyboardInterrupt), keeping_work(tmp_path) as kept:  # noqa: PT012
            kept.folder(tmp_path / "first", first_setting, None, fill)
            kept.folder(tmp_path / "second", None, None, fill)
            raise KeyboardInterrupt
        return made

    assert run(1) == ["first", "second"]
    assert run(1) == []
    (tmp_path / "second/file").unlink()
    assert run(1) == ["second"]
    (tmp_path / "first/file").unlink()
    assert run(1) == ["first", "second"]
    assert run(2) == ["first", "second"]


def test_a_second_run_in_the_directory_is_refused(tmp_path):
    with keeping_work(tmp_path):
        with pytest.raises(InputError, match="another run"), keeping_work(tmp_path):
            pass
        assert (tmp_path / ".pieces").is_dir()
