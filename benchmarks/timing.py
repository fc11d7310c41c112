"""What the benchmarks share: running whole programs on one thread, and timing them."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple, Self

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
NNETBUILD = (sys.executable, "-m", "nnetbuild")
ENVIRONMENT = os.environ | {
    "PATH": f"{os.environ['PATH']}:{os.environ.get('KALDI_BIN', ROOT / '.kaldi/bin')}",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class Usage(NamedTuple):
    """What a program and its children used: seconds, and memory at its peak."""

    cpu: float
    wall: float
    megabytes: float  # Of the largest process.


def measure(*command: object, cwd: Path | None = None, threads: int = 1) -> Usage:
    """Run a program and return what it used. A single string is a line for the shell."""
    with started(*command, cwd=cwd, threads=threads) as (process, start):
        return waited_for(process, start)


@contextmanager
def started(
    *command: object, cwd: Path | None = None, threads: int = 1
) -> Iterator[tuple[subprocess.Popen, float]]:
    """Yield a running program, and the time at which it was started."""
    words = ["bash", "-eo", "pipefail", "-c", *command] if len(command) == 1 else command
    counts = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
    start = time.monotonic()
    with subprocess.Popen(
        list(map(str, words)),
        env=ENVIRONMENT | counts,
        cwd=cwd,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    ) as process:
        yield process, start


def waited_for(process: subprocess.Popen, start: float, *, may_fail: bool = False) -> Usage:
    """Return what a program has used when it ends."""
    log = process.stderr.read().decode(errors="replace")
    _, status, usage = os.wait4(process.pid, 0)
    if status and not may_fail:
        sys.exit(f"{process.args} failed:\n{log[-3000:]}")
    cpu = usage.ru_utime + usage.ru_stime
    return Usage(cpu, time.monotonic() - start, usage.ru_maxrss / 1024)


class Comparison(NamedTuple):
    """Each side's seconds, round by round."""

    ours: list[float]
    theirs: list[float]

    @classmethod
    def of(cls, ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> Self:
        """Time both sides in turns, so that a machine's slow spells fall on both."""
        comparison = cls([], [])
        for _ in range(rounds):
            comparison.ours.append(ours())
            comparison.theirs.append(theirs())
        return comparison

    def __str__(self) -> str:
        """Return three cells of a table: the medians, and their ratio with its range."""
        ours = median(self.ours)
        theirs = median(self.theirs)
        ratios = [their_time / our_time for our_time, their_time in zip(*self, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        return f"{ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} ({spread})"


def an4_features(folder: Path, *options: object) -> Path:
    """Write the training set's features, as Kaldi's networks take them. Return their folder."""
    measure(ROOT / "recipes/an4/local/prepare_data.sh", SHARED / "data/an4", folder / "corpus")
    options = options or ("--mfcc-config", SHARED / "kaldi-an4/conf/mfcc_hires.conf")
    paths = "--data", folder / "corpus/train", "--dir", folder / "data"
    measure(*NNETBUILD, "features", *paths, *options)
    return folder / "data"
