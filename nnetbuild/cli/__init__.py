"""Internal. The commands: the only place that prints errors or exits."""

import os
from contextlib import suppress


def _spin_count() -> int:
    """Return how long an idle thread should spin, given what else Linux has to run just now."""
    with suppress(OSError), open("/proc/loadavg") as load:
        others = int(load.read().split()[3].partition("/")[0]) - 1
        if not others:
            return 30000
        if others >= (os.cpu_count() or 1):
            return 0
    return 2000


# Idle threads spin for many milliseconds before they sleep, and on a busy machine that takes the
# core from the thread that they wait for. OpenMP and OpenBLAS read these when they are loaded.
os.environ.setdefault("GOMP_SPINCOUNT", str(_spin_count()))
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # As a power of two, in cycles.
