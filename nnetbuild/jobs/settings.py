"""Where a submitted recipe runs."""

import re
from dataclasses import dataclass
from pathlib import Path

from nnetbuild.errors import InputError, quoted
from nnetbuild.settings import setting

_TIME = re.compile(r"(?:([0-9]{1,4})-)?([0-9]{1,7}(?::[0-9]{1,2}){0,2})")
_MEMORY = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([MGT]?)B?", re.IGNORECASE)
_MEGABYTES = {"": 1, "M": 1, "G": 2**10, "T": 2**20}

SLURM_NAMES = ("partition", "account", "qos", "constraint")
SLURM_ONLY = ("nodes", "gpus", "cpus", "memory", "time", *SLURM_NAMES, "max_requeues")


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    backend: str | None = setting(
        None,
        "Whether submit uses this machine (local, the default) or slurm",
        choices=("local", "slurm"),
    )
    workers: int | None = setting(
        None, "Over all nodes. Default: one for each GPU, or node", at_least=1, at_most=4096
    )
    nodes: int | None = setting(None, "Default: 1", at_least=1, at_most=4096)
    gpus: int | None = setting(None, "On each node", at_least=0, at_most=64)
    cpus: int | None = setting(
        None, "For each worker. Default: the recipe's threads, or 1", at_least=1, at_most=4096
    )
    memory: str | None = setting(None, "For each worker, such as 4G", aliases=("mem",))
    time: str | None = setting(None, "Until it is requeued: minutes, H:MM:SS or D-HH:MM:SS")
    partition: str | None = setting(None, "As in sbatch")
    account: str | None = setting(None, "As in sbatch")
    qos: str | None = setting(None, "As in sbatch")
    constraint: str | None = setting(None, "As in sbatch")
    grace: int = setting(60, "Seconds that workers get to checkpoint", at_least=1, at_most=65535)
    max_requeues: int = setting(20, "Times that the job may requeue itself", at_least=0)
    cmd: str | None = setting(None, "Kaldi's way to say these, such as 'slurm.pl --gpu 1'")
    cmd_file: Path | None = setting(
        None, "A file that sets train_cmd. Default: any cmd.sh beside the recipe, or here"
    )

    def __post_init__(self) -> None:
        if self.time is not None:
            seconds(self.time)
        if self.memory is not None:
            megabytes(self.memory)
        for name in SLURM_NAMES:
            if (text := getattr(self, name)) is not None and not (text and text.isprintable()):
                raise InputError(f"{name} cannot be {quoted(text)}")
        if self.cmd is not None and self.cmd_file:
            raise InputError("give cmd or cmd_file, not both")

    @property
    def node_count(self) -> int:
        return self.nodes or 1

    @property
    def worker_count(self) -> int:
        return self.workers or self.node_count * (self.gpus or 1)

    @property
    def workers_per_node(self) -> int:
        return self.worker_count // self.node_count


def seconds(time: str) -> int:
    """A time in one of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if match := _TIME.fullmatch(time):
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        total = sum(part * unit for part, unit in zip(parts, units, strict=False))
        if total := total + int(match[1] or 0) * 86400:
            return total
    raise InputError(f"time must be like 90 (minutes), 1:30:00 or 2-00:00:00, not {quoted(time)}")


def megabytes(memory: str) -> int:
    match = _MEMORY.fullmatch(memory)
    if match and (size := round(float(match[1]) * _MEGABYTES[match[2].upper()])):
        return size
    raise InputError(f"memory must be like 500M or 4G, not {quoted(memory)}")
