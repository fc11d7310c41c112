"""The commands `status`, `logs` and `cancel`. None of them needs torch."""

import json
import logging
import signal
import sys
from argparse import Namespace
from dataclasses import asdict
from typing import Any, NamedTuple, TextIO

from nnetbuild.errors import InputError, NnetbuildError, WorkerError, quoted
from nnetbuild.jobs import control
from nnetbuild.jobs.logs import LogPrinter
from nnetbuild.jobs.names import find_job, job_folders
from nnetbuild.jobs.record import Job, Status
from nnetbuild.parallel.launch import SIGNAL_EXIT_BASE

log = logging.getLogger(__name__)

_TABLE_HEADINGS = ["JOB", "BACKEND", "WORKERS", "STATE", "DIR"]
_LONGEST_PATH = 4096


class _Listing(NamedTuple):
    """A job, as `status` shows it."""

    job: Job
    status: Status

    def as_json(self) -> dict[str, Any]:
        """Return the object that `--json` prints. Users' scripts rely on its keys and types."""
        return {
            "name": self.job.name,
            **asdict(self.status),
            "backend": self.job.cluster.backend,
            "id": self.job.id_for_json,
            "workers": self.job.cluster.worker_count,
            "submitted": self.job.submitted,
            "dir": str(self.job.work),
        }

    def as_row(self) -> list[str]:
        """Return a cell for each of the table's headings."""
        job = self.job
        backend = f"{job.cluster.backend} {job.id or ''}"
        printable_work = quoted(str(job.work), _LONGEST_PATH).removeprefix("'").removesuffix("'")
        return [job.name, backend, str(job.cluster.worker_count), str(self.status), printable_work]


def run_status(arguments: Namespace) -> None:
    """Print the status of one job or of all the user's jobs, as a table or as JSON."""
    wants_all = arguments.job is None
    if wants_all:
        listings = _list_all_jobs()
    else:
        job = find_job(arguments.job)
        listings = [_Listing(job, control.current_status(job))]
    if arguments.json:
        objects = [listing.as_json() for listing in listings]
        print(json.dumps(objects if wants_all else objects[0], indent=2))
    elif listings:
        _print_table([_TABLE_HEADINGS, *(listing.as_row() for listing in listings)])
    else:
        log.info("there are no jobs")


def _list_all_jobs() -> list[_Listing]:
    """Return the jobs, oldest first. A damaged record or a silent back end hides no other job."""
    listings = []
    for folder in job_folders().values():
        try:
            job = Job.read(folder)
        except NnetbuildError as error:
            log.warning("%s", error)
            continue
        listings.append(_Listing(job, _status_or_unknown(job)))
    return sorted(listings, key=lambda listing: listing.job.submitted)


def _status_or_unknown(job: Job) -> Status:
    try:
        return control.current_status(job)
    except NnetbuildError as error:
        log.warning("%s", error)
        return Status("unknown")


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        print("  ".join(cells).rstrip())


def run_logs(arguments: Namespace) -> None:
    """Print a job's logs as they are, or follow them to its end."""
    if arguments.lines is not None and arguments.lines < 0:
        raise InputError(f"-n is {arguments.lines}, but must be at least 0", "nnetbuild logs")
    job = find_job(arguments.job)
    if arguments.follow:
        follow(job, sys.stdout, arguments.lines)
    else:
        if job.remote_work:
            _status_or_unknown(job)  # Asking brings its logs up to date.
        LogPrinter(job, sys.stdout, arguments.lines).print_new_lines(all_headings=True)


def follow(job: Job, stream: TextIO, last_lines: int | None = None) -> None:
    """Copy a job's logs to `stream` until it ends. Raise WorkerError unless it completes.

    With `last_lines`, start that many lines before the present end of each log.
    """
    printer = LogPrinter(job, stream, last_lines)
    waiting_for = ""
    try:
        for status in control.watch(job):
            printer.print_new_lines(whole_lines=not status.has_ended)
            stream.flush()
            if status.state == "queued" and status.detail != waiting_for:
                waiting_for = status.detail
                log.info("%s: %s", job.name, status)
    except KeyboardInterrupt:
        message = f"{job.name}: the job goes on; 'nnetbuild cancel' stops it"
        raise WorkerError(message, SIGNAL_EXIT_BASE + signal.SIGINT) from None
    if status.exit_code:
        raise WorkerError(f"{job.name}: {status}", status.exit_code)
    log.info("%s: %s", job.name, status)


def run_cancel(arguments: Namespace) -> None:
    """Cancel a job, wait for it to end, and say how it did."""
    job = find_job(arguments.job)
    status = control.cancel(job)
    if status.state == "cancelled":
        log.info("%s: %s", job.name, status)
    else:
        log.info("%s: already ended: %s", job.name, status)
