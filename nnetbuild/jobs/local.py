"""The local back end: a supervisor in a session of its own, so that it outlives the terminal."""

import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from nnetbuild.errors import InputError, quoted
from nnetbuild.jobs.record import Job, Status


def start(job: Job, supervisor: Sequence[str], lock: int) -> int:
    # The shell ends at once, so a caller that lives on is left no child to wait for.
    script = 'log=$1; shift; "$@" >>"$log" 2>&1 & echo $!'
    shell = subprocess.run(
        ["/bin/sh", "-c", script, "sh", job.log, *supervisor],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        pass_fds=[lock],
        check=True,
    )
    return int(shell.stdout)


def observe(job: Job, recorded: Status) -> Status:
    if job.is_held():
        return recorded
    return recorded.ended("failed", 1, "its supervisor was killed, or the machine restarted")


def cancel(job: Job, process: int) -> None:
    if job.host != socket.gethostname():
        raise InputError(f"job {quoted(job.name)} runs on {job.host}; cancel it there", "nnetbuild")
    with suppress(ProcessLookupError):
        os.kill(process, signal.SIGTERM)
