"""The local back end: a supervisor in a session of its own, so that it outlives the terminal."""

import os
import signal
import socket
import subprocess
from contextlib import suppress

from nnetbuild.errors import InputError, quoted
from nnetbuild.jobs.backends.protocol import Backend
from nnetbuild.jobs.record import Job, Status

# The shell ends at once, so a caller that lives on is left no child to wait for.
_START_IN_BACKGROUND = 'log=$1; shift; "$@" >>"$log" 2>&1 & echo $!'


class LocalBackend(Backend):
    """Runs a job on this machine. Its id is that of the supervisor's process."""

    title = "this machine"
    kaldi_launcher = "run.pl"
    has_devices_here = True
    has_numeric_ids = True

    def start(self, job: Job, lock: int) -> str:
        shell = subprocess.run(
            ["/bin/sh", "-c", _START_IN_BACKGROUND, "sh", job.log, *job.supervisor_command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            pass_fds=[lock],  # The supervisor holds it for as long as it lives.
            check=True,
        )
        return shell.stdout.decode().strip()

    def observe(self, job: Job, job_id: str, recorded: Status) -> Status:
        if job.is_locked():
            return recorded
        return recorded.failed("its supervisor was killed, or the machine restarted")

    def cancel(self, job: Job, job_id: str) -> None:
        if job.host != socket.gethostname():
            problem = f"job {quoted(job.name)} runs on {job.host}; cancel it there"
            raise InputError(problem, "nnetbuild")
        with suppress(ProcessLookupError):
            os.kill(int(job_id), signal.SIGTERM)
