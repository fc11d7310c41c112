"""Making the process quick to start, and its allocations cheap."""

import ctypes
import gc
import sys
from importlib import import_module
from types import ModuleType

# The numbers of mallopt's parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def import_quickly(name: str) -> ModuleType:
    """Import a module that may need torch, with the garbage collector kept away.

    torch makes a great many lasting objects, and not scanning them saves a third of start-up.
    """
    if "torch" in sys.modules:
        return import_module(name)
    keep_freed_memory()
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the system, which zeroes it again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)
