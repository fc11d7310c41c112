"""The errors that users see, and helpers that word them."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class NnetbuildError(Exception):
    """A failure while running. The command line exits with 1."""

    exit_code = 1


class InputError(NnetbuildError, ValueError):
    """A mistake in the user's input. The command line exits with 2."""

    exit_code = 2

    def __init__(self, problem: str, where: object = None) -> None:
        self.problem = problem
        self.where = None if where is None else str(where)
        super().__init__(problem if where is None else f"{where}: {problem}")


class DivergenceError(NnetbuildError):
    """Training has blown up. `component` is the first component that went wrong."""

    def __init__(self, message: str, component: str = "") -> None:
        super().__init__(message)
        self.component = component


class WorkerError(NnetbuildError):
    """Another process failed or was stopped. The command line exits with its code."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


@contextmanager
def located(where: object, subject: str = "") -> Iterator[None]:
    """Give a place to any InputError that is raised without one."""
    try:
        yield
    except InputError as error:
        if error.where is not None:
            raise
        problem = f"{subject}: {error.problem}" if subject else error.problem
        raise InputError(problem, where) from None


def suggestion(word: str, known: Iterable[str], *, list_all: bool = True) -> str:
    """The tail of a message about an unknown word: the nearest known one, or all of them."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:100].lower(), by_lower_case, n=1, cutoff=0.7)
    if close:
        return f"; did you mean '{by_lower_case[close[0]]}'?"
    if list_all and by_lower_case:
        return f"; expected one of: {', '.join(sorted(by_lower_case.values()))}"
    return ""


def quoted(text: str, limit: int = 60) -> str:
    """User text made safe for a one-line message."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:limit])
    return f"'{shown}{'...' if len(text) > limit else ''}'"


def some_of(names: Sequence[str], limit: int = 5) -> str:
    shown = ", ".join(names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
