"""Whatever a stage reads is among its inputs, whether or not it declares that."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from nnetbuild.io.reads import is_present
from nnetbuild.io.tables import read_table
from nnetbuild.io.text import read_text
from nnetbuild.recipe.runner import Runner, Stage
from tests.support.commands import run_ok, stages_in
from tests.support.files import write_matrices
from tests.support.paths import FIXTURES


class Project:
    """One stage that declares `data/list`, and also reads whatever `act` does."""

    def __init__(self, root):
        self.root = root
        self.side = root / "side/file"
        self.act = lambda: read_text(self.side)

    def runs(self):
        """Bring the stage up to date, and return whether that took running it."""
        calls = []

        def run():
            calls.append(None)
            (self.root / "work/out").mkdir(exist_ok=True)
            self.act()

        stage = Stage(
            name="only",
            output="out",
            run=run,
            settings=None,
            inputs=lambda: [self.root / "data/list"],
            resumes=True,
        )
        Runner([stage], self.root / "work", summary=self.root / "results").run(range(1))
        return bool(calls)


@pytest.fixture
def project(tmp_path):
    for name in ("data/list", "side/file"):
        (tmp_path / "project" / name).parent.mkdir(parents=True)
        (tmp_path / "project" / name).write_text("one")
    return Project(tmp_path / "project")


def test_its_contents_count_and_not_its_time(project):
    assert project.runs()
    os.utime(project.side, (1, 1))
    assert not project.runs()
    project.side.write_text("two")
    os.utime(project.side, (1, 1))
    assert project.runs()
    project.side.write_text("one")
    assert not project.runs()  # The first result comes back.


def test_a_thread_counts(project):
    project.act = lambda: ThreadPoolExecutor(1).submit(read_text, project.side).result()
    assert project.runs()
    project.side.write_text("two")
    assert project.runs()


def test_a_file_that_was_looked_for_counts(project):
    optional = project.side.with_name("optional")
    project.act = lambda: is_present(optional)
    assert [project.runs(), project.runs()] == [True, False]
    optional.touch()
    assert [project.runs(), project.runs()] == [True, False]


def test_a_change_while_the_stage_runs_counts(project):
    os.utime(project.side, (1, 1))
    project.act = lambda: project.side.write_text(read_text(project.side) * 2)
    assert [project.runs(), project.runs()] == [True, True]


def test_an_interrupted_stage_starts_afresh_after_a_change(project):
    def interrupt():
        read_text(project.side)
        (project.root / "work/out/half").touch()
        raise KeyboardInterrupt

    project.act = interrupt
    with pytest.raises(KeyboardInterrupt):
        project.runs()
    project.side.write_text("two")
    project.act = lambda: None
    assert project.runs()
    assert not (project.root / "work/out/half").exists()


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_a_project_elsewhere_follows_its_own_files(transfer, project, tmp_path):
    project.runs()
    elsewhere = Project(transfer(project.root, tmp_path / "elsewhere"))
    assert not elsewhere.runs()
    elsewhere.side.write_text("two")
    assert elsewhere.runs()


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_changed_cmvn_archive_is_decoded_with(workers, tmp_path):
    folder = shutil.copytree(FIXTURES / "work_v2", tmp_path / "moved", symlinks=True)
    command = "run", folder / "recipe.yaml", "--dir", folder / "work"
    assert stages_in(run_ok(*command).err) == []
    archive = folder / "test/cmvn.ark"
    statistics = dict(read_table(f"ark:{archive}"))
    for sums in statistics.values():
        sums[0, :-1] += 20 * sums[0, -1]
    write_matrices(archive, statistics)
    run_ok(*command, f"--workers={workers}")
    assert [path.name for path in (folder / "work/.backup").iterdir()] == ["decode"]
    stamp = json.loads((folder / "work/.stages/decode.json").read_text())
    assert str(archive) in [entry.get("path") for entry in stamp["reads"]]
