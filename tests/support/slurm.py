"""A real one-node Slurm on loopback, as the fixture `slurm`. Mark its tests with SLURM_GROUP."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.requirements import missing

SLURM_GROUP = pytest.mark.xdist_group("slurm")

_PATH = f"{os.environ['PATH']}:/usr/sbin"
_PROGRAMS = ("mungekey", "munged", "slurmctld", "slurmd", "sbatch")
# Jobs start without delay, and a job in the partition `urgent` pre-empts the others:
# at once, or after a grace time for those in `gentle`.
_SCHEDULING = """
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=2
PartitionName=gentle Nodes=ALL GraceTime=600
"""


def until(condition, seconds=60):
    """Wait until `condition` gives a true value, and return that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


class Slurm:
    """Runs Slurm's commands against the cluster that the file `conf` describes."""

    def __init__(self, conf):
        self.conf = conf
        self.environment = os.environ | {"SLURM_CONF": str(conf), "PATH": _PATH}

    def __call__(self, *command, check=True):
        """Run one of Slurm's commands, and return its standard output."""
        result = subprocess.run(
            list(map(str, command)), env=self.environment, capture_output=True, check=False
        )
        assert not (check and result.returncode), result.stderr
        return result.stdout.decode(errors="replace").strip()

    def state(self, job_id):
        """Return a job's state, such as PENDING."""
        return self("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T")

    def hurry(self, job_id):
        """Start a job as soon as it is requeued. Slurm would hold it back for two minutes."""
        until(lambda: self.state(job_id) == "PENDING")
        time.sleep(1)  # Within the second that it ended, a node refuses the job.
        self("scontrol", "update", f"JobId={job_id}", "StartTime=now")

    def clear(self):
        """Cancel every job, and wait until the queue is empty."""
        self("scancel", "--user=root")
        until(lambda: not self("squeue", "--noheader"))


def _free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextmanager
def _daemon(server, name, *arguments):
    with (server.conf.parent / f"{name}.log").open("ab") as log:
        process = subprocess.Popen(
            [name, *arguments], env=server.environment, stdout=log, stderr=log
        )
    try:
        yield
    finally:
        process.kill()
        process.wait()


def _write_conf(template, folder):
    text = template.read_text().replace("@DIR@", str(folder))
    text = text.replace("@HOST@", socket.gethostname().partition(".")[0])
    for key, port in zip(("SlurmctldPort", "SlurmdPort"), _free_ports(2), strict=True):
        text = re.sub(f"{key}=.*", f"{key}={port}", text)
    conf = folder / "slurm.conf"
    conf.write_text(text + _SCHEDULING)
    return conf


@pytest.fixture(scope="session")
def slurm_server(shared):
    """The running daemons, with a socket, a key and ports that nothing else uses."""
    if not all(shutil.which(name, path=_PATH) for name in _PROGRAMS):
        missing("needs Slurm and munge; run .ci/install_slurm.sh")
    if os.geteuid():
        missing("needs root, to start Slurm's daemons")
    with ExitStack() as stack:
        # Not under pytest's folder: a socket's path must be short, and munge's open to all.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        folder.chmod(0o755)
        server = Slurm(_write_conf(shared / "slurm.conf", folder))
        server("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        stack.enter_context(
            _daemon(server, "munged", "--foreground", f"--socket={folder}/munge.sock", *files)
        )
        until((folder / "munge.sock").exists)
        stack.enter_context(_daemon(server, "slurmctld", "-D"))
        until(lambda: "UP" in server("scontrol", "ping", check=False))
        stack.enter_context(_daemon(server, "slurmd", "-D"))
        until(lambda: server("sinfo", "--noheader", "--format=%T", check=False) == "idle")
        yield server


@pytest.fixture
def slurm(slurm_server, monkeypatch):
    """Points Slurm's commands at the server, and leaves its queue empty."""
    monkeypatch.setenv("SLURM_CONF", str(slurm_server.conf))
    yield slurm_server
    slurm_server.clear()
