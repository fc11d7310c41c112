"""Running the program's commands inside the test's process."""

import contextlib
import io
from typing import NamedTuple

from nnetbuild.cli.main import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments):
    """Runs a command in this process."""
    out, err = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return Result(status, out.buffer.getvalue().decode(), err.getvalue())


def run_ok(*arguments):
    result = run(*arguments)
    assert result.status == 0, result.err
    return result


def refused(*arguments):
    """The message of a command that must exit with 2."""
    result = run(*arguments)
    assert result.status == 2, result
    return result.err
