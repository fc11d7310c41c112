"""What a back end must say and do, so that no other module asks which one a job has."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Protocol

from nnetbuild.errors import InputError, NnetbuildError
from nnetbuild.jobs.record import Job, Status
from nnetbuild.jobs.settings import ClusterSettings
from nnetbuild.parallel.launch import Outcome, Placement, run_node_workers


class BackendError(NnetbuildError):
    """A back end could not be reached, or failed at a request. Asking again may work."""


class Backend(Protocol):
    """A place where jobs run. A subclass sets `title`, and writes `start`, `observe` and `cancel`.

    The rest has defaults, which suit a single node that never requeues a job. A back end keeps
    no state, since each command that deals with a job is a new process.
    """

    # What messages call it, as in "the job asks Slurm for GPUs".
    title: ClassVar[str]
    # The fields of ClusterSettings that it honours, besides `workers` and `grace`.
    honoured_keys: ClassVar[Sequence[str]] = ()
    # The script that stands for it in Kaldi's `train_cmd`, if there is one.
    kaldi_launcher: ClassVar[str | None] = None
    # Whether a `cmd.sh` that the user did not name is read, once this back end has been chosen.
    looks_for_cmd_sh: ClassVar[bool] = False
    # Whether the submitting machine has the job's devices, so that they can be checked at once.
    has_devices_here: ClassVar[bool] = False
    # Whether its ids are always whole numbers. JSON then holds them as numbers.
    has_numeric_ids: ClassVar[bool] = False

    # These run in the user's commands.

    def fit_resources(self, cluster: ClusterSettings, threads: int | None) -> ClusterSettings:
        """Return `cluster` with the gaps filled that depend on the recipe's `threads`."""
        return cluster

    def shares_files(self, cluster: ClusterSettings, work: Path) -> bool:
        """Return whether this machine sees the job's `work`. If not, the job is remote.

        A remote job's folder is kept elsewhere on this machine. `start` must send it to the job,
        and `observe` must bring back the logs.
        """
        return True

    def pin_destination(self, cluster: ClusterSettings) -> ClusterSettings:
        """Return `cluster` with what finds the job again, even if the user's defaults change."""
        return cluster

    def describe(self, job: Job) -> str:
        """Return what `start` would send, for `--dry-run`. This must need no cluster."""
        raise InputError(f"there are no manifests to print for {self.title}", "--dry-run")

    @abstractmethod
    def start(self, job: Job, lock: int) -> str:
        """Arrange for `job.supervisor_command` to run, and return the job's id.

        `lock` is the open descriptor of the job's lock, which a process here may inherit.
        A job that is refused raises InputError.
        """

    @abstractmethod
    def observe(self, job: Job, job_id: str, recorded: Status) -> Status:
        """Return the true status of a job whose `recorded` status says that it has not ended."""

    @abstractmethod
    def cancel(self, job: Job, job_id: str) -> None:
        """Have SIGTERM sent to the supervisor, or take the job out of the queue. Do not wait."""

    def log_files(self, job: Job) -> dict[str, Path]:
        """Return the job's logs by their headings, in order. They need not exist yet."""
        ranks = range(job.cluster.worker_count)
        return {"job": job.log} | {f"worker {rank}": job.worker_log(rank) for rank in ranks}

    # These run inside the job, in its supervisor.

    def run_workers(self, job: Job, attempt: int) -> Outcome:
        """Run all of the job's workers to their end, and pass on any signal to stop."""
        return run_workers_here(job, attempt, Placement(job.cluster.worker_count))

    def run_node(self, job: Job, arguments: Sequence[str]) -> int:
        """Run one node's share of the workers, and return the exit code for its supervisor.

        To come here, a back end starts `job.supervisor_command` on a node, with `arguments` of
        its choice added.
        """
        raise NnetbuildError(f"{self.title} runs a job on one node only")

    def requeue_or_end(self, job: Job, ended: Status) -> Status:
        """Return the status to record after an attempt that failed or was stopped.

        That is `ended`, unless the back end knows better or has queued the job again.
        """
        return ended


def run_workers_here(job: Job, attempt: int, placement: Placement) -> Outcome:
    """Run those of the job's workers that `placement` puts on this node, each with its log."""
    return run_node_workers(
        job.worker_command(attempt),
        placement,
        grace=job.cluster.grace,
        threads=job.cluster.cpus,
        log_of_rank=job.worker_log,
    )
