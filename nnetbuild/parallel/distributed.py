"""A team of several processes, on torch.distributed, as torchrun's environment describes it."""

import logging
import os
import re
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Concatenate, NamedTuple

import torch
from torch import distributed

from nnetbuild.errors import InputError, NnetbuildError
from nnetbuild.io.reads import Reads, note_reads_of_another, noting_reads, outside_cache
from nnetbuild.parallel.devices import use_threads
from nnetbuild.parallel.team import Arguments, Result, Team

log = logging.getLogger(__name__)  # The only log that is heard from every worker.

_START_TIMEOUT = timedelta(minutes=10)
_STEP_TIMEOUT = timedelta(minutes=30)
# For the leader's own stages. A worker that dies is noticed at once, as its connections close.
_IDLE_TIMEOUT = timedelta(days=7)
_LOST_PEER = re.compile("gloo|nccl|connection (closed|reset)", re.IGNORECASE)


class _Call(NamedTuple):
    """What the leader asks the others to do."""

    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    threads: int


class DistributedTeam(Team):
    """A team of processes. Making one waits until all of them have joined."""

    def __init__(self) -> None:
        if os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        try:
            distributed.init_process_group("gloo", timeout=_START_TIMEOUT)
        except ValueError as error:
            raise InputError(f"WORLD_SIZE is set, but not as torchrun sets it: {error}") from None
        self.size = distributed.get_world_size()
        self.rank = distributed.get_rank()
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank))
        self.unreported_reads: Reads = {}  # What this worker has read for the leader.
        self._group = distributed.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)
        self.ranks_by_node = self._find_nodes()
        neighbours = next(ranks for ranks in self.ranks_by_node if self.rank in ranks)
        os.environ["LOCAL_WORLD_SIZE"] = str(len(neighbours))  # Not every launcher sets it.

    def _find_nodes(self) -> list[list[int]]:
        """Return the ranks on each node. Containers on one machine may share its name."""
        node = socket.gethostname(), self.rank - self.local_rank
        ranks = defaultdict(list)
        for rank, its_node in enumerate(self.from_leader(self.gather(node))):
            ranks[its_node].append(rank)
        return list(ranks.values())

    def call_others(
        self,
        function: Callable[Concatenate[Team, Arguments], object],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> None:
        self.from_leader(_Call(function, args, kwargs, torch.get_num_threads()))

    def collect_reads(self) -> None:
        for reads in self.together(_hand_over_reads):
            note_reads_of_another(reads)

    def follow(self) -> None:
        """Make each call that the leader sends, until it dismisses the team."""
        call: _Call | None
        while call := self.from_leader(None):
            use_threads(call.threads)
            with noting_reads() as reads:
                call.function(self, *call.args, **call.kwargs)
            self.unreported_reads = outside_cache(reads) | self.unreported_reads
            del call  # Its arguments may be large.

    def dismiss(self) -> None:
        """Tell the others that there is no more work. Only the leader calls this."""
        self.from_leader(None)

    def gather(self, value: Result) -> list[Result]:
        values: list[Any] = [None] * self.size if self.leads else []
        distributed.gather_object(value, values or None, dst=0, group=self._group)
        return values

    def from_leader(self, value: Result) -> Result:
        values = [value]
        distributed.broadcast_object_list(values, src=0, group=self._group)
        return values[0]

    def add_up(self, *numbers: float) -> Sequence[float]:
        totals = torch.tensor(numbers, dtype=torch.float64)
        distributed.all_reduce(totals)
        return totals.tolist()


def _hand_over_reads(team: Team) -> list[Reads]:
    assert isinstance(team, DistributedTeam)
    reads, team.unreported_reads = team.unreported_reads, {}
    return team.gather(reads)


def group_for(device: torch.device, team: Team) -> Any:
    """Make the process group for tensors on this kind of device. Every worker must call this."""
    backend = "gloo"
    if device.type == "cuda":
        (sharing,) = team.add_up(float(team.local_rank >= torch.cuda.device_count()))
        if not sharing:  # NCCL takes only one process on each GPU.
            backend = "nccl"
        elif team.leads:
            log.warning("there are more workers than GPUs, which is slower than one for each")
    return distributed.new_group(backend=backend, timeout=_STEP_TIMEOUT)


def run_in_team(command: Callable[[Team], object]) -> None:
    """Join the team. Run `command` if this process leads, and otherwise do as the leader asks."""
    try:
        team = DistributedTeam()
        log.info("worker %d of %d, on %s", team.rank, team.size, socket.gethostname())
        if team.leads:
            command(team)
            team.dismiss()
        else:
            log.setLevel(logging.INFO)
            logging.getLogger("nnetbuild").setLevel(logging.ERROR)  # The leader says it all.
            team.follow()
        team.add_up(0)  # No connection may close while another worker still reads from it.
        distributed.destroy_process_group()
    except RuntimeError as error:
        if not (isinstance(error, distributed.DistError) or _LOST_PEER.search(str(error))):
            raise
        time.sleep(1)  # The worker that failed must be the first to exit, with its own code.
        raise NnetbuildError(
            f"worker {os.environ.get('RANK')} lost touch with another, whose output may say why; "
            f"run the same command to go on. torch says: {str(error).strip()}"
        ) from None
