"""Running a command on several workers."""

import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial

from nnetbuild.errors import InputError, WorkerError
from nnetbuild.parallel.launch import run_workers
from nnetbuild.parallel.team import ALONE


def start_workers(arguments: Namespace, argv: Sequence[str]) -> bool:
    """Run the command in new processes if `--workers` asks for them, and return whether it did."""
    wanted = getattr(arguments, "team_size", None)
    if wanted is None:
        return False
    if "WORLD_SIZE" in os.environ and str(wanted) != os.environ["WORLD_SIZE"]:
        raise InputError(f"--workers is {wanted}, but WORLD_SIZE is {os.environ['WORLD_SIZE']}")
    if wanted == 1 or "WORLD_SIZE" in os.environ:
        return False
    outcome = run_workers(argv, wanted)
    if outcome.exit_code:
        raise WorkerError(f"nnetbuild: {outcome.detail}", outcome.exit_code)
    return True


def is_in_team() -> bool:
    """Whether this process was started as one of several workers."""
    return os.environ.get("WORLD_SIZE", "1") != "1"


def run_command(command: Callable[..., object], arguments: Namespace) -> None:
    """Call a command with its arguments, and with its team if it has the option `--workers`."""
    if not hasattr(arguments, "team_size"):
        command(arguments)
    elif not is_in_team():
        command(arguments, ALONE.on_cores(arguments.threads))
    else:
        from nnetbuild.parallel.distributed import run_in_team  # It imports torch.

        run_in_team(partial(command, arguments))
