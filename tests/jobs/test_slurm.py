"""What only Slurm does: queueing, pre-empting, requeuing, and running on several nodes."""

from dataclasses import replace

import pytest

from nnetbuild.jobs import control
from nnetbuild.jobs.backends.slurm import SlurmBackend
from nnetbuild.jobs.names import find_job
from nnetbuild.jobs.record import Job, Status
from nnetbuild.jobs.settings import ClusterSettings
from tests.support.commands import run, run_ok
from tests.support.jobs import STAND_IN, status_json
from tests.support.slurm import SLURM_GROUP, until

pytestmark = SLURM_GROUP

# The tests' Slurm has one node, so this script starts the tasks of two, and passes SIGUSR1 on.
TWO_NODE_SRUN = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do shift; done
echo "what a prolog prints"
trap 'kill -USR1 $first $second 2>/dev/null' USR1
SLURM_NODEID=0 "$@" & first=$!
SLURM_NODEID=1 "$@" & second=$!
until wait; do :; done
"""


def test_scancel_checkpoints_and_does_not_requeue(on_slurm, slurm):
    """Not even while pre-emption is under way."""
    name = on_slurm.start("wait wait", "--partition", "gentle")
    job_id = status_json(name)["id"]
    slurm("sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=true")
    until(lambda: "T" in slurm("squeue", "--noheader", f"--jobs={job_id}", "--Format=PreemptTime"))
    slurm("scancel", job_id)
    assert "cancelled" in run("logs", name, "--follow").err
    assert on_slurm.checkpoints() == ["SIGTERM"] * 2
    until(lambda: slurm.state(job_id) == "CANCELLED")


@pytest.mark.parametrize("cause", ["time limit", "requeue", "pre-emption"])
def test_an_interrupted_job_checkpoints_and_goes_on(cause, on_slurm, slurm):
    name = on_slurm.start("once once", "--force")
    job_id = status_json(name)["id"]
    assert "--force" in on_slurm.worker(0)["arguments"]
    if cause == "time limit":  # The warning that Slurm sends, without the wait for it.
        slurm("scancel", "--batch", "--signal=USR1", job_id)
    elif cause == "requeue":
        slurm("scontrol", "requeue", job_id)
    else:
        slurm("sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=true")
    slurm.hurry(job_id)
    assert on_slurm.checkpoints() == ["SIGUSR1" if cause == "time limit" else "SIGTERM"] * 2
    assert "completed, attempt 2" in run_ok("logs", name, "--follow").err
    assert "--force" not in on_slurm.worker(0)["arguments"]


def test_requeues_are_limited(on_slurm):
    result = on_slurm.submit("75", "--max-requeues", 0, "--wait")
    assert result.status == 75
    assert "--max-requeues" in result.err


def test_a_job_that_ends_in_the_queue(on_slurm, slurm):
    slurm("scontrol", "update", "PartitionName=urgent", "State=DOWN")
    try:
        on_slurm.submit("0 0", "--partition", "urgent", "--time", 5, "--memory", "100M")
        facts = status_json("exp-1")
        assert facts["state"] == "queued"
        assert slurm("squeue", "--noheader", "--format=%P %l %m %c") == "urgent 5:00 200M 2"
        forgotten = replace(find_job("exp-1"), id=str(facts["id"] + 1000))
        slurm("scancel", facts["id"])
    finally:
        slurm("scontrol", "update", "PartitionName=urgent", "State=UP")
    assert status_json("exp-1")["state"] == "cancelled"
    forgotten.write_status(Status("running"))
    assert "no longer knows" in control.current_status(forgotten).detail


def test_what_slurm_refuses_leaves_nothing(on_slurm):
    result = on_slurm.submit("0", "--partition", "nowhere")
    assert result.status == 2
    assert "invalid partition" in result.err
    assert not on_slurm.work.exists()
    assert run_ok("status", "--json").out == "[]\n"


@pytest.mark.parametrize(
    ("plans", "outcome", "checkpoints"),
    [
        ("0 0 0 0", (0, ""), []),
        ("0 0 wait 7", (7, "worker 3 exited with 7"), ["SIGTERM"]),
        ("wait wait 75 wait", (75, "worker 2 exited with 75"), ["SIGUSR1", "SIGUSR1", "SIGTERM"]),
    ],
)
def test_workers_on_two_nodes(plans, outcome, checkpoints, project, tmp_path, monkeypatch):
    srun = tmp_path / "bin/srun"
    srun.parent.mkdir()
    srun.write_text(TWO_NODE_SRUN)
    srun.chmod(0o755)
    monkeypatch.setenv("PATH", str(srun.parent))
    monkeypatch.setenv("STAND_IN", plans)
    project.work.mkdir()
    job = Job(
        folder=project.work,
        name="two nodes",
        submitted="",
        host="",
        command=[*STAND_IN, "--dir", str(project.work)],
        first_attempt=["--force"],
        cluster=ClusterSettings(backend="slurm", nodes=2, workers=4),
    )
    job.write()
    assert SlurmBackend().run_workers(job, attempt=1) == outcome
    assert project.checkpoints() == checkpoints
    expected = {"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}
    assert project.worker(3).items() >= expected.items()
    assert project.worker(3)["MASTER_PORT"] == project.worker(0)["MASTER_PORT"]
    assert "--force" in project.worker(3)["arguments"]
