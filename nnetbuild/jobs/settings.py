"""The settings that say where a submitted recipe runs, and with what resources."""

import re
from dataclasses import dataclass
from pathlib import Path

from nnetbuild.errors import InputError, quoted
from nnetbuild.jobs.backends import BACKENDS
from nnetbuild.settings import setting

# The keys that choose among a cluster's queues and nodes. A back end gets them as written.
QUEUE_KEYS = ("partition", "account", "qos", "constraint")
KUBERNETES_KEYS = (
    "image",
    "context",
    "namespace",
    "volume",
    "secret",
    "service_account",
    "node_selector",
)

_TIME = re.compile(r"(?:(?P<days>[0-9]{1,4})-)?(?P<clock>[0-9]{1,7}(?::[0-9]{1,2}){0,2})")
_MINUTE = 60
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR
_MEMORY = re.compile(r"(?P<amount>[0-9]{1,9}(?:\.[0-9]+)?) ?(?P<unit>[MGT]?)B?", re.IGNORECASE)
_MEGABYTES_PER_UNIT = {"": 1, "M": 1, "G": 2**10, "T": 2**20}
_OBJECT_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    """A recipe's `cluster` section. Each back end lists the keys that it honours."""

    backend: str | None = setting(
        None,
        "Where submit runs the job. Default: local, this machine",
        choices=BACKENDS.keys(),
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
    image: str | None = setting(None, "For Kubernetes: a container image that has nnetbuild")
    context: str | None = setting(None, "Of the kubeconfig. Default: its current one")
    namespace: str | None = setting(None, "Default: the context's")
    volume: str | None = setting(
        None, "The volume claim that holds the work directory: CLAIM, or CLAIM:PATH to mount it at"
    )
    secret: str | None = setting(None, "The name of a Secret, whose keys become pods' variables")
    service_account: str | None = setting(None, "The pods' own, as for a private registry")
    node_selector: str | None = setting(None, "Labels that nodes must have: KEY=VALUE,KEY=VALUE")
    grace: int = setting(60, "Seconds that workers get to checkpoint", at_least=1, at_most=65535)
    max_requeues: int = setting(20, "Times that the job may requeue itself", at_least=0)
    cmd: str | None = setting(None, "Kaldi's way to say these, such as 'slurm.pl --gpu 1'")
    cmd_file: Path | None = setting(
        None, "A file that sets train_cmd. Default: any cmd.sh beside the recipe, or here"
    )

    def __post_init__(self) -> None:
        if self.time is not None:
            parse_seconds(self.time)
        if self.memory is not None:
            parse_megabytes(self.memory)
        for key in ("namespace", "secret", "service_account"):
            if (name := getattr(self, key)) is not None:
                _check_object_name(name, key)
        if self.volume is not None:
            parse_volume(self.volume)
        if self.node_selector is not None:
            parse_labels(self.node_selector)
        for key in (*QUEUE_KEYS, "image", "context"):
            text = getattr(self, key)
            if text is not None and not (text and text.isprintable()):
                raise InputError(f"{key} cannot be {quoted(text)}")
        if self.cmd is not None and self.cmd_file:
            raise InputError("give cmd or cmd_file, not both")

    @property
    def node_count(self) -> int:
        """The number of nodes, which is 1 unless it was given."""
        return self.nodes or 1

    @property
    def worker_count(self) -> int:
        """The number of workers over all nodes: by default one for each GPU, or for each node."""
        return self.workers or self.node_count * (self.gpus or 1)

    @property
    def workers_per_node(self) -> int:
        """Each node's equal share of the workers."""
        return self.worker_count // self.node_count


def parse_seconds(time: str) -> int:
    """Return the seconds in a time of one of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M, D-H:M:S."""
    if match := _TIME.fullmatch(time):
        counts = [int(count) for count in match["clock"].split(":")]
        starts_with_hours = match["days"] is not None or len(counts) == 3
        units = (_HOUR, _MINUTE, 1) if starts_with_hours else (_MINUTE, 1)
        seconds = int(match["days"] or 0) * _DAY
        seconds += sum(count * unit for count, unit in zip(counts, units, strict=False))
        if seconds > 0:
            return seconds
    raise InputError(f"time must be like 90 (minutes), 1:30:00 or 2-00:00:00, not {quoted(time)}")


def parse_volume(volume: str) -> tuple[str, Path | None]:
    """Return the claim in CLAIM or CLAIM:PATH, and the path if there is one."""
    claim, colon, path = volume.partition(":")
    _check_object_name(claim, "volume")
    if colon and not (path.startswith("/") and Path(path).name):
        raise InputError(f"volume must be like work or work:/mnt/work, not {quoted(volume)}")
    return claim, Path(path) if colon else None


def parse_labels(selector: str) -> dict[str, str]:
    """Return the labels in KEY=VALUE,KEY=VALUE."""
    labels = {}
    for item in selector.split(","):
        key, equals, value = item.partition("=")
        if not (key.strip() and equals):
            raise InputError(f"node_selector must be like KEY=VALUE, not {quoted(item)}")
        labels[key.strip()] = value.strip()
    return labels


def _check_object_name(name: str, key: str) -> None:
    if not _OBJECT_NAME.fullmatch(name):  # It is not repeated, since it may be a credential.
        raise InputError(
            f"{key} must be the name of an object in Kubernetes: lower-case letters and digits, "
            "with '-' or '.' between them"
        )


def parse_megabytes(memory: str) -> int:
    """Return the megabytes (of 2**20 bytes) in a size such as 500M or 1.5G. M is the default."""
    if match := _MEMORY.fullmatch(memory):
        megabytes = round(float(match["amount"]) * _MEGABYTES_PER_UNIT[match["unit"].upper()])
        if megabytes > 0:
            return megabytes
    raise InputError(f"memory must be like 500M or 4G, not {quoted(memory)}")
