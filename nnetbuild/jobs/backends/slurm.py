"""The Slurm back end. It asks squeue, never sacct, which a cluster without accounting lacks."""

import json
import os
import re
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nnetbuild.errors import InputError, quoted
from nnetbuild.io.atomic import write_lines
from nnetbuild.jobs.backends.protocol import Backend, BackendError, run_workers_here
from nnetbuild.jobs.record import Job, Status
from nnetbuild.jobs.settings import QUEUE_KEYS, ClusterSettings, parse_megabytes, parse_seconds
from nnetbuild.parallel.launch import (
    SIGNAL_EXIT_BASE,
    Outcome,
    Placement,
    free_port,
    on_stop_signal,
)
from nnetbuild.signals import STOPPED

# Names and paths reach Slurm as arguments, so no shell ever reads them.
_BATCH_SCRIPT = ("#!/bin/sh", 'exec "$@"')
_COMMAND_TIMEOUT_SECONDS = 120
_SHORTEST_TIME_LIMIT_SECONDS = 60  # Slurm rounds a limit up to whole minutes.
# These variables say how to reach Slurm. Its others describe an allocation.
_CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")
# Words that show an error of sbatch to be the cluster's fault, and not the user's.
_UNAVAILABLE = re.compile("contact|connect|timed out|socket|temporar|munge|auth|fatal", re.I)
# The name comes last, since it may hold the separator.
_SQUEUE_COLUMNS = ("State", "Reason", "RestartCnt", "PreemptTime", "exit_code", "Name")
_SQUEUE_SEPARATOR = "|"
# A reason may be an administrator's own words. With SLURM_CLUSTERS, a heading comes first.
_SQUEUE_ROW = re.compile(
    r"^(?P<state>[A-Z_?]+)\|(?P<reason>.*?)\|(?P<restarts>[0-9]+)\|(?P<preempted_at>[^|]*)"
    r"\|(?P<exit_code>(-?[0-9]+(:[0-9]+)?)?)\|(?P<name>.*?)\|?$",
    re.MULTILINE,
)
# Filters would hide the job, and the others change how squeue prints it.
_SQUEUE_VARIABLES = ("SQUEUE_", "SLURM_JSON", "SLURM_YAML", "SLURM_TIME_FORMAT")
# These would have sbatch block, start the job several times, or send its notices elsewhere.
_SBATCH_VARIABLES = ("SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_ERROR")
# A running job shows the last two while a signal is on its way, or its allocation is changed.
_RUNNING = ("RUNNING", "SIGNALING", "RESIZING")
_ENDING = ("COMPLETING", "STAGE_OUT")
# What each final state means for a job whose supervisor recorded no end.
_FAILURES = {
    "BOOT_FAIL": "a node failed to start",
    "COMPLETED": "it left no result",
    "DEADLINE": "it missed its deadline",
    "FAILED": "its supervisor was killed or could not start",
    "NODE_FAIL": "a node failed",
    "OUT_OF_MEMORY": "it ran out of memory",
    "PREEMPTED": "it was pre-empted",
    "REVOKED": "another cluster of the federation took it",
    "TIMEOUT": "it ran out of time",
}
_NODE_REPORT = "outcome: "  # Tells a node's report from whatever a site's prolog prints.


