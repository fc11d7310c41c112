"""A third back end, to show that one class and one line in the table are all that it takes.

Like a pod, its job has a word for an id and a log outside its folder, and is started again by
the back end. Run as a program, this file is the job's supervisor, with that line in the table.
"""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from nnetbuild.jobs import supervisor
from nnetbuild.jobs.backends import BACKENDS
from nnetbuild.jobs.backends.protocol import Backend, run_workers_here
from nnetbuild.parallel.launch import Placement

# It runs its arguments for as long as they leave the file `requeued` in the slot.
_DAEMON = """
slot=$1; shift
(
    while
        "$@" & echo $! >"$slot/pid"
        wait
        rm "$slot/requeued" 2>/dev/null
    do :; done
    touch "$slot/ended"
) >"$slot/output" 2>&1 &
"""


class SpoolBackend(Backend):
    title = "the spool"
    honoured_keys = ("gpus", "memory", "max_requeues")
    kaldi_launcher = "spool.pl"

    def fit_resources(self, cluster, threads):
        return replace(cluster, memory=cluster.memory or "1G")

    def start(self, job, lock):
        slot = self._slot(job)
        slot.mkdir(parents=True)
        command = [sys.executable, __file__, job.folder]
        subprocess.run(["/bin/sh", "-c", _DAEMON, "sh", slot, *command], check=True)
        return f"spooled-{job.name}"

    def observe(self, job, job_id, recorded):
        assert job_id == f"spooled-{job.name}"
        if (self._slot(job) / "ended").exists():
            return recorded.failed("the spool says that its supervisor was killed")
        return recorded

    def cancel(self, job, job_id):
        os.kill(int((self._slot(job) / "pid").read_text()), signal.SIGTERM)

    def log_files(self, job):
        return super().log_files(job) | {"job": self._slot(job) / "output"}

    def run_workers(self, job, attempt):
        print(f"the spool starts the workers with {job.cluster.memory}", flush=True)
        return run_workers_here(job, attempt, Placement(job.cluster.worker_count))

    def requeue_or_end(self, job, ended):
        if ended.state != "stopped" or ended.attempts > job.cluster.max_requeues:
            return ended
        (self._slot(job) / "requeued").touch()
        return ended.queued("back in the spool")

    def _slot(self, job):
        return Path(os.environ["SPOOL"], job.name)


if __name__ == "__main__":
    BACKENDS["spool"] = "__main__:SpoolBackend"
    sys.exit(supervisor.main(*sys.argv[1:]))
