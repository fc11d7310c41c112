"""Internal. The commands: the only place that prints errors or exits."""

import os
from contextlib import suppress


def _runs_alone() -> bool:
    """Say whether Linux has nothing else to run just now. Waking a thread then costs the most."""
    with suppress(OSError), open("/proc/loadavg") as load:
        return load.read().split()[3].startswith("1/")
    return False


# Idle threads spin for many milliseconds before they sleep, and on a busy machine that takes the
# core from the thread that they wait for. OpenMP and OpenBLAS read these when they are loaded.
os.environ.setdefault("GOMP_SPINCOUNT", "30000" if _runs_alone() else "2000")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # As a power of two, in cycles.
