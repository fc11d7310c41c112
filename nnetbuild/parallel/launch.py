"""One machine's workers: starting them with torchrun's environment, and stopping them together.

torchrun itself exits with 1 whatever a worker's code was, and does not pass SIGUSR1 on.
"""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

from nnetbuild.signals import STOPPED, on_signals

PROGRAM: Sequence[str] = (sys.executable, "-m", "nnetbuild")
LOOPBACK = "127.0.0.1"

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_GRACE_AFTER_FAILURE = 2.0  # Short, since the others may be waiting for the dead one.
_PR_SET_PDEATHSIG = 1


class Outcome(NamedTuple):
    exit_code: int = 0
    detail: str = ""


def free_port(address: str = LOOPBACK) -> int:
    with socket.socket() as probe:
        probe.bind((address, 0))
        return int(probe.getsockname()[1])


@dataclass(frozen=True)
class Placement:
    """This machine's place among a job's."""

    workers: int  # On each node.
    nodes: int = 1
    node: int = 0
    address: str = LOOPBACK
    port: int = field(default_factory=free_port)

    @property
    def ranks(self) -> range:
        return range(self.node * self.workers, (self.node + 1) * self.workers)

    def environment(self, rank: int) -> dict[str, str]:
        values = {
            "RANK": rank,
            "WORLD_SIZE": self.nodes * self.workers,
            "LOCAL_RANK": rank % self.workers,
            "LOCAL_WORLD_SIZE": self.workers,
            "MASTER_ADDR": self.address,
            "MASTER_PORT": self.port,
        }
        return {name: str(value) for name, value in values.items()}


def run_workers(arguments: Sequence[str], count: int, *, grace: float = 60) -> Outcome:
    """Run `nnetbuild ARGUMENTS` as `count` workers on this terminal.

    The code is 0 or the first failing one, which is 128 + N for a worker killed by signal N.
    """
    return supervise([*PROGRAM, *arguments], Placement(count), grace)


def supervise(
    command: Sequence[str],
    placement: Placement,
    grace: float,
    *,
    threads: int | None = None,
    log_of: Callable[[int], Path] | None = None,
) -> Outcome:
    """Run the workers until all have ended. A signal to stop is passed on to them."""
    environment = dict(os.environ)
    if threads:
        environment["OMP_NUM_THREADS"] = str(threads)
    elif placement.workers > 1:  # Or each would take every core.
        environment.setdefault("OMP_NUM_THREADS", str(max(1, _cores() // placement.workers)))
    events: SimpleQueue[tuple[int | None, int]] = SimpleQueue()  # An exit, or with None a signal.
    running: dict[int, subprocess.Popen[bytes]] = {}

    def watch(rank: int, process: subprocess.Popen[bytes]) -> None:
        events.put((rank, process.wait()))

    with on_stop_signal(lambda number: events.put((None, number))), ExitStack() as stack:
        for rank in placement.ranks:
            output = stack.enter_context(log_of(rank).open("ab")) if log_of else None
            running[rank] = subprocess.Popen(
                command,
                env=environment | placement.environment(rank),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
                preexec_fn=_dying_with_parent(),
            )
            stack.callback(_kill_group, running[rank])
        # A thread for each, so that the first to fail is told from those that it takes down.
        for item in running.items():
            threading.Thread(target=watch, args=item, daemon=True).start()
        return _wait(running, events, grace)


def _wait(
    running: dict[int, subprocess.Popen[bytes]],
    events: SimpleQueue[tuple[int | None, int]],
    grace: float,
) -> Outcome:
    outcome, received = Outcome(), 0
    deadline: float | None = None

    def stop(number: int, seconds: float) -> float:
        if deadline is not None:
            return min(deadline, time.monotonic() + seconds)
        for process in running.values():
            process.send_signal(number)
        return time.monotonic() + seconds

    while running:
        try:
            wait = None if deadline is None else max(0, deadline - time.monotonic())
            rank, number = events.get(timeout=wait)
        except Empty:
            late = f"worker {min(running)} did not stop in time, and was killed"
            return outcome if outcome.exit_code not in (0, STOPPED) else _stopped(received, late)
        if rank is None:
            is_impatient = number == received == signal.SIGINT
            received = number
            passed_on = signal.SIGTERM if number == signal.SIGHUP else number
            deadline = stop(passed_on, 0 if is_impatient else grace)
            continue
        del running[rank]
        if number and not outcome.exit_code:
            outcome = Outcome(exit_code(number), f"worker {rank} {ending(number)}")
            if received and outcome.exit_code - 128 in _STOP_SIGNALS:  # It had no handler yet.
                outcome = _stopped(received, outcome.detail)
            is_orderly = outcome.exit_code in (STOPPED, 128 + signal.SIGINT)
            deadline = stop(signal.SIGTERM, grace if is_orderly else _GRACE_AFTER_FAILURE)
    return outcome


def _stopped(received: int, detail: str) -> Outcome:
    return Outcome(128 + received if received == signal.SIGINT else STOPPED, detail)


def exit_code(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode


def ending(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with {returncode}"
    hint = ", as when memory runs out" if returncode == -signal.SIGKILL else ""
    return f"was killed by signal {-returncode}{hint}"


def on_stop_signal(handle: Callable[[int], object]) -> AbstractContextManager[None]:
    return on_signals(_STOP_SIGNALS, handle)


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    """A worker, and whatever it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _dying_with_parent() -> Callable[[], object] | None:
    """If this process is killed, nothing else would ever stop its workers."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
