"""The errors that users see, and helpers that word them."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

_MIN_SIMILARITY = 0.7  # From 0 to 1, for a known word to be suggested.
_MAX_COMPARED_LENGTH = 100  # Comparing words takes quadratic time.


class NnetbuildError(Exception):
    """A failure while running. The command line exits with 1."""

    exit_code = 1


class InputError(NnetbuildError, ValueError):
    """A mistake in the user's input. The command line exits with 2.

    `problem` says what is wrong, and `where` names the file, line or key, if that is known.
    """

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
    """Give the place `where` to any InputError that is raised within, and has none.

    A `subject`, such as "layer 'tdnn1'", is put in front of that error's problem.
    """
    try:
        yield
    except InputError as error:
        if error.where is not None:
            raise
        problem = f"{subject}: {error.problem}" if subject else error.problem
        raise InputError(problem, where) from None


def suggestion(word: str, known: Iterable[str], *, list_all: bool = True) -> str:
    """Return the end of a message about an unknown `word`, which names the nearest known one.

    If none is near, it lists them all, or is empty without `list_all`.
    """
    by_lower_case = {name.lower(): name for name in known}
    compared = word[:_MAX_COMPARED_LENGTH].lower()
    nearest = difflib.get_close_matches(compared, by_lower_case, n=1, cutoff=_MIN_SIMILARITY)
    if nearest:
        return f"; did you mean '{by_lower_case[nearest[0]]}'?"
    if list_all and by_lower_case:
        return f"; expected one of: {', '.join(sorted(by_lower_case.values()))}"
    return ""


def quoted(text: str, limit: int = 60) -> str:
    """Return a user's `text` in quotes, cut to `limit` characters and safe to print on one line."""
    shown = "".join(_printable(char) for char in text[:limit])
    if len(text) > limit:
        shown += "..."
    return f"'{shown}'"


def _printable(char: str) -> str:
    return char if char.isprintable() else char.encode("unicode_escape").decode()


def some_of(names: Sequence[str], limit: int = 5) -> str:
    """Return the first `limit` names with commas between them, and how many more there are."""
    shown = ", ".join(names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
