"""Starting Python so that nothing in the current directory is imported."""

import os
import sys
from pathlib import Path


def module_command(module: str) -> list[str]:
    """Return the command that runs a module in a new interpreter. Every child starts this way."""
    return [sys.executable, "-P", "-m", module]


def forget_current_directory() -> None:
    """Take the current directory, which `python -m` puts first, off the search path.

    If this package was found there, it stays, and children are told of it too.
    """
    if sys.flags.safe_path or not sys.path:
        return
    first = sys.path[0]
    if Path(first) == Path(__file__).parents[1]:
        folders = filter(None, [first, os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join(folders)
    else:
        del sys.path[0]
