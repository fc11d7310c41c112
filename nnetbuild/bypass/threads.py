"""Sharing compiled work among torch's own threads.

Between operations those spin, so a second pool would have to fight them for the cores. torch's
OpenMP library is asked to call us back on them instead.
"""

import ctypes
import operator
from collections.abc import Callable
from functools import cache

import torch

# Each thread needs the GIL to begin a part, so with more than these, torch's operations do better.
MOST_THREADS = 4

_call_back = ctypes.CFUNCTYPE(None, ctypes.py_object)(operator.call)


def share_out(work: Callable[[int, int], None], size: int, least: int) -> None:
    """Call `work(start, stop)` for each part of `range(size)`, and return when all are done.

    No part is shorter than `least`, and one thread takes all as one part. `work` should
    release the GIL, and cannot count on torch's modes, such as `no_grad`.
    """
    count = min(usable_threads(), size // max(least, 1))
    if count < 2:
        work(0, size)
        return
    waiting = iter(range(count))
    errors = []

    def take_parts() -> None:
        for part in waiting:
            work(size * part // count, size * (part + 1) // count)

    def help_out() -> None:
        try:
            take_parts()
        except BaseException as error:  # It cannot pass through C.
            errors.append(error)

    # All is looked up beforehand, so that Ctrl-C cannot leave one call without the other.
    library = _openmp()
    start, end = library.GOMP_parallel_start, library.GOMP_parallel_end
    arguments = _call_back, ctypes.py_object(help_out), torch.get_num_threads()
    try:
        start(*arguments)
        take_parts()
    finally:
        end()
    if errors:
        raise errors[0]


def usable_threads() -> int:
    """Return how many threads `share_out` can use. It is 1 if torch was built without OpenMP."""
    threads = torch.get_num_threads()
    return threads if threads > 1 and hasattr(_openmp(), "GOMP_parallel_start") else 1


@cache
def _openmp() -> ctypes.CDLL:
    """Return torch's extension, through which the libraries that it links are found."""
    return ctypes.CDLL(torch._C.__file__)
