"""What the tests of jobs share. Most run a stand-in for the worker, which starts without torch."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from nnetbuild.jobs.backends import BACKENDS
from nnetbuild.parallel import launch
from tests.support.commands import run, run_ok
from tests.support.paths import FIXTURES, ROOT
from tests.support.slurm import SLURM_GROUP, until

STAND_IN = (sys.executable, "-S", str(ROOT / "tests/support/stand_in_worker.py"))


class Project:
    """The toy recipe of the stored fixtures, in the current directory."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.work = folder / "exp"
        self.backend_flags = []
        self.job_names = []
        self._monkeypatch = monkeypatch

    def submit(self, plans, *flags):
        """Submit a job with a stand-in worker for each word of `plans`, and return the result."""
        self._monkeypatch.setattr(launch, "PROGRAM", STAND_IN)
        self._monkeypatch.setenv("STAND_IN", plans)
        common_flags = ["--dir", self.work, "--workers", len(plans.split()), *self.backend_flags]
        result = run("submit", "recipe.yaml", *common_flags, *flags)
        self.job_names += result.out.splitlines()[-1:]
        return result

    def start(self, plans, *flags):
        """Submit a job, wait until all its workers have started, and return its name."""
        result = self.submit(plans, *flags)
        assert result.status == 0, result.err
        self.wait_for_workers(len(plans.split()))
        return self.job_names[-1]

    def cancel_jobs(self):
        while self.job_names:
            run("cancel", self.job_names.pop())

    def wait_for_workers(self, count):
        until(lambda: len(list(self.work.glob("started*"))) == count)

    def worker(self, rank):
        """Return what a stand-in noted as it started: its pid, arguments, cwd and variables."""
        return json.loads((self.work / f"started{rank}").read_text())

    def checkpoints(self):
        """Return the names of the signals on which the stand-ins checkpointed, by rank."""
        return [path.read_text() for path in sorted(self.work.glob("checkpoint*"))]


def status_json(name):
    return json.loads(run_ok("status", name, "--json").out)


def _state_and_parent(pid):
    after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2]
    state, parent = after_name.split()[:2]
    return state, int(parent)


def parent_of(pid):
    _, parent = _state_and_parent(pid)
    return parent


def is_gone(pid):
    try:
        state, _ = _state_and_parent(pid)
    except (FileNotFoundError, ProcessLookupError):
        return True
    return state == "Z"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A recipe to submit, by default to the local back end. Its jobs end with the test."""
    folder = tmp_path / "project"
    shutil.copytree(FIXTURES / "v1", folder, ignore=shutil.ignore_patterns("work"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))  # Never the user's cluster.
    monkeypatch.chdir(folder)
    project = Project(folder, monkeypatch)
    yield project
    project.cancel_jobs()


@pytest.fixture
def on_slurm(slurm, project):
    """The project, with its jobs going to the tests' Slurm."""
    project.backend_flags = ["--backend", "slurm"]
    return project


@pytest.fixture
def on_spool(project, tmp_path, monkeypatch):
    """The project, with its jobs going to a back end that only the tests have."""
    monkeypatch.setitem(BACKENDS, "spool", "tests.support.spool_backend:SpoolBackend")
    monkeypatch.setenv("SPOOL", str(tmp_path / "spool"))
    project.backend_flags = ["--backend", "spool"]
    return project


@pytest.fixture(
    params=[
        pytest.param("project", id="local"),
        pytest.param("on_slurm", id="slurm", marks=SLURM_GROUP),
        pytest.param("on_spool", id="spool"),
    ]
)
def anywhere(request):
    """The project, on each back end in turn."""
    return request.getfixturevalue(request.param)
