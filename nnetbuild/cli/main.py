"""The entry point. A command's module is imported only when it runs, since torch loads slowly."""

import ctypes
import gc
import io
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from types import ModuleType
from typing import NoReturn

from nnetbuild import __version__
from nnetbuild.cli.arguments import Parser
from nnetbuild.cli.commands import COMMANDS
from nnetbuild.cli.teams import is_in_team, run_command, start_workers
from nnetbuild.errors import InputError, NnetbuildError, quoted, suggestion

NO_PIPES = "NNETBUILD_NO_PIPES"
_INTERRUPTED = 130
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class _StderrHandler(logging.Handler):
    """Looks sys.stderr up each time, because a progress bar replaces it."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            if record.getMessage() in self._warned:  # A file may be read more than once.
                return
            self._warned.add(record.getMessage())
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(f"{prefix}{record.getMessage()}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    logger, handler = logging.getLogger("nnetbuild"), _StderrHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals that are not UTF-8.
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except NnetbuildError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or exiting fails too.
        return 1
    except OSError as error:
        print(f"{error.filename or 'nnetbuild'}: {error.strerror or error}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "memory" not in str(error):
            raise
        print("nnetbuild: out of memory; use a smaller network or minibatch", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("nnetbuild: interrupted; run the same command to go on", file=sys.stderr)
        return _INTERRUPTED
    finally:
        logger.removeHandler(handler)


def run_program() -> NoReturn:
    """Internal: `main` as a whole process."""
    status = main()
    if status and is_in_team():
        # A failed worker's connections are still open. Their threads could abort the
        # interpreter as it shuts down, which would hide the exit code.
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(status)
    sys.exit(status)


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        print(_usage(), file=sys.stdout if argv else sys.stderr)
        return 0 if argv else 2
    if argv[0] == "--version":
        print(f"nnetbuild {__version__}")
        return 0
    name, *rest = argv
    if name not in COMMANDS:
        raise InputError(f"unknown command {quoted(name)}{suggestion(name, COMMANDS)}", "nnetbuild")
    command = COMMANDS[name]
    parser = Parser(prog=f"nnetbuild {name}", description=command.summary)
    command.declare(parser)
    parser.option("no-pipes", bool, "Refuse to run a command that an scp file names", False)
    arguments = parser.parse(rest)
    with _forbidding_pipes() if arguments.no_pipes else nullcontext():
        return _run(name, arguments, argv)


@contextmanager
def _forbidding_pipes() -> Iterator[None]:
    before = os.environ.get(NO_PIPES, "")
    os.environ[NO_PIPES] = "1"
    try:
        yield
    finally:
        os.environ[NO_PIPES] = before


def _run(name: str, arguments: Namespace, argv: list[str]) -> int:
    if start_workers(arguments, argv):
        return 0
    module = _import_quickly(f"nnetbuild.cli.{COMMANDS[name].module}")
    run_command(getattr(module, f"run_{name.replace('-', '_')}"), arguments)
    sys.stdout.flush()
    return 0


def _import_quickly(name: str) -> ModuleType:
    """torch makes a great many lasting objects. Not scanning them saves a third of start-up."""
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
    """glibc would hand each large tensor back to the system, which then zeroes it again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def _usage() -> str:
    rows = [f"  {name:<11}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(
        [
            "usage: nnetbuild COMMAND [options]\n\nKaldi's nnet3 in PyTorch.\n\ncommands:",
            *rows,
            "\n'nnetbuild COMMAND --help' lists a command's options.",
        ]
    )
