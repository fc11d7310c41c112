"""Mapping a function over items on several cores of one worker, in forked processes.

Threads would take turns in the Python between the compiled loops. A fork starts at once, and shares
the model and the graph that its parent has loaded.
"""

import logging
import multiprocessing
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from itertools import islice
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import threadpoolctl

from nnetbuild.errors import NnetbuildError
from nnetbuild.io.reads import Reads, note_reads_of_another, noting_reads
from nnetbuild.parallel.processes import hook_to_die_with_parent

Item = TypeVar("Item")
Result = TypeVar("Result")

CAN_FORK = sys.platform == "linux"  # Elsewhere, the system's libraries do not survive it.

_FEWEST_BLOCKS_FOR_A_CORE = 16  # So that the cores end at about the same time.
_BLOCKS_AHEAD = 4  # For each core. They bound the results that wait in memory.

_inherited: tuple[Callable[[Any], Any], Sequence[Any]]  # In a fork: the function and the items.


class _Report(NamedTuple):
    """What a fork made of a block of items, up to the first that failed."""

    results: list[Any]
    error: Exception | None
    reads: Reads
    log: list[logging.LogRecord]


def map_in_forks(
    function: Callable[[Item], Result], items: Sequence[Item], cores: int, largest_block: int = 16
) -> Iterator[Result]:
    """Yield the function's results in order, which must pickle. An error is raised in its turn.

    What the forks log and read counts as this process's. Nothing else that they change does.
    """
    size = min(1 + len(items) // (cores * _FEWEST_BLOCKS_FOR_A_CORE), largest_block)
    blocks = (slice(start, start + size) for start in range(0, len(items), size))
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(min(cores, len(items)), context, _set_up_fork, (function, items))
    try:
        coming = deque(pool.submit(_map_block, b) for b in islice(blocks, cores * _BLOCKS_AHEAD))
        while coming:
            report = coming.popleft().result()
            coming.extend(pool.submit(_map_block, block) for block in islice(blocks, 1))
            note_reads_of_another(report.reads)
            for record in report.log:
                logging.getLogger(record.name).handle(record)
            yield from report.results
            if report.error:
                raise report.error
    except BrokenProcessPool:
        problem = "a process was killed, perhaps for lack of memory; try fewer --threads"
        raise NnetbuildError(problem) from None
    finally:
        pool.shutdown(cancel_futures=True)


def attempt(
    function: Callable[[Item], Result], items: Sequence[Item]
) -> tuple[list[Result], Exception | None]:
    """Return the results up to the first item that fails, and its error, for another to raise."""
    results = []
    try:
        for item in items:
            results.append(function(item))
    except (NnetbuildError, OSError) as error:
        return results, error
    return results, None


def _set_up_fork(function: Callable[[Any], Any], items: Sequence[Any]) -> None:
    global _inherited
    _inherited = function, items
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # It ends at once, and the parent says why.
    if die_with_parent := hook_to_die_with_parent():
        die_with_parent()
    # The parent's threads are not here, so waiting for them would never end.
    threadpoolctl.threadpool_limits(1)
    with suppress(KeyError):
        sys.modules["torch"].set_num_threads(1)


def _map_block(block: slice) -> _Report:
    function, items = _inherited
    records: SimpleQueue[logging.LogRecord] = SimpleQueue()
    logger = logging.getLogger("nnetbuild")
    logger.handlers = [QueueHandler(records)]
    logger.propagate = False
    with noting_reads() as reads:
        results, error = attempt(function, items[block])
    return _Report(results, error, reads, [records.get() for _ in range(records.qsize())])
