"""Showing a job's logs, each under its own heading."""

import os
from collections.abc import Callable
from pathlib import Path

from nnetbuild.jobs.record import Job

_BLOCK = 2**16


class Logs:
    def __init__(self, job: Job, write: Callable[[str], object], last: int | None = None) -> None:
        """Start from each log's `last` lines, or else from its beginning."""
        ranks = range(job.cluster.worker_count)
        self._paths = {"job": job.log} | {f"worker {rank}": job.worker_log(rank) for rank in ranks}
        self._offsets = {
            title: 0 if last is None else _start_of_last(path, last)
            for title, path in self._paths.items()
        }
        self._write, self._heading = write, ""

    def show(self, *, whole_lines: bool = False, headings: bool = False) -> None:
        """Write what is new. With `headings`, a log with nothing new gets its heading too."""
        for title, path in self._paths.items():
            if headings:
                self._turn_to(title)
            if not path.exists():
                continue
            with path.open("rb") as file:
                file.seek(self._offsets[title])
                for line in file:
                    if whole_lines and not line.endswith(b"\n"):
                        break
                    self._offsets[title] += len(line)
                    self._turn_to(title)
                    self._write(line.decode(errors="replace").removesuffix("\n") + "\n")

    def _turn_to(self, title: str) -> None:
        if title != self._heading:
            gap = "\n" if self._heading else ""
            self._write(f"{gap}==> {title} <==\n")
            self._heading = title


def _start_of_last(path: Path, lines: int) -> int:
    """Found from the end, since a log may be huge."""
    if not path.exists():
        return 0
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        if not lines:
            return size
        end = size - 1  # The last byte belongs to the last line, newline or not.
        while end > 0:
            start = file.seek(max(0, end - _BLOCK))
            block = file.read(end - start)
            if (count := block.count(b"\n")) >= lines:
                return start + len(block.rsplit(b"\n", lines)[0]) + 1
            end, lines = start, lines - count
    return 0