class SlurmBackend(Backend):
    """Runs a job's supervisor as a batch job, which requeues itself when it is interrupted."""

    title = "Slurm"
    honoured_keys = ("nodes", "gpus", "cpus", "memory", "time", *QUEUE_KEYS, "max_requeues")
    kaldi_launcher = "slurm.pl"
    looks_for_cmd_sh = True
    has_numeric_ids = True

    def fit_resources(self, cluster: ClusterSettings, threads: int | None) -> ClusterSettings:
        return replace(cluster, cpus=cluster.cpus or threads or 1)

    def start(self, job: Job, lock: int) -> str:
        script = job.folder / "job.sh"
        write_lines(script, _BATCH_SCRIPT)
        command = ["sbatch", *sbatch_options(job), str(script), *job.supervisor_command]
        # From inside another job, its allocation must not pass for this one's.
        environment = _environment_without("SLURM_", keep=_CONNECTION_VARIABLES)
        for name in _SBATCH_VARIABLES:
            environment.pop(name, None)
        try:
            answer = _call(command, environment)
        except BackendError as error:
            if _UNAVAILABLE.search(str(error)):
                raise
            raise InputError(f"Slurm did not take the job: {error}", "nnetbuild submit") from None
        match = re.search(r"^(?P<id>[0-9]+)(;.*)?$", answer, re.MULTILINE)
        if match is None:
            raise BackendError(f"sbatch gave no job id: {answer.strip()}")
        return match["id"]

    def observe(self, job: Job, job_id: str, recorded: Status) -> Status:
        entry = _look_up(job, job_id)
        if entry is None:
            return recorded.failed("Slurm ended it, and no longer knows why")
        if entry.state == "CANCELLED":
            return recorded.cancelled()
        if entry.state in _FAILURES:
            detail = f"Slurm says {entry.state}: {_FAILURES[entry.state]}"
            return recorded.failed(detail, entry.exit_code or 1)
        if entry.state in (*_RUNNING, *_ENDING):
            return recorded
        return recorded.queued(f"Slurm says {entry.reason or entry.state}")

    def cancel(self, job: Job, job_id: str) -> None:
        _call(["scancel", job_id], _environment_without("SCANCEL_"))

    def run_workers(self, job: Job, attempt: int) -> Outcome:
        if job.cluster.node_count == 1:
            return super().run_workers(job, attempt)
        node_arguments = [str(attempt), socket.gethostname(), str(free_port(address=""))]
        return _run_on_every_node(job.cluster, [*job.supervisor_command, *node_arguments])

    def run_node(self, job: Job, arguments: Sequence[str]) -> int:
        attempt, leader_address, leader_port = arguments
        placement = Placement(
            workers_per_node=job.cluster.workers_per_node,
            node_count=job.cluster.node_count,
            node_index=int(os.environ["SLURM_NODEID"]),
            leader_address=leader_address,
            leader_port=int(leader_port),
        )
        outcome = run_workers_here(job, int(attempt), placement)
        print(f"{_NODE_REPORT}{json.dumps(outcome)}", flush=True)
        # Any other code makes srun kill the other nodes, which may be writing a checkpoint.
        return 0 if outcome.exit_code == STOPPED else outcome.exit_code

    def requeue_or_end(self, job: Job, ended: Status) -> Status:
        # Pre-emption, the time limit and scancel all send SIGTERM. Only Slurm knows which it was.
        job_id = os.environ["SLURM_JOB_ID"]
        try:
            entry = _look_up(job, job_id)
        except BackendError:
            return ended
        if entry is None:
            return ended
        if entry.state in _RUNNING and ended.exit_code != STOPPED:  # A worker failed by itself.
            return ended
        if entry.restart_count > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
            return ended.queued("requeued")  # By Slurm, or by somebody's scontrol.
        is_preempted = entry.is_preempted and not _was_cancelled_by_user(job)
        if entry.state in _RUNNING or is_preempted or entry.reason == "TimeLimit":
            return _requeue(job, job_id, ended)
        return ended if entry.reason else ended.cancelled()


def sbatch_options(job: Job) -> list[str]:
    """Return the options that ask sbatch for the job's resources, with one task on each node."""
    cluster = job.cluster
    options = {
        "job-name": job.name,
        "output": _escape_file_name(job.log),
        "open-mode": "append",
        "export": "ALL",
        "nodes": cluster.node_count,
        "ntasks-per-node": 1,
        "cpus-per-task": _cpus_per_node(cluster),
    }
    if cluster.gpus:
        options["gres"] = f"gpu:{cluster.gpus}"
    if cluster.memory:
        options["mem"] = f"{cluster.workers_per_node * parse_megabytes(cluster.memory)}M"
    if cluster.time:
        options["time"] = cluster.time
    options["signal"] = f"B:USR1@{_warning_seconds(cluster)}"
    for key in QUEUE_KEYS:
        if value := getattr(cluster, key):
            options[key] = value
    return ["--parsable", "--requeue", *(f"--{name}={value}" for name, value in options.items())]


def _cpus_per_node(cluster: ClusterSettings) -> int:
    return cluster.workers_per_node * (cluster.cpus or 1)


