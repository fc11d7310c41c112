"""The program of every pod. A submitted Job holds this module's path, so it cannot simply move.

    python -m nnetbuild.jobs.backends.kubernetes.pod FOLDER [ARCHIVE]

ARCHIVE holds the job's FOLDER, if the submitter could not put that on the volume. Pod 0 records
the job's status, and its exit code decides the Job's. When a pod is deleted, all workers stop.
The other pods then keep their nodes, and wait for its replacement.
"""

import asyncio
import logging
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from nnetbuild.errors import InputError, NnetbuildError
from nnetbuild.jobs.backends.kubernetes.meeting import gather_pods, lead_attempt, take_part, unless
from nnetbuild.jobs.backends.kubernetes.relay import Relay
from nnetbuild.jobs.record import RECORD_FILE, Job, Status
from nnetbuild.parallel.launch import Outcome, free_port
from nnetbuild.signals import STOPPED

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


class Pod:
    """One of a job's pods, as the variables in its manifest describe it."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._index = int(os.environ["JOB_COMPLETION_INDEX"])
        self._leads = self._index == 0
        self._own_address = os.environ["POD_IP"]
        self._leader_address = os.environ["MASTER_ADDR"]
        self._port = int(os.environ["MASTER_PORT"])
        self._deleted = asyncio.Event()

    async def run(self) -> int:
        """Work until the job ends or the pod is deleted, and return the pod's exit code."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._deleted.set)
        logging.basicConfig(
            filename=self._job.log if self._leads else None,
            level=logging.INFO,
            format="%(asctime)s %(message)s",
            datefmt="%F %T",
        )
        relay = Relay(self._job, self._logs_to_relay())
        roles = [self._work(), self._lead()] if self._leads else [self._work()]
        all_roles = asyncio.gather(*roles)
        while not all_roles.done():
            await asyncio.wait([all_roles], timeout=_POLL_SECONDS)
            relay.print_news()
        all_roles.result()
        return self._exit_code(self._job.read_status())

    def _logs_to_relay(self) -> dict[str, Path]:
        logs = self._job.backend.log_files(self._job)
        if self._leads:
            return logs
        count = self._job.cluster.workers_per_node
        ranks = range(self._index * count, (self._index + 1) * count)
        own_paths = [self._job.worker_log(rank) for rank in ranks]
        return {heading: path for heading, path in logs.items() if path in own_paths}

    def _goes_on(self) -> bool:
        return not (self._deleted.is_set() or self._job.read_status().has_ended)

    async def _work(self) -> None:
        while self._goes_on():
            await take_part(self._job, self._index, self._leader_address, self._port, self._deleted)
            await asyncio.sleep(_POLL_SECONDS)

    async def _lead(self) -> None:
        job = self._job
        pod_count = job.cluster.node_count
        while self._goes_on():
            self._record(job.read_status().queued(f"its pods are joining {self._leader_address}"))
            links = await unless(
                self._deleted, gather_pods(pod_count, self._own_address, self._port)
            )
            if links is None:
                return
            running = Status("running", attempts=job.read_status().attempts + 1)
            job.write_status(running)
            log.info("attempt %d started on %d pod(s)", running.attempts, pod_count)
            outcome = await lead_attempt(links, running.attempts, free_port(address=""))
            self._record(self._conclude(running, outcome))

    def _conclude(self, running: Status, outcome: Outcome) -> Status:
        """Return the status after an attempt. A cancelled job ends only when its Job has gone."""
        if outcome.exit_code == 0:
            return running.completed()
        if outcome.exit_code != STOPPED:
            return running.failed(outcome.detail, outcome.exit_code)
        if running.attempts > self._job.cluster.max_requeues and not self._job.cancel_mark.exists():
            return running.stopped(
                "it reached --max-requeues (cluster.max_requeues); submit it again"
            )
        return running.queued(outcome.detail)

    def _record(self, status: Status) -> None:
        log.info("%s", status)
        self._job.write_status(status)

    def _exit_code(self, status: Status) -> int:
        """Return STOPPED if the pod is to be replaced. Kubernetes ends the Job on 1 or 2."""
        if not status.has_ended:
            return STOPPED
        if status.exit_code == 0 or not self._leads:
            return 0
        return InputError.exit_code if status.exit_code == InputError.exit_code else 1


def main(folder: str, archive: str | None = None) -> int:
    """Run a pod of the job in `folder`, and return its exit code."""
    try:
        return asyncio.run(Pod(_open_job(Path(folder), archive)).run())
    except (NnetbuildError, OSError) as error:
        print(error, file=sys.stderr)
        return error.exit_code if isinstance(error, NnetbuildError) else 1


def _open_job(folder: Path, archive: str | None) -> Job:
    if archive is not None and not folder.exists():
        _unpack(archive, folder)
    if not (folder / RECORD_FILE).exists():
        raise InputError(
            "is not on the pod's volume. If the machine that submits has the volume at PATH, give "
            "--volume CLAIM:PATH. If it has not, give a --dir whose first folder it does not have",
            folder,
        )
    return Job.read(folder)


def _unpack(archive: str, folder: Path) -> None:
    """Make `folder` appear whole. Every pod may try this at the same time."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        unpacked = Path(scratch, folder.name)
        shutil.unpack_archive(archive, unpacked)
        try:
            unpacked.rename(folder)
        except OSError:
            if not folder.exists():
                raise


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
