"""A job's folder, `WORK/jobs/NAME`.

`job.json` says what to run, and `submit` writes it. `status.json` says how far the job is, and
its supervisor writes it. `cancel` leaves a separate mark, so no writer undoes another.
"""

import fcntl
import json
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from nnetbuild.errors import InputError
from nnetbuild.interpreter import module_command
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.confinement import confined_to
from nnetbuild.io.locks import is_running, lacks_locks
from nnetbuild.io.text import read_text
from nnetbuild.jobs.backends import BACKENDS, load_backend
from nnetbuild.jobs.settings import ClusterSettings
from nnetbuild.settings import changed_values
from nnetbuild.signals import STOPPED

if TYPE_CHECKING:
    from nnetbuild.jobs.backends.protocol import Backend

RECORD_VERSION = 2  # It added Kubernetes. Other jobs are still written as version 1.
RECORD_FILE = "job.json"
JOBS_FOLDER = "jobs"

_STATUS_FILE = "status.json"
_LOCK_FILE = ".lock"
_BACKENDS_OF_VERSION_1 = (None, "local", "slurm")
_NUMERIC_ID = re.compile("[1-9][0-9]*")
_TOO_NEW = "a newer nnetbuild submitted this job; upgrade to use it"
_DAMAGED = "this job's record is damaged; delete its folder"

# "unknown" is never recorded: a list of jobs shows it where the back end does not answer.
State = Literal["queued", "running", "completed", "failed", "cancelled", "stopped", "unknown"]


@dataclass(frozen=True)
class Status:
    """How far a job is. The methods give a later status, with the same count of attempts."""

    state: State = "queued"
    exit_code: int | None = None  # Set once the job has ended.
    detail: str = ""
    attempts: int = 0  # How many times its supervisor has started.

    @property
    def has_ended(self) -> bool:
        """Whether the job will never run again."""
        return self.exit_code is not None

    def queued(self, detail: str) -> "Status":
        """Return the status of a job that waits for an attempt."""
        return Status("queued", None, detail, self.attempts)

    def completed(self) -> "Status":
        """Return the status of a job whose workers have all finished."""
        return Status("completed", 0, "", self.attempts)

    def failed(self, detail: str, exit_code: int = 1) -> "Status":
        """Return the status of a job that has failed for the reason in `detail`."""
        return Status("failed", exit_code, detail, self.attempts)

    def stopped(self, detail: str) -> "Status":
        """Return the status of an interrupted job, whose work goes on if it is submitted again."""
        return Status("stopped", STOPPED, detail, self.attempts)

    def cancelled(self) -> "Status":
        """Return the status of a job that a user has ended."""
        return Status("cancelled", 1, "", self.attempts)

    def __str__(self) -> str:
        text: str = self.state
        if self.state == "failed":
            text += f" with exit code {self.exit_code}"
        if self.attempts > 1:
            text += f", attempt {self.attempts}"
        if self.detail:
            text += f" ({self.detail})"
        return text


