"""Compiling inner loops with numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

# numba compiles a function anew for each type of its arguments, and `int` leaves an int32 as it is.
as_int64: Callable[[Any], int] = cast(Any, np.int64)


def compiled(function: Function) -> Function:
    """Return `function` as machine code that releases the GIL.

    It is compiled when it is first called, and kept on disk for later runs where that is possible.
    """
    return _compiled(function)


def compiled_in_place(function: Function) -> Function:
    """As `compiled`, for a function that allocates no array, and calls none that does.

    It counts no references to arrays, which would take most of the time of a small function that
    is given many of them.
    """
    return _compiled(function, _nrt=False)


def _compiled(function: Function, **options: Any) -> Function:
    try:
        result: Function = numba.njit(cache=True, nogil=True, **options)(function)
    except RuntimeError:  # There is nowhere to write the cache.
        result = numba.njit(nogil=True, **options)(function)
    return result
