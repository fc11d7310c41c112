"""Compiling inner loops with numba."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    try:
        result: Function = numba.njit(cache=True, nogil=True)(function)
    except RuntimeError:  # There is nowhere to write the cache.
        result = numba.njit(nogil=True)(function)
    return result
