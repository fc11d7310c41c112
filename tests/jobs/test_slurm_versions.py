"""What squeue prints in versions of Slurm other than the tests' own, by its source."""

import pytest

from nnetbuild.jobs.backends.protocol import BackendError
from nnetbuild.jobs.backends.slurm import SlurmBackend
from nnetbuild.jobs.record import Job, Status
from nnetbuild.jobs.settings import ClusterSettings

RUNNING = Status("running", attempts=1)
SQUEUE = """#!/bin/sh
[ -z "${SLURM_JSON+set}" ] || exec echo '{"jobs": []}'
printf '%s\\n' "$ANSWER"
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    for name, script in (("squeue", SQUEUE), ("scontrol", "#!/bin/sh\n")):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("SLURM_JSON", "compact")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    return Job(
        folder=tmp_path,
        name="a|b",
        submitted="",
        host="",
        command=[],
        first_attempt=[],
        cluster=ClusterSettings(backend="slurm"),
    )


@pytest.mark.parametrize(
    ("row", "state", "exit_code"),
    [
        ("RUNNING|None|0|N/A|0:0", "running", None),
        ("RUNNING|None|0|N/A|", "running", None),
        ("SIGNALING|None|0|N/A|0:0", "running", None),
        ("CLUSTER: east\nRUNNING|None|0|N/A|0:0", "running", None),
        ("REVOKED|None|0|N/A|0:0|a|b|\nRUNNING|None|0|N/A|0:0", "running", None),
        ("PENDING|Nodes down | ask us|0|N/A|0:0", "queued", None),
        ("FAILED|NonZeroExitCode|0|N/A|3:0", "failed", 3),
        ("FAILED|NonZeroExitCode|0|N/A|768", "failed", 3),
        ("FAILED|RaisedSignal|0|N/A|0:9", "failed", 137),
        ("FAILED|JobLaunchFailure|0|N/A|9", "failed", 137),
        ("CANCELLED|None|0|N/A|0:15", "cancelled", 1),
    ],
)
def test_a_status(row, state, exit_code, job, monkeypatch):
    monkeypatch.setenv("ANSWER", f"{row}|{job.name}|")
    status = SlurmBackend().observe(job, "7", RUNNING)
    assert (status.state, status.exit_code) == (state, exit_code)


def test_an_unknown_form_does_not_end_the_job(job, monkeypatch):
    monkeypatch.setenv("ANSWER", f"RUNNING|None|0|N/A|SUCCESS|{job.name}|")
    with pytest.raises(BackendError, match="cannot be understood"):
        SlurmBackend().observe(job, "7", RUNNING)


@pytest.mark.parametrize(
    ("row", "cause", "state"),
    [
        ("SIGNALING|None|0|N/A|0:0", "", "queued"),
        ("COMPLETING|TimeLimit|0|N/A|0:0", "DUE TO TIME LIMIT", "queued"),
        ("COMPLETING|None|0|2026-01-02T03:04:05|0:0", "DUE TO PREEMPTION", "queued"),
        ("COMPLETING|None|0|2026-01-02T03:04:05|0:0", "DUE to SIGNAL Terminated", "cancelled"),
        ("COMPLETING|None|0|NOT_SET|0:0", "DUE TO TASK FAILURE", "cancelled"),
    ],
)
def test_requeuing(row, cause, state, job, monkeypatch):
    monkeypatch.setenv("ANSWER", f"{row}|{job.name}|")
    job.log.write_text(f"error: *** JOB 7 ON node CANCELLED AT 2026-01-02T03:04:05 {cause} ***\n")
    assert SlurmBackend().requeue_or_end(job, RUNNING.stopped("")).state == state
