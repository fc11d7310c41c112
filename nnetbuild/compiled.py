"""Compiling inner loops with numba."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Return `function` as machine code that releases the GIL.

    It is compiled when it is first called, and kept on disk for later runs where that is possible.
    """
    try:
        result: Function = numba.njit(cache=True, nogil=True)(function)
    except RuntimeError:  # There is nowhere to write the cache.
        result = numba.njit(nogil=True)(function)
    return result
