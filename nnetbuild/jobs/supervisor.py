"""The program that a back end starts. It runs a job's workers, and records how they ended.

    python -m nnetbuild.jobs.supervisor FOLDER [NODE_ARGUMENT ...]

With further arguments it runs only one node's workers, for the back end that gave them.
A queued job holds this module's path, so the module cannot simply move.
"""

import logging
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from nnetbuild.errors import NnetbuildError
from nnetbuild.jobs.record import Job, Status
from nnetbuild.parallel.launch import Outcome, on_stop_signal
from nnetbuild.signals import STOPPED

log = logging.getLogger(__name__)


def main(folder: str, *node_arguments: str) -> int:
    """Supervise the job in `folder`, or one of its nodes, and return the exit code."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%F %T")
    try:
        job = Job.read(Path(folder))
        return _run_node(job, node_arguments) if node_arguments else _run_attempt(job)
    except (NnetbuildError, OSError) as error:
        log.error("%s", error)
        return 1


def _run_attempt(job: Job) -> int:
    """Run the workers once, record the job's status before and after, and return their code."""
    running = Status("running", attempts=job.read_status().attempts + 1)
    received_signals: list[int] = []
    # Requeuing sends a signal, which must not end this process before it has written the status.
    with on_stop_signal(received_signals.append):
        job.write_status(running)
        log.info("attempt %d started on %s", running.attempts, socket.gethostname())
        try:
            if received_signals or job.cancel_mark.exists():
                outcome = Outcome(STOPPED, "no worker had started")
            else:
                outcome = job.backend.run_workers(job, running.attempts)
        except OSError as error:
            outcome = Outcome(1, f"the workers could not start: {error}")
        status = _conclude(job, running, outcome)
        job.write_status(status)
        log.info("%s", status)
        _block_late_signals()
    return outcome.exit_code


def _conclude(job: Job, running: Status, outcome: Outcome) -> Status:
    """Return the job's status after an attempt. The back end may requeue an unfinished job."""
    if outcome.exit_code == 0:
        return running.completed()
    if job.cancel_mark.exists():
        return running.cancelled()
    if outcome.exit_code == STOPPED:
        ended = running.stopped(outcome.detail)
    else:
        ended = running.failed(outcome.detail, outcome.exit_code)
    return job.backend.requeue_or_end(job, ended)


def _run_node(job: Job, arguments: Sequence[str]) -> int:
    with on_stop_signal(lambda _: None):  # The node must live to report how its workers ended.
        exit_code = job.backend.run_node(job, arguments)
        _block_late_signals()
    return exit_code


def _block_late_signals() -> None:
    """Python drops its handlers as it exits, and a death by signal would look like a failure."""
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGUSR1))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
