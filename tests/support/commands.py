"""Running the program's commands inside the test's process."""

import contextlib
import io
import os
import re
import subprocess
import sys
from typing import NamedTuple

from nnetbuild.cli.main import main
from tests.support.paths import ROOT


class Result(NamedTuple):
    """A command's exit code, and what it wrote to its standard output and error."""

    status: int
    out: str
    err: str


def run(*arguments):
    """Run a command in this process, and return its Result."""
    out = io.TextIOWrapper(io.BytesIO(), write_through=True)
    err = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return Result(status, out.buffer.getvalue().decode(), err.getvalue())


def run_ok(*arguments):
    """Run a command that must succeed, and return its Result."""
    result = run(*arguments)
    assert result.status == 0, result.err
    return result


def refused(*arguments):
    """Run a command that must exit with 2, and return its message."""
    result = run(*arguments)
    assert result.status == 2, result
    return result.err


def stages_in(log):
    """Return the names of the stages that a recipe's log shows to have run, not been skipped."""
    return re.findall(r"^stage (?:\d+ \()?(\w+)\)?$", log, re.MULTILINE)


def script(path, *arguments, cwd):
    """Run one of the scripts under recipes/ as a process, with this Python's nnetbuild."""
    environment = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    command = [ROOT / "recipes" / path, *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
