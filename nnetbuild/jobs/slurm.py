"""The Slurm back end. It asks squeue, never sacct, which a cluster without accounting lacks."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nnetbuild.errors import InputError, NnetbuildError
from nnetbuild.io.atomic import write_lines
from nnetbuild.jobs.record import Job, Status
from nnetbuild.jobs.settings import SLURM_NAMES, megabytes, seconds

# Names and paths reach Slurm as arguments, so no shell ever reads them.
_SCRIPT = ("#!/bin/sh", 'exec "$@"')
_FIELDS = ("State", "Reason", "RestartCnt", "PreemptTime", "exit_code", "Name")
_SEPARATOR = "|"
_UNAVAILABLE = re.compile("contact|connect|timed out|socket|temporar|munge|auth|fatal", re.I)
_TIMEOUT_SECONDS = 120
_ENDINGS = {
    "BOOT_FAIL": "a node failed to start",
    "CANCELLED": "",
    "COMPLETED": "it left no result",
    "DEADLINE": "it missed its deadline",
    "FAILED": "its supervisor was killed or could not start",
    "NODE_FAIL": "a node failed",
    "OUT_OF_MEMORY": "it ran out of memory",
    "PREEMPTED": "it was pre-empted",
    "TIMEOUT": "it ran out of time",
}


class SlurmError(NnetbuildError):
    """One of Slurm's commands failed."""


class Entry(NamedTuple):
    state: str
    reason: str
    restarts: int
    is_preempted: bool
    exit_code: int


def start(job: Job, supervisor: Sequence[str]) -> int:
    script = job.folder / "job.sh"
    write_lines(script, _SCRIPT)
    # From inside another job, its allocation must not pass for this one's.
    kept = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("SLURM_") or name.startswith(kept)
    }
    try:
        answer = _call(["sbatch", *sbatch_options(job), str(script), *supervisor], environment)
    except SlurmError as error:
        if _UNAVAILABLE.search(str(error)):
            raise
        raise InputError(f"Slurm did not take the job: {error}", "nnetbuild submit") from None
    if not (match := re.search(r"^([0-9]+)(;.*)?$", answer, re.MULTILINE)):
        raise SlurmError(f"sbatch gave no job id: {answer.strip()}")
    return int(match[1])


def sbatch_options(job: Job) -> list[str]:
    cluster, workers = job.cluster, job.cluster.workers_per_node
    limit = seconds(cluster.time) if cluster.time else None
    # Most of a short limit must be left for work.
    warning = min(cluster.grace, max(limit, 60) // 4) if limit else cluster.grace
    values = {
        "job-name": job.name,
        "output": _literal(job.log),
        "open-mode": "append",
        "export": "ALL",
        "nodes": cluster.node_count,
        "ntasks-per-node": 1,
        "cpus-per-task": workers * (cluster.cpus or 1),
        "gres": cluster.gpus and f"gpu:{cluster.gpus}",
        "mem": cluster.memory and f"{workers * megabytes(cluster.memory)}M",
        "time": cluster.time,
        "signal": f"B:USR1@{warning}",
        **{name: getattr(cluster, name) for name in SLURM_NAMES},
    }
    options = (f"--{name}={value}" for name, value in values.items() if value)
    return ["--parsable", "--requeue", *options]


def _literal(path: Path) -> str:
    """Slurm expands `%` in a file's name, unless the name has a backslash."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


def look_up(job: Job, number: int) -> Entry | None:
    """None once Slurm has forgotten the job, a few minutes after its end."""
    columns = ",".join(f"{name}:{_SEPARATOR}" for name in _FIELDS)
    # The user's default filters would hide the job.
    environment = {k: value for k, value in os.environ.items() if not k.startswith("SQUEUE_")}
    try:
        command = ["squeue", "--noheader", "--states=all", f"--jobs={number}", "--Format", columns]
        answer = _call(command, environment)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    fields = answer.strip().removesuffix(_SEPARATOR).split(_SEPARATOR, len(_FIELDS) - 1)
    if len(fields) < len(_FIELDS) or fields[-1] != job.name:  # Ids are used again.
        return None
    state, reason, restarts, preempted, status, _ = fields
    code = 128 + int(status) % 128 if int(status) % 128 else int(status) >> 8 & 255
    return Entry(state, reason, int(restarts), preempted not in ("N/A", "None"), code)


def was_cancelled_by_user(job: Job) -> bool:
    """In a pre-emption's grace time, only the log tells: it has "DUE TO ..." for other causes."""
    notices = re.findall(rb"\*\*\* JOB .* CANCELLED AT .*", job.log.read_bytes())
    return bool(notices) and b"DUE TO" not in notices[-1]


def observe(job: Job, number: int, recorded: Status) -> Status:
    entry = look_up(job, number)
    if entry is None:
        return recorded.ended("failed", 1, "Slurm ended it, and no longer knows why")
    if entry.state == "CANCELLED":
        return recorded.cancelled()
    if entry.state in _ENDINGS:
        detail = f"Slurm says {entry.state}: {_ENDINGS[entry.state]}"
        return recorded.ended("failed", entry.exit_code or 1, detail)
    if entry.state in ("RUNNING", "COMPLETING"):
        return recorded
    reason = entry.state if entry.reason == "None" else entry.reason
    return replace(recorded, state="queued", detail=f"Slurm says {reason}")


def cancel(number: int) -> None:
    environment = {k: value for k, value in os.environ.items() if not k.startswith("SCANCEL_")}
    _call(["scancel", str(number)], environment)


def requeue(number: int) -> None:
    _call(["scontrol", "requeue", str(number)], os.environ)


def _call(command: Sequence[str], environment: Mapping[str, str]) -> str:
    try:
        result = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not on the PATH; use a machine with Slurm") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} timed out after {_TIMEOUT_SECONDS} s") from None
    if result.returncode:
        lines = result.stderr.decode(errors="replace").strip().splitlines()
        raise SlurmError("; ".join(lines) or f"{command[0]} exited with {result.returncode}")
    return os.fsdecode(result.stdout)