def _warning_seconds(cluster: ClusterSettings) -> int:
    """Return how long before its time limit the job is told to stop."""
    if not cluster.time:
        return cluster.grace
    limit = max(parse_seconds(cluster.time), _SHORTEST_TIME_LIMIT_SECONDS)
    return min(cluster.grace, limit // 4)  # Most of a short limit must be left for work.


def _escape_file_name(path: Path) -> str:
    """Keep Slurm from expanding `%` in a name. In one with a backslash, it only unescapes."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


class _QueueEntry(NamedTuple):
    """What squeue says of a job."""

    state: str
    reason: str  # Empty if Slurm gives none.
    restart_count: int
    is_preempted: bool
    exit_code: int


def _look_up(job: Job, job_id: str) -> _QueueEntry | None:
    """Return the job's entry, or None once Slurm has forgotten it, a few minutes after its end."""
    layout = ",".join(f"{column}:{_SQUEUE_SEPARATOR}" for column in _SQUEUE_COLUMNS)
    command = ["squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--Format", layout]
    try:
        answer = _call(command, _environment_without(_SQUEUE_VARIABLES))
    except BackendError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    rows = list(_SQUEUE_ROW.finditer(answer))
    if _SQUEUE_SEPARATOR in answer and not rows:  # Or a running job would be taken for ended.
        raise BackendError(f"squeue's answer cannot be understood: {quoted(answer.strip(), 200)}")
    ours = [row for row in rows if row["name"] == job.name]  # Ids are used again.
    if not ours:
        return None
    # In a federation, the clusters that did not get the job list it as revoked.
    row = min(ours, key=lambda row: row["state"] == "REVOKED")
    return _QueueEntry(
        state=row["state"],
        reason="" if row["reason"] == "None" else row["reason"],
        restart_count=int(row["restarts"]),
        is_preempted=any(map(str.isdigit, row["preempted_at"])),  # Or a word such as N/A.
        exit_code=_exit_code(row["exit_code"]),
    )


def _exit_code(printed: str) -> int:
    """Return the code that a shell would give for squeue's exit_code, which may be empty.

    Since Slurm 23.02 that is CODE:SIGNAL. Before, it was the status as wait(2) reports it.
    """
    if ":" in printed:
        code, killing_signal = map(int, printed.split(":"))
    else:
        wait_status = int(printed or 0) & 0xFFFF
        code, killing_signal = os.WEXITSTATUS(wait_status), os.WTERMSIG(wait_status)
    return SIGNAL_EXIT_BASE + killing_signal if killing_signal else code


def _was_cancelled_by_user(job: Job) -> bool:
    """In a pre-emption's grace time, only the log tells: it has "DUE TO ..." for other causes.

    For scancel it names no cause, or in newer versions a signal.
    """
    notices = re.findall(rb"\*\*\* JOB .* CANCELLED AT .*", job.log.read_bytes())
    return bool(notices) and not re.search(rb"DUE TO (?!SIGNAL)", notices[-1].upper())


def _requeue(job: Job, job_id: str, ended: Status) -> Status:
    """Put the job back in the queue if it may go there, and return its new status."""
    if ended.attempts > job.cluster.max_requeues:
        return ended.stopped("it reached --max-requeues (cluster.max_requeues); submit it again")
    try:
        _call(["scontrol", "requeue", job_id], os.environ)
    except BackendError as error:
        return ended.stopped(f"it could not be requeued: {error}")
    return ended.queued("requeued")


def _run_on_every_node(cluster: ClusterSettings, node_command: Sequence[str]) -> Outcome:
    """Run `node_command` under srun, and return the first failure that a node reports."""
    command = [
        "srun",
        f"--ntasks={cluster.node_count}",
        f"--cpus-per-task={_cpus_per_node(cluster)}",
        "--kill-on-bad-exit",
        "--wait=0",
        *node_command,
    ]
    srun = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    outcome = Outcome()
    was_told_to_stop = False

    def stop_nodes() -> None:
        nonlocal was_told_to_stop
        was_told_to_stop = True
        srun.send_signal(signal.SIGUSR1)  # It passes this on, but on SIGTERM kills its tasks.

    with on_stop_signal(lambda _: stop_nodes()), srun:
        for line in map(os.fsdecode, srun.stdout or ()):
            if line.startswith(_NODE_REPORT) and not outcome.exit_code:
                outcome = Outcome(*json.loads(line.removeprefix(_NODE_REPORT)))
                if outcome.exit_code == STOPPED:
                    stop_nodes()
    if outcome.exit_code or not srun.returncode:
        return outcome
    failure = Outcome.of_process("srun", srun.returncode)
    return Outcome(STOPPED, failure.detail) if was_told_to_stop else failure


def _environment_without(
    prefix: str | tuple[str, ...], keep: tuple[str, ...] = ()
) -> dict[str, str]:
    """Return the environment less the variables with `prefix`, but with the prefixes in `keep`."""
    environment = dict(os.environ)
    if cluster := environment.get("SBATCH_CLUSTERS"):  # The other commands must look there too.
        environment.setdefault("SLURM_CLUSTERS", cluster)
    return {
        name: value
        for name, value in environment.items()
        if not name.startswith(prefix) or name.startswith(keep)
    }


def _call(command: Sequence[str], environment: Mapping[str, str]) -> str:
    """Run one of Slurm's commands and return its output, or raise BackendError."""
    program = command[0]
    try:
        result = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_COMMAND_TIMEOUT_SECONDS,
            check=False,
        )
    except FileNotFoundError:
        raise BackendError(f"{program} is not on the PATH; use a machine with Slurm") from None
    except subprocess.TimeoutExpired:
        raise BackendError(f"{program} timed out after {_COMMAND_TIMEOUT_SECONDS} s") from None
    if result.returncode:
        complaints = result.stderr.decode(errors="replace").strip().splitlines()
        raise BackendError("; ".join(complaints) or f"{program} exited with {result.returncode}")
    return os.fsdecode(result.stdout)
