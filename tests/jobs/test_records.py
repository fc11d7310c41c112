"""A job's folder, and above all one that the first release left."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from nnetbuild.jobs.backends.slurm import sbatch_options
from nnetbuild.jobs.record import Job
from nnetbuild.jobs.settings import ClusterSettings
from tests.support.commands import refused, run_ok
from tests.support.jobs import STAND_IN, status_json
from tests.support.paths import FIXTURES
from tests.support.slurm import SLURM_GROUP

RELEASED_SUPERVISOR = (sys.executable, "-m", "nnetbuild.recipe.cluster.supervisor")


@pytest.fixture
def stored_job(project):
    """A copy of the released record, in the project's work directory."""
    return shutil.copytree(FIXTURES / "job_v1", project.work / "jobs/exp-1")


@pytest.fixture
def queued_job(stored_job, project):
    """The same as it was before its first attempt, with stand-ins for its two workers."""
    edit_json(stored_job / "job.json", command=[*STAND_IN, "--dir", str(project.work)])
    edit_json(stored_job / "status.json", state="queued", exit_code=None, detail="", attempts=0)
    return stored_job


def edit_json(path, **fields):
    edited = path.with_suffix(".edited")  # A supervisor may be reading the file.
    edited.write_text(json.dumps(json.loads(path.read_text()) | fields))
    edited.replace(path)


def test_a_stored_record_opens_whole_and_is_written_the_same(stored_job):
    stored_fields = json.loads((stored_job / "job.json").read_text())
    job = Job.read(stored_job)
    assert job == Job(
        folder=stored_job,
        name="exp-1",
        submitted="2026-12-25T12:00:00.000+00:00",
        host="login",
        command=stored_fields["command"],
        first_attempt=["--force"],
        cluster=ClusterSettings(backend="slurm", workers=2, cpus=1, memory="4G", time="90"),
        id="12",
    )
    job.write()
    assert json.loads((stored_job / "job.json").read_text()) == stored_fields


def test_scripts_get_the_released_json(stored_job, project):
    assert status_json(stored_job) == {
        "name": "exp-1",
        "state": "failed",
        "exit_code": 7,
        "detail": "worker 1 exited with 7",
        "attempts": 2,
        "backend": "slurm",
        "id": 12,
        "workers": 2,
        "submitted": "2026-12-25T12:00:00.000+00:00",
        "dir": str(project.work),
    }


@SLURM_GROUP
def test_a_job_that_the_release_queued_is_requeued_and_cancelled(
    queued_job, slurm, project, monkeypatch
):
    monkeypatch.setitem(slurm.environment, "STAND_IN", "wait wait")
    script = queued_job / "job.sh"
    script.write_text('#!/bin/sh\nexec "$@"\n')
    options = [*sbatch_options(Job.read(queued_job)), "--mem=100M"]  # The node is small.
    job_id = int(slurm("sbatch", *options, script, *RELEASED_SUPERVISOR, queued_job))
    edit_json(queued_job / "job.json", id=job_id)
    project.wait_for_workers(2)
    assert status_json(queued_job).items() >= {"state": "running", "id": job_id}.items()

    for note in project.work.glob("started*"):
        note.unlink()
    slurm("scancel", "--batch", "--signal=USR1", job_id)
    slurm.hurry(job_id)
    project.wait_for_workers(2)
    assert "attempt 2 started" in run_ok("logs", queued_job).out
    assert "cancelled, attempt 2" in run_ok("cancel", queued_job).err
    assert project.checkpoints() == ["SIGTERM"] * 2


@pytest.mark.parametrize(("no_pipes", "flags"), [("", []), ("1", ["--no-pipes"])])
def test_a_job_that_the_release_queued_runs_as_it_was_told(no_pipes, flags, queued_job, project):
    environment = os.environ | {"STAND_IN": "0 0", "NNETBUILD_NO_PIPES": no_pipes}
    subprocess.run([*RELEASED_SUPERVISOR, queued_job], env=environment, check=True)
    assert status_json(queued_job)["state"] == "completed"
    assert project.worker(1)["arguments"][2:] == [*flags, "--force"]


def test_a_stored_job_opens_without_torch():
    code = (
        "import sys; from nnetbuild.cli.main import main\n"
        "for name in ('status', 'logs', 'cancel'): assert not main([name, sys.argv[1]])\n"
        "assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", code, FIXTURES / "job_v1"]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "failed with exit code 7, attempt 2" in out


def test_the_last_lines_of_a_long_log(tmp_path):
    folder = shutil.copytree(FIXTURES / "job_v1", tmp_path / "job")
    lines = [f"line {number}" for number in range(20000)]
    (folder / "worker1.log").write_text("\n".join(lines))
    for count in (0, 1, 15000, 30000):
        shown = run_ok("logs", folder, "-n", count).out.partition("==> worker 1 <==\n")[2]
        assert shown.splitlines() == lines[max(0, len(lines) - count) :]


@pytest.mark.parametrize(("text", "message"), [('{"version": 9}', "upgrade"), ("{", "damaged")])
def test_a_record_that_cannot_be_read(text, message, tmp_path):
    (tmp_path / "job.json").write_text(text)
    assert message in refused("status", tmp_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cluster": {"backend": "of the future"}}, "upgrade"),
        ({"id": "twelve"}, "damaged"),
        ({"id": -1}, "damaged"),
    ],
)
def test_a_record_with_a_field_that_cannot_be_used(fields, message, stored_job):
    edit_json(stored_job / "job.json", **fields)
    assert message in refused("status", stored_job)
