"""One machine's workers: starting them with torchrun's environment, and stopping them together.

torchrun itself exits with 1 whatever a worker's code was, and does not pass SIGUSR1 on.
"""

import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

from nnetbuild.interpreter import module_command
from nnetbuild.parallel.processes import core_count, hook_to_die_with_parent
from nnetbuild.signals import STOPPED, on_signals

PROGRAM: Sequence[str] = tuple(module_command("nnetbuild"))
SIGNAL_EXIT_BASE = 128  # As in a shell, a death by signal N gives the exit code 128 + N.

_LOOPBACK = "127.0.0.1"
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_INTERRUPTED = SIGNAL_EXIT_BASE + signal.SIGINT
_GRACE_AFTER_FAILURE = 2.0  # Seconds. Few, since the others may be waiting for the dead one.


class Outcome(NamedTuple):
    """How a set of workers ended: 0, or the first failure's exit code and a phrase about it."""

    exit_code: int = 0
    detail: str = ""

    @classmethod
    def of_process(cls, name: str, returncode: int) -> "Outcome":
        """Return the outcome for a `Popen.returncode`. The phrase calls the process `name`."""
        if returncode >= 0:
            return cls(returncode, f"{name} exited with {returncode}")
        signal_number = -returncode
        detail = f"{name} was killed by signal {signal_number}"
        if signal_number == signal.SIGKILL:
            detail += ", as when memory runs out"
        return cls(SIGNAL_EXIT_BASE + signal_number, detail)


def free_port(address: str = _LOOPBACK) -> int:
    """Return a TCP port that is free just now on `address`, or on every address for ""."""
    with socket.socket() as probe:
        probe.bind((address, 0))
        _, port = probe.getsockname()
        return int(port)


@dataclass(frozen=True)
class Placement:
    """This machine's place among a job's nodes, and where the workers meet their leader."""

    workers_per_node: int
    node_count: int = 1
    node_index: int = 0
    leader_address: str = _LOOPBACK
    leader_port: int = field(default_factory=free_port)

    @property
    def ranks(self) -> range:
        """The ranks of the workers on this node."""
        first_rank = self.node_index * self.workers_per_node
        return range(first_rank, first_rank + self.workers_per_node)

    def torchrun_variables(self, rank: int) -> dict[str, str]:
        """Return the environment variables that torchrun would give the worker of this rank."""
        return {
            "RANK": str(rank),
            "WORLD_SIZE": str(self.node_count * self.workers_per_node),
            "LOCAL_RANK": str(rank % self.workers_per_node),
            "LOCAL_WORLD_SIZE": str(self.workers_per_node),
            "MASTER_ADDR": self.leader_address,
            "MASTER_PORT": str(self.leader_port),
        }


def on_stop_signal(handle: Callable[[int], object]) -> AbstractContextManager[None]:
    """Return a context in which a signal to stop calls `handle` with its number, and no more."""
    return on_signals(_STOP_SIGNALS, handle)


def run_workers(arguments: Sequence[str], count: int, *, grace: float = 60) -> Outcome:
    """Run `nnetbuild ARGUMENTS` as `count` workers on this terminal, and return how they ended."""
    return run_node_workers([*PROGRAM, *arguments], Placement(count), grace=grace)


def run_node_workers(
    command: Sequence[str],
    placement: Placement,
    *,
    grace: float,
    threads: int | None = None,
    log_of_rank: Callable[[int], Path] | None = None,
) -> Outcome:
    """Run `command` as each of this node's workers, and return how they ended.

    A signal to stop is passed on to them, and those still there after `grace` seconds are killed.
    Each gets `threads`, or else its share of the cores. It appends its output to the file that
    `log_of_rank` gives, or else writes to this process's streams.
    """
    environment = _environment_with_threads(threads, placement.workers_per_node)
    monitor = _Monitor(grace)
    with on_stop_signal(monitor.note_signal), ExitStack() as cleanup:
        for rank in placement.ranks:
            output = cleanup.enter_context(log_of_rank(rank).open("ab")) if log_of_rank else None
            process = subprocess.Popen(
                command,
                env=environment | placement.torchrun_variables(rank),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
                preexec_fn=hook_to_die_with_parent(),
            )
            cleanup.callback(_kill_with_descendants, process)
            monitor.add_worker(rank, process)
        return monitor.wait()


