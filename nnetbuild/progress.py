"""Progress bars on stderr. They are drawn only on a terminal, and only if progress is logged."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

log = logging.getLogger(__name__)

Item = TypeVar("Item")


@contextmanager
def progress_bar(title: str, total: int, done: int = 0) -> Iterator[Callable[[str], None]]:
    """Yield a function that advances the bar by one and shows a note beside it."""
    if not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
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


def tracked(items: Iterable[Item], title: str, total: int) -> Iterator[Item]:
    """Yield the items, while a bar shows how many of `total` are done."""
    with progress_bar(title, total) as advance:
        for item in items:
            yield item
            advance("")
