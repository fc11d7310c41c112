"""Progress bars on stderr. Nothing is drawn unless it is a terminal."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from nnetbuild.parallel.team import team

T = TypeVar("T")


@contextmanager
def progress_bar(title: str, total: int, done: int = 0) -> Iterator[Callable[[str], None]]:
    """Yield a function that advances the bar by one and shows a note beside it."""
    if not (sys.stderr.isatty() and team().leads):
        yield lambda note: None
        return
    from rich import console, progress  # Only terminals pay for the import.

    columns = (
        progress.TextColumn(title),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}"),
    )
    screen = console.Console(stderr=True)
    with progress.Progress(*columns, console=screen, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda note: bar.update(task, advance=1, description=note)


def tracked(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    with progress_bar(title, total) as advance:
        for item in items:
            yield item
            advance("")
