"""Showing a job's logs, each under a heading."""

import os
from pathlib import Path
from typing import TextIO

from nnetbuild.jobs.record import Job

_BLOCK_BYTES = 2**16


class LogPrinter:
    """Copies a job's logs to a stream, and remembers how far it has got in each."""

    def __init__(self, job: Job, stream: TextIO, last_lines: int | None = None) -> None:
        """Start at the `last_lines` of each log, or else at its beginning."""
        self._stream = stream
        self._paths = job.backend.log_files(job)
        self._offsets = {
            heading: 0 if last_lines is None else _offset_of_last_lines(path, last_lines)
            for heading, path in self._paths.items()
        }
        self._current_heading = ""

    def print_new_lines(self, *, whole_lines: bool = False, all_headings: bool = False) -> None:
        """Print what each log has gained since the last call.

        With `whole_lines`, an unfinished line waits for a later call. With `all_headings`, a log
        with nothing new gets its heading too.
        """
        for heading, path in self._paths.items():
            if all_headings:
                self._turn_to(heading)
            if not path.exists():
                continue
            with path.open("rb") as file:
                file.seek(self._offsets[heading])
                for line in file:
                    if whole_lines and not line.endswith(b"\n"):
                        break
                    self._offsets[heading] += len(line)
                    self._turn_to(heading)
                    self._stream.write(line.decode(errors="replace").removesuffix("\n") + "\n")

    def _turn_to(self, heading: str) -> None:
        """Print a heading, unless the output is already under it."""
        if heading != self._current_heading:
            gap = "\n" if self._current_heading else ""
            self._stream.write(f"{gap}==> {heading} <==\n")
            self._current_heading = heading


def _offset_of_last_lines(path: Path, line_count: int) -> int:
    """Return the byte at which the last lines begin. A log may be huge, so read it backward."""
    if not path.exists():
        return 0
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        if line_count == 0:
            return size
        newlines_to_pass = line_count
        block_end = size - 1  # The last byte belongs to the last line, newline or not.
        while block_end > 0:
            block_start = file.seek(max(0, block_end - _BLOCK_BYTES))
            block = file.read(block_end - block_start)
            newline_count = block.count(b"\n")
            if newline_count >= newlines_to_pass:
                earlier_text = block.rsplit(b"\n", newlines_to_pass)[0]
                return block_start + len(earlier_text) + 1
            newlines_to_pass -= newline_count
            block_end = block_start
    return 0