@dataclass(frozen=True, kw_only=True)
class Job:
    """What was submitted, and the files in its folder."""

    folder: Path
    name: str
    submitted: str  # The time, in ISO 8601.
    host: str  # The machine that it was submitted on.
    command: list[str]  # What each worker runs.
    first_attempt: list[str]  # Further arguments, which a requeued job must not repeat.
    cluster: ClusterSettings
    id: str | None = None  # What its back end knows it by, once that has taken it.
    remote_work: str | None = None  # The work directory, if this machine does not see it.

    @classmethod
    def read(cls, folder: Path) -> "Job":
        """Return the job in `folder`. A damaged or too new record raises InputError."""
        path = folder / RECORD_FILE
        with _reading_fields(path) as fields:
            cluster = ClusterSettings(**fields.pop("cluster"))
            if cluster.backend is not None and cluster.backend not in BACKENDS:
                raise InputError(_TOO_NEW, path)
            stored_id = fields.pop("id", None)
            job_id = None if stored_id is None else str(stored_id)
            job = cls(folder=folder, cluster=cluster, id=job_id, **fields)
        if job.id is not None and job.backend.has_numeric_ids and not _NUMERIC_ID.fullmatch(job.id):
            raise InputError(_DAMAGED, path)
        return job

    def write(self) -> None:
        """Write `job.json`, atomically."""
        _write_json(self.folder / RECORD_FILE, self.to_json())

    def to_json(self) -> str:
        """Return the text of `job.json`."""
        fields: dict[str, Any] = {
            "name": self.name,
            "submitted": self.submitted,
            "host": self.host,
            "command": self.command,
            "first_attempt": self.first_attempt,
            "cluster": changed_values(self.cluster),
            "id": self.id_for_json,
        }
        if self.cluster.backend in _BACKENDS_OF_VERSION_1:
            return _to_json(fields, version=1)
        return _to_json(fields | {"remote_work": self.remote_work}, RECORD_VERSION)

    def read_status(self) -> Status:
        """Return the recorded status, which is out of date if the supervisor was killed."""
        with _reading_fields(self.folder / _STATUS_FILE) as fields:
            return Status(**fields)

    def write_status(self, status: Status) -> None:
        """Write `status.json`, atomically."""
        _write_json(self.folder / _STATUS_FILE, _to_json(asdict(status), version=1))

    @property
    def backend(self) -> "Backend":
        """The back end that the job was submitted to."""
        return load_backend(self.cluster.backend)

    @property
    def id_for_json(self) -> str | int | None:
        """The id as the record and `status --json` give it: a number, if the back end's all are."""
        if self.id is not None and self.backend.has_numeric_ids:
            return int(self.id)
        return self.id

    @property
    def supervisor_command(self) -> list[str]:
        """The command that the back end must run for each attempt."""
        return [*module_command("nnetbuild.jobs.supervisor"), str(self.folder)]

    def worker_command(self, attempt: int) -> list[str]:
        """Return what each worker runs in an attempt. They are counted from 1."""
        return self.command + self.first_attempt if attempt == 1 else self.command

    @property
    def work(self) -> Path:
        """The work directory of the job's recipe."""
        return Path(self.remote_work) if self.remote_work else self.folder.parent.parent

    @property
    def cancel_mark(self) -> Path:
        """The file that exists once the user has cancelled the job."""
        return self.folder / "cancelled"

    @property
    def log(self) -> Path:
        """The file for what the supervisor and the back end say."""
        return self.folder / "job.log"

    def worker_log(self, rank: int) -> Path:
        """Return the file for a worker's output and errors."""
        return self.folder / f"worker{rank}.log"

    @contextmanager
    def locked(self) -> Iterator[int]:
        """Hold the job's lock, and yield its descriptor. A process that inherits it holds it on."""
        with (self.folder / _LOCK_FILE).open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError as error:
                if not lacks_locks(error):
                    raise
            yield lock.fileno()

    def is_locked(self) -> bool:
        """Return whether `submit`, or a process that inherited its lock, is still alive."""
        try:
            with (self.folder / _LOCK_FILE).open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        except OSError as error:
            if not lacks_locks(error):
                raise
            return self._seems_alive()
        return False

    def _seems_alive(self) -> bool:
        """Guess from a local job's process id what its lock would have told."""
        if self.id is None or self.host != socket.gethostname():
            return True
        return is_running(int(self.id))


def _to_json(fields: dict[str, Any], version: int) -> str:
    # As ASCII, because a path need not be valid UTF-8.
    return json.dumps({"version": version} | fields, indent=2)


def _write_json(path: Path, text: str) -> None:
    with confined_to(path.parent):
        write_lines(path, [text])


@contextmanager
def _reading_fields(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a file's fields, less its version. If they do not fit their use, it is damaged."""
    try:
        fields = json.loads(read_text(path))
        if fields.pop("version") > RECORD_VERSION:
            raise InputError(_TOO_NEW, path)
        yield fields
    except (json.JSONDecodeError, AttributeError, KeyError, TypeError):
        raise InputError(_DAMAGED, path) from None
