"""The entry point. A command's module is imported only when it runs, since torch loads slowly."""

import io
import logging
import os
import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from nnetbuild import __version__
from nnetbuild.cli.arguments import Parser
from nnetbuild.cli.commands import COMMANDS
from nnetbuild.cli.start_up import import_quickly
from nnetbuild.cli.teams import is_in_team, run_command, start_workers
from nnetbuild.data.shards.local_paths import with_local_paths
from nnetbuild.errors import InputError, NnetbuildError, quoted, suggestion
from nnetbuild.io.confinement import confined_to
from nnetbuild.io.locations import Url
from nnetbuild.io.streams import NO_PIPES_VARIABLE, commands_allowed

_INTERRUPTED = 130
_OUTPUT_ARGUMENTS = ("dir", "out", "work")
# Outputs, and YAML files, which may name commands and so never come from a shard set.
_LOCAL_ARGUMENTS = (*_OUTPUT_ARGUMENTS, "recipe", "config")
# How a failed allocation is worded by torch on a CPU, by C++, and by CUDA and its libraries.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|(can't|cannot) allocate memory|not enough memory|bad_alloc|_ALLOC_FAILED",
    re.IGNORECASE,
)


class _StderrHandler(logging.Handler):
    """Prints the log. It looks sys.stderr up each time, because a progress bar replaces it."""

    def __init__(self) -> None:
        super().__init__()
        self._warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING:
            print(message, file=sys.stderr)
        elif message not in self._warnings:  # A file may be read more than once.
            self._warnings.add(message)
            print(f"warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, given without the program's name, and return its exit code."""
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
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        print("nnetbuild: out of memory; use a smaller network or minibatch", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("nnetbuild: interrupted; run the same command to go on", file=sys.stderr)
        return _INTERRUPTED
    finally:
        logger.removeHandler(handler)


def run_program() -> NoReturn:
    """Internal. Run `main` as a whole process."""
    status = main()
    if status and is_in_team():
        # A failed worker's connections are still open. Their threads could abort the
        # interpreter as it shuts down, which would hide the exit code.
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(status)
    sys.exit(status)


def parse_command(name: str, words: Sequence[str]) -> Namespace:
    """Internal. Return a command's arguments. This reads no file, and fetches nothing."""
    if name not in COMMANDS:
        raise InputError(f"unknown command {quoted(name)}{suggestion(name, COMMANDS)}", "nnetbuild")
    parser = Parser(prog=f"nnetbuild {name}", description=COMMANDS[name].summary)
    COMMANDS[name].declare(parser)
    parser.option("no-pipes", bool, "Refuse to run a command in place of a file", False)
    arguments = parser.parse(words)
    for argument in _LOCAL_ARGUMENTS:
        value = getattr(arguments, argument, None)
        if isinstance(value, Url):
            raise InputError(f"{argument.upper()} must be a local path, not a URL", value)
    # A user may set the variable in place of the flag. From here on, this is passed as an argument.
    arguments.allow_pipes = not (arguments.no_pipes or os.environ.get(NO_PIPES_VARIABLE))
    return arguments


def _dispatch(argv: list[str]) -> int:
    if not argv:
        print(_usage(), file=sys.stderr)
        return 2
    name, *words = argv
    if name in ("-h", "--help"):
        print(_usage())
    elif name == "--version":
        print(f"nnetbuild {__version__}")
    else:
        arguments = parse_command(name, words)
        _fetch_side_files(arguments)
        if not start_workers(arguments, argv):
            module = import_quickly(f"nnetbuild.cli.{COMMANDS[name].module}")
            with commands_allowed(arguments.allow_pipes), confined_to(*_directories_of(arguments)):
                run_command(getattr(module, f"run_{name.replace('-', '_')}"), arguments)
            sys.stdout.flush()
    return 0


def _directories_of(arguments: Namespace) -> list[Path]:
    """Return the directories that a command writes its files to."""
    values = (getattr(arguments, name, None) for name in _OUTPUT_ARGUMENTS)
    return [Path(value) for value in values if value and os.path.isdir(value)]


def _fetch_side_files(arguments: Namespace) -> None:
    """Replace each input that lies in a shard set by a checked, local copy.

    Every worker does this, since those on other machines have caches of their own.
    """
    for name, value in vars(arguments).items():
        if name not in _LOCAL_ARGUMENTS:
            setattr(arguments, name, with_local_paths(value))


def _usage() -> str:
    width = max(map(len, COMMANDS)) + 2
    rows = [f"  {name:<{width}}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(
        [
            "usage: nnetbuild COMMAND [options]\n\nKaldi's nnet3 in PyTorch.\n\ncommands:",
            *rows,
            "\n'nnetbuild COMMAND --help' lists a command's options.",
        ]
    )
