"""Starting, watching and cancelling a job, on whichever back end it has."""

import logging
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from nnetbuild.errors import InputError, NnetbuildError, quoted
from nnetbuild.io.atomic import write_bytes
from nnetbuild.io.confinement import confined_to, require_inside
from nnetbuild.jobs.backends import load_backend
from nnetbuild.jobs.backends.protocol import BackendError
from nnetbuild.jobs.names import claim_name, release_name, stand_in_for
from nnetbuild.jobs.record import JOBS_FOLDER, RECORD_FILE, Job, Status
from nnetbuild.jobs.settings import ClusterSettings

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_MIN_SECONDS_BETWEEN_QUESTIONS = 0.3
_MAX_SECONDS_BETWEEN_QUESTIONS = 10
_PATIENCE_SECONDS = 600  # With a back end that does not answer.


@dataclass(frozen=True, kw_only=True)
class Request:
    """A job that has no folder yet."""

    work: Path
    cluster: ClusterSettings
    # It is given the job's new folder to fill, and returns the command of a worker.
    prepare: Callable[[Path], Sequence[str]]
    name: str | None = None
    first_attempt: Sequence[str] = ()  # Arguments that are added until the job is requeued.
    is_remote: bool = False  # Whether this machine lacks `work`.

    @property
    def work_here(self) -> Path:
        """The directory of this machine in which the job's folder is made."""
        return stand_in_for(self.work) if self.is_remote else self.work


def start(request: Request) -> Job:
    """Queue a job and return it. If that fails, nothing is left behind."""
    _refuse_if_busy(request)
    cluster = load_backend(request.cluster.backend).pin_destination(request.cluster)
    with ExitStack() as undo:
        job = _new_job(replace(request, cluster=cluster), undo)
        with job.locked() as lock:
            job.write_status(Status())
            job.write()  # The supervisor may read it before the id is known.
            job = replace(job, id=job.backend.start(job, lock))
            job.write()
        undo.pop_all()
    return job


def describe(request: Request) -> str:
    """Return what `start` would send to the back end, and leave nothing behind."""
    with ExitStack() as undo:
        job = _new_job(request, undo)
        job.write_status(Status())
        return job.backend.describe(job)


def _refuse_if_busy(request: Request) -> None:
    for record in (request.work_here / JOBS_FOLDER).glob(f"*/{RECORD_FILE}"):
        job = Job.read(record.parent)
        status = current_status(job)
        if not status.has_ended:
            raise InputError(
                f"job {quoted(job.name)} is {status.state} in this directory; wait for it, "
                "cancel it, or choose another --dir",
                request.work,
            )


def _new_job(request: Request, undo: ExitStack) -> Job:
    """Return a job with a name and a filled folder, both of which `undo` removes."""
    work = request.work_here
    require_inside(work / JOBS_FOLDER)
    new_parents = [path for path in (work / JOBS_FOLDER, work, *work.parents) if not path.exists()]
    folder = claim_name(request.name, work)
    undo.callback(_remove_job, folder, new_parents)
    return Job(
        folder=folder,
        name=folder.name,
        submitted=datetime.now(UTC).isoformat(timespec="milliseconds"),
        host=socket.gethostname(),
        command=list(request.prepare(folder)),
        first_attempt=list(request.first_attempt),
        cluster=request.cluster,
        remote_work=str(request.work) if request.is_remote else None,
    )


def _remove_job(folder: Path, new_parents: Sequence[Path]) -> None:
    release_name(folder.name)
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        for parent in new_parents:
            parent.rmdir()


def current_status(job: Job) -> Status:
    """Return the recorded status as the back end corrects it: a killed job records no end."""
    recorded = job.read_status()
    if recorded.has_ended:
        return recorded
    observed = _observe(job, recorded)
    if not observed.has_ended:
        return observed
    latest = job.read_status()
    if latest.has_ended:  # It ended while the back end was asked.
        return latest
    final = observed.cancelled() if job.cancel_mark.exists() else observed
    # A back end soon forgets, so keep its answer, unless the folder is somebody else's.
    with suppress(InputError, OSError):
        job.write_status(final)
    return final


def _observe(job: Job, recorded: Status) -> Status:
    """Ask the back end about a job, which `submit` may still be handing to it."""
    if job.id is None:
        if job.is_locked():
            return recorded
        job = Job.read(job.folder)  # `submit` may have finished since the record was read.
    if job.id is None:
        return recorded.failed("submit was interrupted")
    return job.backend.observe(job, job.id, recorded)


def watch(job: Job) -> Iterator[Status]:
    """Yield the job's status several times a second, and last of all the final one."""
    started_at = time.monotonic()
    last_answer_at = started_at
    next_question_at = started_at
    recorded = job.read_status()
    status = recorded
    while not status.has_ended:
        previously_recorded = recorded
        recorded = job.read_status()
        now = time.monotonic()
        if now >= next_question_at or recorded != previously_recorded:
            next_question_at = now + _seconds_between_questions(now - started_at)
            try:
                status = current_status(job)
                last_answer_at = now
            except BackendError as error:
                if now - last_answer_at > _PATIENCE_SECONDS:
                    raise
                log.warning("%s; trying again", error)
        if not status.has_ended:
            yield status
            time.sleep(_TICK_SECONDS)
    yield status


def _seconds_between_questions(seconds_watched: float) -> float:
    """Ask ever more rarely, since a back end's controller may serve a whole cluster."""
    pause = _MIN_SECONDS_BETWEEN_QUESTIONS + seconds_watched / 10
    return min(pause, _MAX_SECONDS_BETWEEN_QUESTIONS)


def cancel(job: Job) -> Status:
    """Stop a job for good, wait while its workers checkpoint, and return its final status."""
    status = current_status(job)
    if status.has_ended:
        return status
    with confined_to(job.folder):
        write_bytes(job.cancel_mark, b"")
    if job.id is not None:  # Otherwise the supervisor finds the mark as it starts.
        try:
            job.backend.cancel(job, job.id)
        except (NnetbuildError, OSError):
            job.cancel_mark.unlink(missing_ok=True)
            raise
    *_, final = watch(job)
    return final
