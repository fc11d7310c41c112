"""Starting, watching and cancelling a job, on whichever back end it has."""

import logging
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from nnetbuild.errors import InputError, NnetbuildError, quoted
from nnetbuild.jobs import local, names, slurm
from nnetbuild.jobs.record import JOBS_FOLDER, RECORD_FILE, Job, Status
from nnetbuild.jobs.settings import ClusterSettings
from nnetbuild.jobs.supervisor import supervisor_command

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_MAX_SECONDS_BETWEEN_QUESTIONS = 10  # Slurm's controller serves a whole cluster.
_PATIENCE_SECONDS = 600  # With a controller that does not answer.


def start(
    work: Path,
    cluster: ClusterSettings,
    prepare: Callable[[Path], Sequence[str]],
    name: str | None = None,
    first_attempt: Sequence[str] = (),
) -> Job:
    """Queue a job, or leave nothing. `prepare` fills its folder, and gives a worker's command."""
    _refuse_if_busy(work)
    made = [folder for folder in (work / JOBS_FOLDER, work, *work.parents) if not folder.exists()]
    folder = names.claim(name, work)
    try:
        job = Job(
            folder=folder,
            name=folder.name,
            submitted=datetime.now(UTC).isoformat(timespec="milliseconds"),
            host=socket.gethostname(),
            command=list(prepare(folder)),
            first_attempt=list(first_attempt),
            cluster=cluster,
        )
        with job.held() as lock:
            job.write_status(Status())
            job.write()
            if cluster.backend == "slurm":
                job = replace(job, id=slurm.start(job, supervisor_command(job)))
            else:
                job = replace(job, id=local.start(job, supervisor_command(job), lock))
            job.write()
    except BaseException:
        names.release(folder.name)
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            for empty in made:
                empty.rmdir()
        raise
    return job


def _refuse_if_busy(work: Path) -> None:
    for record in (work / JOBS_FOLDER).glob(f"*/{RECORD_FILE}"):
        job = Job.read(record.parent)
        if not (status := status_of(job)).has_ended:
            raise InputError(
                f"job {quoted(job.name)} is {status.state} in this directory; wait for it, "
                "cancel it, or choose another --dir",
                work,
            )


def status_of(job: Job) -> Status:
    """The record, corrected by the back end: a job that is killed cannot write its own end."""
    recorded = job.read_status()
    if recorded.has_ended:
        return recorded
    if job.id is None:
        if job.is_held():
            return recorded
        job = Job.read(job.folder)
    if job.id is None:
        seen = recorded.ended("failed", 1, "submit was interrupted")
    elif job.cluster.backend == "slurm":
        seen = slurm.observe(job, job.id, recorded)
    else:
        seen = local.observe(job, recorded)
    if not seen.has_ended:
        return seen
    if (latest := job.read_status()).has_ended:  # It ended while we asked.
        return latest
    seen = seen.cancelled() if job.cancel_mark.exists() else seen
    with suppress(InputError, OSError):  # Slurm soon forgets. The job may be somebody else's.
        job.write_status(seen)
    return seen


def watch(job: Job) -> Iterator[Status]:
    """Yield the status several times a second, and last of all the final one."""
    started = answered = due = time.monotonic()
    status = recorded = job.read_status()
    while not status.has_ended:
        previous, recorded = recorded, job.read_status()
        if (now := time.monotonic()) >= due or recorded != previous:
            due = now + min(_MAX_SECONDS_BETWEEN_QUESTIONS, 0.3 + (now - started) / 10)
            try:
                status, answered = status_of(job), now
            except slurm.SlurmError as error:
                if now - answered > _PATIENCE_SECONDS:
                    raise
                log.warning("%s; trying again", error)
        if not status.has_ended:
            yield status
            time.sleep(_TICK_SECONDS)
    yield status


def cancel(job: Job) -> Status:
    """Stop a job for good, and wait until its workers have had their chance to checkpoint."""
    if (status := status_of(job)).has_ended:
        return status
    job.cancel_mark.touch()
    try:
        if job.id is not None and job.cluster.backend == "slurm":
            slurm.cancel(job.id)
        elif job.id is not None:
            local.cancel(job, job.id)
    except (NnetbuildError, OSError):
        job.cancel_mark.unlink(missing_ok=True)
        raise
    *_, status = watch(job)
    return status