class _WorkerExit(NamedTuple):
    rank: int
    returncode: int


class _Monitor:
    """Waits for workers, and stops them all when one fails or this process is told to stop."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._events: SimpleQueue[_WorkerExit | signal.Signals] = SimpleQueue()
        self._outcome = Outcome()
        self._last_signal: signal.Signals | None = None
        self._deadline: float | None = None  # Set once the workers have been told to stop.

    def add_worker(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        """Have `wait` wait for this process too."""
        self._running[rank] = process

    def note_signal(self, number: int) -> None:
        """Leave a signal for `wait` to act on. This is safe to call in a signal handler."""
        self._events.put(signal.Signals(number))

    def wait(self) -> Outcome:
        """Return once all workers have ended, or their time to stop is up."""
        # A thread for each, so that the first to fail is told from those that it takes down.
        for rank, process in self._running.items():
            threading.Thread(target=self._note_exit, args=(rank, process), daemon=True).start()
        while self._running:
            try:
                event = self._events.get(timeout=self._seconds_left())
            except Empty:
                return self._outcome_at_deadline()
            if isinstance(event, _WorkerExit):
                self._handle_exit(event.rank, event.returncode)
            else:
                self._handle_signal(event)
        return self._outcome

    def _note_exit(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        self._events.put(_WorkerExit(rank, process.wait()))

    def _seconds_left(self) -> float | None:
        if self._deadline is None:
            return None
        return max(0, self._deadline - time.monotonic())

    def _handle_signal(self, received: signal.Signals) -> None:
        is_second_interrupt = received == self._last_signal == signal.SIGINT
        self._last_signal = received
        passed_on = signal.SIGTERM if received == signal.SIGHUP else received
        self._stop_workers(passed_on, seconds=0 if is_second_interrupt else self._grace)

    def _handle_exit(self, rank: int, returncode: int) -> None:
        del self._running[rank]
        is_first_failure = returncode != 0 and self._outcome.exit_code == 0
        if not is_first_failure:
            return
        outcome = Outcome.of_process(f"worker {rank}", returncode)
        died_of_stop_signal = outcome.exit_code - SIGNAL_EXIT_BASE in _STOP_SIGNALS
        if died_of_stop_signal and self._last_signal is not None:  # It had no handler yet.
            outcome = self._stopped(outcome.detail)
        self._outcome = outcome
        is_orderly = outcome.exit_code in (STOPPED, _INTERRUPTED)
        self._stop_workers(signal.SIGTERM, self._grace if is_orderly else _GRACE_AFTER_FAILURE)

    def _stop_workers(self, stop_signal: signal.Signals, seconds: float) -> None:
        """Give the workers at most `seconds` more. Only the first call sends them its signal."""
        if self._deadline is None:
            for process in self._running.values():
                process.send_signal(stop_signal)
            self._deadline = time.monotonic() + seconds
        else:
            self._deadline = min(self._deadline, time.monotonic() + seconds)

    def _outcome_at_deadline(self) -> Outcome:
        if self._outcome.exit_code not in (0, STOPPED):
            return self._outcome
        return self._stopped(f"worker {min(self._running)} did not stop in time, and was killed")

    def _stopped(self, detail: str) -> Outcome:
        return Outcome(_INTERRUPTED if self._last_signal == signal.SIGINT else STOPPED, detail)


def _environment_with_threads(threads: int | None, workers_per_node: int) -> dict[str, str]:
    environment = dict(os.environ)
    if threads:
        environment["OMP_NUM_THREADS"] = str(threads)
    elif workers_per_node > 1:  # Or each would take every core.
        cores_per_worker = max(1, core_count() // workers_per_node)
        environment.setdefault("OMP_NUM_THREADS", str(cores_per_worker))
    return environment


def _kill_with_descendants(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
