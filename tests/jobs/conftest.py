import shutil

import pytest

from nnetbuild.jobs.backends import BACKENDS
from tests.jobs.helpers import Project
from tests.support.commands import run
from tests.support.paths import FIXTURES
from tests.support.slurm import SLURM_GROUP


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A recipe to submit, by default to the local back end. Its jobs end with the test."""
    folder = tmp_path / "project"
    shutil.copytree(FIXTURES / "v1", folder, ignore=shutil.ignore_patterns("work"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(folder)
    project = Project(folder, monkeypatch)
    yield project
    for name in project.job_names:
        run("cancel", name)


@pytest.fixture
def on_slurm(slurm, project):
    """The project, with its jobs going to the tests' Slurm."""
    project.backend_flags = ["--backend", "slurm"]
    return project


@pytest.fixture
def on_spool(project, tmp_path, monkeypatch):
    """The project, with its jobs going to a back end that only the tests have."""
    monkeypatch.setitem(BACKENDS, "spool", "tests.jobs.spool_backend:SpoolBackend")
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
