"""How a job's pods start and stop their workers together, as srun has them do on Slurm.

For each attempt, every pod connects to pod 0, which leads. Each message is a line of JSON:

    to the leader    the pod's index
    to each pod      the attempt's number and the workers' port, once all pods have come
    to each pod      the end of the stream, if its workers are to stop
    to the leader    how the pod's workers ended, and whether the pod itself is being deleted
"""

import asyncio
import json
import logging
import socket
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, TypeVar

from nnetbuild.jobs.record import Job
from nnetbuild.parallel.launch import Outcome
from nnetbuild.signals import STOPPED

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_CONNECT_TIMEOUT_SECONDS = 5  # DNS may still give the address of a pod that has gone.
# A node that loses power closes no connection. These probes notice that within two minutes.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 6}


class Link:
    """A connection between the leader and a pod. Losing it raises no error."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    @property
    def is_lost(self) -> bool:
        """Whether the other side is known to have gone."""
        return self._reader.at_eof() or self._writer.is_closing()

    def send(self, message: object) -> None:
        """Send a value, without waiting."""
        self._writer.write(f"{json.dumps(message)}\n".encode())

    async def receive(self) -> Any:
        """Return the next value, or None if the other side has no more."""
        try:
            return json.loads(await self._reader.readline())
        except (OSError, ValueError):
            return None

    def finish_sending(self) -> None:
        """End the stream to the other side, which can still answer."""
        with suppress(OSError):
            self._writer.write_eof()

    def close(self) -> None:
        """End both streams."""
        self._writer.close()


async def unless(event: asyncio.Event, work: Awaitable[Result]) -> Result | None:
    """Return the result of `work`, or give it up and return None once `event` is set."""
    task = asyncio.ensure_future(work)
    waiter = asyncio.ensure_future(event.wait())
    await asyncio.wait([task, waiter], return_when=asyncio.FIRST_COMPLETED)
    waiter.cancel()
    if task.done():
        return task.result()
    task.cancel()
    return None


async def gather_pods(count: int, address: str, port: int) -> dict[int, Link]:
    """As the leader, listen until `count` pods have come, and return their links by index."""
    links: dict[int, Link] = {}
    all_have_come = asyncio.Event()

    async def welcome(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        index = await link.receive()
        if index not in range(count) or all_have_come.is_set():
            link.close()
            return
        links[index] = link
        if sum(not other.is_lost for other in links.values()) == count:
            all_have_come.set()

    server = await asyncio.start_server(welcome, address, port)
    try:
        await all_have_come.wait()
    finally:
        server.close()
    return links


async def lead_attempt(links: dict[int, Link], attempt: int, workers_port: int) -> Outcome:
    """Have every pod run its workers, stop all if one fails, and return the first failure.

    If a pod was deleted or lost, the outcome is STOPPED, whatever that made the others do.
    """
    failures: list[Outcome] = []
    interruptions: list[Outcome] = []

    async def await_report(index: int, link: Link) -> None:
        report = await link.receive()
        if report is None:
            interruptions.append(Outcome(STOPPED, f"pod {index} was lost"))
        elif report["exit_code"] == 0:
            return
        elif report["is_deleted"]:
            interruptions.append(Outcome(STOPPED, f"pod {index} was told to stop"))
        else:
            failures.append(Outcome(report["exit_code"], report["detail"]))
        for other in links.values():
            other.finish_sending()

    for link in links.values():
        link.send([attempt, workers_port])
    await asyncio.gather(*(await_report(index, link) for index, link in links.items()))
    for link in links.values():
        link.close()
    return next(iter(interruptions + failures), Outcome())


async def take_part(job: Job, index: int, address: str, port: int, deleted: asyncio.Event) -> None:
    """Run this pod's workers for one attempt, if the leader can be reached and starts one."""
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
            link = Link(*await asyncio.open_connection(address, port))
    except OSError as error:
        log.debug("pod 0 is not listening: %s", error)
        return
    link.send(index)
    if start := await unless(deleted, link.receive()):
        attempt, workers_port = start
        node_arguments = [str(attempt), str(index), str(workers_port)]
        stop = asyncio.ensure_future(unless(deleted, link.receive()))
        outcome = await _run_node([*job.supervisor_command, *node_arguments], stop)
        link.send(outcome._asdict() | {"is_deleted": deleted.is_set()})
        await stop  # The leader closes the link once all have reported.
    link.close()


async def _run_node(command: list[str], stop: asyncio.Future[Any]) -> Outcome:
    """Run the supervisor of this pod's workers, and send it SIGTERM once `stop` is done."""
    node = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)

    def terminate(_: object) -> None:
        with suppress(ProcessLookupError):
            node.terminate()

    stop.add_done_callback(terminate)
    report, _ = await node.communicate()
    if report:
        return Outcome(*json.loads(report))
    if stop.done():
        return Outcome(STOPPED, "no worker had started")
    return Outcome.of_process("a pod's supervisor", node.returncode or 1)
