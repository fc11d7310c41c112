"""A job's folder, `WORK/jobs/NAME`.

`job.json` says what to run, and only `submit` writes it. `status.json` says how far the job is,
and its supervisor writes it. `cancel` leaves a mark of its own, so no writer undoes another.
"""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nnetbuild.errors import InputError
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.text import read_text
from nnetbuild.jobs.settings import ClusterSettings
from nnetbuild.settings import changed_values

RECORD_VERSION = 1
RECORD_FILE = "job.json"
JOBS_FOLDER = "jobs"
_STATUS_FILE = "status.json"


@dataclass(frozen=True)
class Status:
    state: str = "queued"  # Then running, and at last completed, failed, cancelled or stopped.
    exit_code: int | None = None  # Set once the job has ended.
    detail: str = ""
    attempts: int = 0

    @property
    def has_ended(self) -> bool:
        return self.exit_code is not None

    def ended(self, state: str, exit_code: int, detail: str = "") -> "Status":
        return Status(state, exit_code, detail, self.attempts)

    def cancelled(self) -> "Status":
        return self.ended("cancelled", 1)

    def __str__(self) -> str:
        text = f"failed with exit code {self.exit_code}" if self.state == "failed" else self.state
        attempt = f", attempt {self.attempts}" if self.attempts > 1 else ""
        return f"{text}{attempt}{f' ({self.detail})' if self.detail else ''}"


@dataclass(frozen=True, kw_only=True)
class Job:
    folder: Path
    name: str
    submitted: str
    host: str
    command: list[str]  # What each worker runs.
    first_attempt: list[str]  # Further arguments, which a requeued job must not repeat.
    cluster: ClusterSettings
    id: int | None = None  # Slurm's job, or the local supervisor's process.

    @classmethod
    def read(cls, folder: Path) -> "Job":
        with _fields(folder / RECORD_FILE) as fields:
            return cls(folder=folder, cluster=ClusterSettings(**fields.pop("cluster")), **fields)

    def write(self) -> None:
        fields = {key: value for key, value in vars(self).items() if key != "folder"}
        _write(self.folder / RECORD_FILE, fields | {"cluster": changed_values(self.cluster)})

    def read_status(self) -> Status:
        with _fields(self.folder / _STATUS_FILE) as fields:
            return Status(**fields)

    def write_status(self, status: Status) -> None:
        _write(self.folder / _STATUS_FILE, asdict(status))

    @property
    def work(self) -> Path:
        return self.folder.parent.parent

    @property
    def cancel_mark(self) -> Path:
        return self.folder / "cancelled"

    @property
    def log(self) -> Path:
        """What the supervisor and Slurm say."""
        return self.folder / "job.log"

    def worker_log(self, rank: int) -> Path:
        return self.folder / f"worker{rank}.log"

    @contextmanager
    def held(self) -> Iterator[int]:
        """A locked descriptor, which shows that `submit` or a local supervisor is alive."""
        with (self.folder / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock.fileno()

    def is_held(self) -> bool:
        try:
            with (self.folder / ".lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False


def _write(path: Path, fields: dict[str, Any]) -> None:
    # As ASCII, because a path need not be valid UTF-8.
    write_lines(path, [json.dumps({"version": RECORD_VERSION} | fields, indent=2)])


@contextmanager
def _fields(path: Path) -> Iterator[dict[str, Any]]:
    try:
        fields = json.loads(read_text(path))
        if fields.pop("version") > RECORD_VERSION:
            raise InputError("a newer nnetbuild submitted this job; upgrade to use it", path)
        yield fields
    except (json.JSONDecodeError, AttributeError, KeyError, TypeError):
        raise InputError("this job's record is damaged; delete its folder", path) from None
