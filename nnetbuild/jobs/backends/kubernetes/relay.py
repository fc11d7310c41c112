"""A job's logs and status as a pod's output, for `kubectl logs` and for users without the volume.

Each line starts with its log's heading and its number there, as in "[worker 1:57] stage 5". A pod
prints the logs from their beginning, so its output includes that of the pods that it has replaced.
A node keeps only the end of a long output, and the numbers tell what is missing.
"""

import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from nnetbuild.jobs.record import Job, Status

_LOG_LINE = re.compile(rb"^\[([a-z0-9 ]+):([0-9]+)\] (.*\n)", re.MULTILINE)
_STATUS_LINE = re.compile(rb"^\[status\] (.*)\n", re.MULTILINE)
_LINES_BETWEEN_STATUSES = 1000  # So that the end of a long output has one.
_GAP = b"(lines up to %d are only in the job's folder on the volume)\n"
_GAP_LINE = re.compile(re.escape(_GAP).replace(b"%d", b"([0-9]+)"))


class Relay:
    """Prints what a job's logs have gained, and its status whenever that changes."""

    def __init__(self, job: Job, logs: Mapping[str, Path]) -> None:
        self._job = job
        self._logs = logs
        self._offsets: Counter[str] = Counter()
        self._line_counts: Counter[str] = Counter()
        self._status: Status | None = None
        self._lines_since_status = 0

    def print_news(self) -> None:
        """Print the whole lines that are new since the last call."""
        output = sys.stdout.buffer
        status = self._job.read_status()  # First, so that an end comes after all that led to it.
        for heading in self._logs:
            for line in self._new_lines(heading):
                self._line_counts[heading] += 1
                self._lines_since_status += 1
                output.write(b"[%s:%d] %s" % (heading.encode(), self._line_counts[heading], line))
        if status != self._status or self._lines_since_status >= _LINES_BETWEEN_STATUSES:
            self._status = status
            self._lines_since_status = 0
            output.write(b"[status] %s\n" % json.dumps(asdict(status)).encode())
        output.flush()

    def _new_lines(self, heading: str) -> Iterator[bytes]:
        path = self._logs[heading]
        if not path.exists():
            return
        with path.open("rb") as file:
            file.seek(self._offsets[heading])
            while (line := file.readline()).endswith(b"\n"):
                self._offsets[heading] += len(line)
                yield line


def store_output(job: Job, output: bytes) -> None:
    """Bring the logs and the status in a remote job's folder up to date with a pod's output."""
    lines_by_heading = defaultdict(list)
    for heading, number, line in _LOG_LINE.findall(output):
        lines_by_heading[heading.decode()].append((int(number), line))
    with job.locked():  # Another command may be following the job.
        for heading, path in job.backend.log_files(job).items():
            _append_new_lines(path, lines_by_heading[heading])
        statuses = _STATUS_LINE.findall(output)
        if statuses and not job.read_status().has_ended:
            job.write_status(Status(**json.loads(statuses[-1])))


def _append_new_lines(path: Path, numbered_lines: Sequence[tuple[int, bytes]]) -> None:
    with path.open("a+b") as file:
        file.seek(0)
        last_number = 0
        for line in file:
            gap = _GAP_LINE.fullmatch(line)
            last_number = int(gap[1]) if gap else last_number + 1
        for number, line in numbered_lines:
            if number > last_number + 1:
                file.write(_GAP % (number - 1))
            if number > last_number:
                file.write(line)
                last_number = number
