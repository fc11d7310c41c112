"""Running a command on several workers."""

import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial

from nnetbuild.errors import InputError, WorkerError
from nnetbuild.parallel.launch import run_workers


def start_workers(arguments: Namespace, argv: Sequence[str]) -> bool:
    """If `--workers` asks for them, run the command in new processes, and wait."""
    wanted = getattr(arguments, "team_size", None)
    if wanted is None:
        return False
    if "WORLD_SIZE" in os.environ and str(wanted) != os.environ["WORLD_SIZE"]:
        raise InputError(f"--workers is {wanted}, but WORLD_SIZE is {os.environ['WORLD_SIZE']}")
    if wanted == 1 or "WORLD_SIZE" in os.environ:
        return False
    if (outcome := run_workers(argv, wanted)).exit_code:
        raise WorkerError(f"nnetbuild: {outcome.detail}", outcome.exit_code)
    return True


def is_in_team() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1"


def run_command(command: Callable[[Namespace], object], arguments: Namespace) -> None:
    if not hasattr(arguments, "team_size") or not is_in_team():
        command(arguments)
        return
    from nnetbuild.parallel.distributed import run_in_team  # Only now may torch be imported.

    run_in_team(partial(command, arguments))
