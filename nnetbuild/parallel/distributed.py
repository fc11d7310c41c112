"""A team of several processes, on torch.distributed, as torchrun's environment describes it."""

import logging
import os
import re
import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from nnetbuild.errors import InputError, NnetbuildError
from nnetbuild.parallel.devices import use_threads
from nnetbuild.parallel.team import P, Result, Team, working_as

log = logging.getLogger(__name__)

_START_TIMEOUT = timedelta(minutes=10)
_STEP_TIMEOUT = timedelta(minutes=30)
# For the leader's own stages. A worker that dies is noticed at once, as its connections close.
_IDLE_TIMEOUT = timedelta(days=7)
_LOST_PEER = re.compile("gloo|nccl|connection (closed|reset)", re.IGNORECASE)


class DistributedTeam(Team):
    def __init__(self) -> None:
        if os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        try:
            distributed.init_process_group("gloo", timeout=_START_TIMEOUT)
        except ValueError as error:
            raise InputError(f"WORLD_SIZE is set, but not as torchrun sets it: {error}") from None
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank))
        self._group = distributed.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)

    def together(self, function: Callable[P, Result], *args: P.args, **kwargs: P.kwargs) -> Result:
        self.from_leader((function, args, kwargs, torch.get_num_threads()))
        return function(*args, **kwargs)

    def follow(self) -> None:
        call: Any
        while call := self.from_leader(None):
            function, args, kwargs, threads = call
            use_threads(threads)
            function(*args, **kwargs)

    def gather(self, value: Result, *, everywhere: bool) -> list[Result]:
        values: list[Any] = [None] * self.size if everywhere or self.leads else []
        if everywhere:
            distributed.all_gather_object(values, value, self._group)
        else:
            distributed.gather_object(value, values or None, 0, self._group)
        return values

    def from_leader(self, value: Result) -> Result:
        values = [value]
        distributed.broadcast_object_list(values, 0, self._group)
        return values[0]

    def add_up(self, *numbers: float) -> Sequence[float]:
        totals = torch.tensor(numbers, dtype=torch.float64)
        distributed.all_reduce(totals)
        return totals.tolist()


def group_for(device: torch.device) -> Any:
    """For all workers at once: the process group that carries tensors on this kind of device."""
    backend = "nccl" if device.type == "cuda" else "gloo"
    return distributed.new_group(backend=backend, timeout=_STEP_TIMEOUT)


def run_in_team(command: Callable[[], object]) -> None:
    """Run `command` if this process leads, and otherwise do what the leader asks."""
    try:
        with working_as(own := DistributedTeam()):
            log.info("worker %d of %d, on %s", own.rank, own.size, socket.gethostname())
            if own.leads:
                command()
                own.from_leader(None)
            else:
                log.setLevel(logging.INFO)
                logging.getLogger("nnetbuild").setLevel(logging.ERROR)  # The leader says it all.
                own.follow()
            own.add_up(0)  # No connection may close while another worker still reads from it.
            distributed.destroy_process_group()
    except RuntimeError as error:
        if not (isinstance(error, distributed.DistError) or _LOST_PEER.search(str(error))):
            raise
        time.sleep(1)  # The worker that failed must be the first to exit, with its own code.
        raise NnetbuildError(
            f"worker {os.environ.get('RANK')} lost touch with another, whose output says why; "
            "run the same command to go on"
        ) from None
