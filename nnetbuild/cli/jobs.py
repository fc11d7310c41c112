"""The commands `status`, `logs` and `cancel`. None of them needs torch."""

import json
import logging
import signal
import sys
from argparse import Namespace
from dataclasses import asdict
from typing import Any, TextIO

from nnetbuild.errors import InputError, NnetbuildError, WorkerError, quoted
from nnetbuild.jobs import control
from nnetbuild.jobs.logs import Logs
from nnetbuild.jobs.names import find_job, job_folders
from nnetbuild.jobs.record import Job, Status

log = logging.getLogger(__name__)


def run_status(arguments: Namespace) -> None:
    if arguments.job is None:
        rows = _all_jobs()
    else:
        job = find_job(arguments.job)
        rows = [(job, control.status_of(job))]
    if arguments.json:
        facts = [_facts(*row) for row in rows]
        print(json.dumps(facts if arguments.job is None else facts[0], indent=2))
    elif rows:
        _print_table(rows)
    else:
        log.info("there are no jobs")


def _all_jobs() -> list[tuple[Job, Status]]:
    """One damaged record, or a Slurm that is down, must not hide the other jobs."""
    rows = []
    for folder in job_folders().values():
        job = None
        try:
            job = Job.read(folder)
            rows.append((job, control.status_of(job)))
        except NnetbuildError as error:
            log.warning("%s", error)
            rows += [(job, Status("unknown"))] if job else []
    return sorted(rows, key=lambda row: row[0].submitted)


def _facts(job: Job, status: Status) -> dict[str, Any]:
    return {
        "name": job.name,
        **asdict(status),
        "backend": job.cluster.backend,
        "id": job.id,
        "workers": job.cluster.worker_count,
        "submitted": job.submitted,
        "dir": str(job.work),
    }


def _print_table(rows: list[tuple[Job, Status]]) -> None:
    table = [["JOB", "BACKEND", "WORKERS", "STATE", "DIR"]]
    for job, status in rows:
        backend = f"{job.cluster.backend} {job.id or ''}"
        work = quoted(str(job.work), 4096)[1:-1]
        table.append([job.name, backend, str(job.cluster.worker_count), str(status), work])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        print("  ".join(map(str.ljust, cells, widths)).rstrip())


def run_logs(arguments: Namespace) -> None:
    if arguments.lines is not None and arguments.lines < 0:
        raise InputError(f"-n is {arguments.lines}, but must be at least 0", "nnetbuild logs")
    job = find_job(arguments.job)
    if arguments.follow:
        follow(job, sys.stdout, arguments.lines)
    else:
        Logs(job, sys.stdout.write, arguments.lines).show(headings=True)


def follow(job: Job, stream: TextIO, last: int | None = None) -> None:
    """Show the logs until the job ends, and fail as it does."""
    logs, waiting_for = Logs(job, stream.write, last), ""
    try:
        for status in control.watch(job):
            logs.show(whole_lines=not status.has_ended)
            stream.flush()
            if status.state == "queued" and status.detail != waiting_for:
                waiting_for = status.detail
                log.info("%s: %s", job.name, status)
    except KeyboardInterrupt:
        message = f"{job.name}: the job goes on; 'nnetbuild cancel' stops it"
        raise WorkerError(message, 128 + signal.SIGINT) from None
    if status.exit_code:
        raise WorkerError(f"{job.name}: {status}", status.exit_code)
    log.info("%s: %s", job.name, status)


def run_cancel(arguments: Namespace) -> None:
    job = find_job(arguments.job)
    status = control.cancel(job)
    log.info("%s: %s%s", job.name, "" if status.state == "cancelled" else "already ended: ", status)
