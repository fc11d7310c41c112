"""The program that a back end starts. It runs a job's workers, and records how they ended.

On several nodes it also runs once on each, under srun, and reports to the first on stdout.
"""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from nnetbuild.errors import NnetbuildError
from nnetbuild.jobs import slurm
from nnetbuild.jobs.record import Job, Status
from nnetbuild.parallel.launch import (
    Outcome,
    Placement,
    ending,
    exit_code,
    free_port,
    on_stop_signal,
    supervise,
)
from nnetbuild.signals import STOPPED

log = logging.getLogger(__name__)

_REPORT = "outcome: "  # Tells a node's report from whatever a site's prolog prints.


def supervisor_command(job: Job) -> list[str]:
    return [sys.executable, "-m", __spec__.name, str(job.folder)]


def lead(job: Job) -> int:
    status = Status("running", attempts=job.read_status().attempts + 1)
    signals: list[int] = []
    with on_stop_signal(signals.append):  # Requeuing sends one, and the record is yet to write.
        job.write_status(status)
        log.info("attempt %d started on %s", status.attempts, socket.gethostname())
        try:
            if signals or job.cancel_mark.exists():
                outcome = Outcome(STOPPED, "no worker had started")
            elif job.cluster.node_count > 1:
                outcome = _run_nodes(job, status.attempts)
            else:
                outcome = _run_node(job, status.attempts, Placement(job.cluster.worker_count))
        except OSError as error:
            outcome = Outcome(1, f"the workers could not start: {error}")
        status = _conclude(job, status, outcome)
        job.write_status(status)
        log.info("%s", status)
        _ignore_late_signals()
    return outcome.exit_code


def _run_node(job: Job, attempt: int, placement: Placement) -> Outcome:
    command = [*job.command, *(job.first_attempt if attempt == 1 else ())]
    return supervise(
        command, placement, job.cluster.grace, threads=job.cluster.cpus, log_of=job.worker_log
    )


def _run_nodes(job: Job, attempt: int) -> Outcome:
    cluster = job.cluster
    command = [
        "srun",
        f"--ntasks={cluster.node_count}",
        f"--cpus-per-task={cluster.workers_per_node * (cluster.cpus or 1)}",
        "--kill-on-bad-exit",
        "--wait=0",
        *supervisor_command(job),
        *(str(attempt), socket.gethostname(), str(free_port(""))),
    ]
    outcome, was_told = Outcome(), False

    def stop(_: int = 0) -> None:
        nonlocal was_told
        was_told = True
        srun.send_signal(signal.SIGUSR1)  # It passes this on, but on SIGTERM kills its tasks.

    srun = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    with on_stop_signal(stop), srun:
        for line in map(os.fsdecode, srun.stdout or ()):
            if line.startswith(_REPORT) and not outcome.exit_code:
                outcome = Outcome(*json.loads(line.removeprefix(_REPORT)))
                if outcome.exit_code == STOPPED:
                    stop()
    if outcome.exit_code or not srun.returncode:
        return outcome
    code = STOPPED if was_told else exit_code(srun.returncode)
    return Outcome(code, f"srun {ending(srun.returncode)}")


def follow(job: Job, attempt: str, address: str, port: str) -> int:
    cluster, node = job.cluster, int(os.environ["SLURM_NODEID"])
    placement = Placement(cluster.workers_per_node, cluster.node_count, node, address, int(port))
    with on_stop_signal(lambda number: None):
        outcome = _run_node(job, int(attempt), placement)
        print(f"{_REPORT}{json.dumps(outcome)}", flush=True)
        _ignore_late_signals()
    # Any other code makes srun kill the other nodes, which may be writing a checkpoint.
    return 0 if outcome.exit_code == STOPPED else outcome.exit_code


def _ignore_late_signals() -> None:
    """Python drops its handlers as it exits, and a death by signal would look like a failure."""
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGUSR1))


def _conclude(job: Job, status: Status, outcome: Outcome) -> Status:
    if not outcome.exit_code:
        return status.ended("completed", 0)
    if job.cancel_mark.exists():
        return status.cancelled()
    ended = status.ended("stopped" if outcome.exit_code == STOPPED else "failed", *outcome)
    if job.cluster.backend != "slurm":
        return ended
    # Pre-emption, the time limit and scancel all send SIGTERM. Only Slurm knows which it was.
    number, entry = int(os.environ["SLURM_JOB_ID"]), None
    with suppress(slurm.SlurmError):
        entry = slurm.look_up(job, number)
    if entry is None or (entry.state == "RUNNING" and outcome.exit_code != STOPPED):
        return ended
    requeued = Status(detail="requeued", attempts=status.attempts)
    if entry.restarts > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        return requeued
    is_preempted = entry.is_preempted and not slurm.was_cancelled_by_user(job)
    if not (entry.state == "RUNNING" or is_preempted or entry.reason == "TimeLimit"):
        return status.cancelled() if entry.reason == "None" else ended
    if status.attempts > job.cluster.max_requeues:
        return status.ended("stopped", STOPPED, "it reached max_requeues; submit it again")
    try:
        slurm.requeue(number)
    except slurm.SlurmError as error:
        return status.ended("stopped", STOPPED, f"it could not be requeued: {error}")
    return requeued


def main(folder: str, *place: str) -> int:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%F %T")
    try:
        job = Job.read(Path(folder))
        return follow(job, *place) if place else lead(job)
    except (NnetbuildError, OSError) as error:
        log.error("%s", error)
        return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
