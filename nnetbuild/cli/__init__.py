"""Internal. The commands: the only place that prints errors or exits."""

import os

# Idle threads spin for many milliseconds before they sleep, and on a busy machine that takes the
# core from the thread that they wait for. OpenMP and OpenBLAS read these when they are loaded.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # As a power of two, in cycles.
