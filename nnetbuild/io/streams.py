"""Kaldi's extended file names: a path, `-`, `command |`, `| command` or `path:offset`.

Only a string is such a name. A `Path` is a file, whatever it is called.
"""

import gzip
import os
import re
import signal
import subprocess
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PosixPath
from typing import BinaryIO, cast

from nnetbuild.errors import InputError, NnetbuildError, quoted
from nnetbuild.io.atomic import atomic_write
from nnetbuild.io.reads import note_read

NO_PIPES_VARIABLE = "NNETBUILD_NO_PIPES"

_WITH_OFFSET = re.compile(r"(.+):([0-9]{1,18})")
# As Python reports it for the shell itself, and as the shell reports it for a command.
_KILLED_BY_SIGPIPE = (-signal.SIGPIPE, 128 + signal.SIGPIPE)
_GZIP_LEVEL = 6
_PIPE_BYTES = 1 << 16

# What each open `commands_allowed` says. Not a context variable, because it binds every thread.
_permissions: list[bool] = []


class ExtendedPath(PosixPath):
    """An extended name that a user typed for a model, which travels as a path does."""


def is_extended(name: str) -> bool:
    """Say whether the name of an input is anything but a plain path."""
    return name == "-" or is_command(name) or bool(_WITH_OFFSET.fullmatch(name))


@contextmanager
def commands_allowed(is_allowed: bool) -> Iterator[None]:
    """Unless `is_allowed`, refuse within the block every name that is a command."""
    _permissions.append(is_allowed)
    try:
        yield
    finally:
        _permissions.remove(is_allowed)


def split_offset(name: str) -> tuple[str, int]:
    """Return the path and the byte offset of `path:offset`. A plain path has offset 0."""
    match = name[-1:].isdigit() and _WITH_OFFSET.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, 0)


def is_command(name: str) -> bool:
    """Say whether the name of an input is a command whose output is to be read."""
    return name.rstrip().endswith("|")


@contextmanager
def open_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file for reading, and never a command. One named `*.gz` is decompressed."""
    note_read(path)
    try:
        file = gzip.open(path) if path.suffix == ".gz" else path.open("rb")  # noqa: SIM115
    except (OSError, ValueError) as error:
        raise InputError(f"cannot be read: {getattr(error, 'strerror', error)}", path) from None
    try:
        with file:
            yield cast(BinaryIO, file)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"the gzip data is truncated or damaged ({error})", path) from None


def read_bytes(path: Path) -> bytes:
    """Return a file's bytes as they are stored, and note that it was read."""
    note_read(path)
    return path.read_bytes()


@contextmanager
def open_input(name: str | Path) -> Iterator[BinaryIO]:
    """Open standard input (`-`), a command's output (`command |`), or a file at an offset."""
    if isinstance(name, ExtendedPath):
        name = str(name)
    if isinstance(name, Path):
        with open_file(name) as file:
            yield file
    elif name == "-":
        yield sys.stdin.buffer
    elif is_command(name):
        with _command_output(name.rstrip().removesuffix("|")) as stream:
            yield stream
    else:
        path, offset = split_offset(name)
        with open_file(Path(path)) as file:
            if offset:
                _seek(file, offset, path)
            yield file


def _seek(file: BinaryIO, offset: int, path: str) -> None:
    try:
        file.seek(offset)
    except gzip.BadGzipFile:
        raise  # `open_file` explains it.
    except OSError as error:  # The file is a pipe, or the file system allows none so long.
        raise InputError(f"cannot be read at byte {offset} ({error})", path) from None


@contextmanager
def open_output(name: str | Path) -> Iterator[BinaryIO]:
    """Open standard output (`-`), a command's input (`| command`), or a file.

    A file appears only when the block succeeds, and one named `*.gz` is compressed.
    """
    if name in ("-", "/dev/stdout", Path("/dev/stdout")):
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif isinstance(name, str) and name.lstrip().startswith("|"):
        with _command_input(name.lstrip().removeprefix("|")) as stream:
            yield stream
    else:
        with atomic_write(Path(name)) as file:
            if str(name).endswith(".gz"):
                # With no name and no time in the header, equal data gives equal files.
                with gzip.GzipFile(
                    filename="", mode="wb", compresslevel=_GZIP_LEVEL, fileobj=file, mtime=0
                ) as zipped:
                    yield cast(BinaryIO, zipped)
            else:
                yield file


def _in_shell(command: str) -> list[str]:
    """Return the arguments that run a pipeline so that it fails if any part of it does."""
    if not all(_permissions) or os.environ.get(NO_PIPES_VARIABLE):
        raise InputError(f"{quoted(command.strip(), 200)} is a command, which --no-pipes forbids")
    return ["bash", "-o", "pipefail", "-c", command]


def _failure_message(command: str, status: int) -> str:
    return f"the command {quoted(command.strip(), 200)} failed with exit status {status}"


@contextmanager
def _command_output(command: str) -> Iterator[BinaryIO]:
    """Yield what a command prints, and raise afterwards if it failed."""
    with subprocess.Popen(_in_shell(command), stdout=subprocess.PIPE) as process:
        stream = cast(BinaryIO, process.stdout)
        try:
            yield stream
        except InputError:
            # Output that stops short is better explained by the command's own failure.
            stream.close()
            if process.wait() in (0, *_KILLED_BY_SIGPIPE):
                raise
        else:
            # Let the command finish, so that its exit status means something.
            while stream.read(_PIPE_BYTES):
                pass
    if process.returncode:
        raise InputError(_failure_message(command, process.returncode))


@contextmanager
def _command_input(command: str) -> Iterator[BinaryIO]:
    """Yield a command's standard input, and raise afterwards if it failed."""
    process = subprocess.Popen(_in_shell(command), stdin=subprocess.PIPE)
    stream = cast(BinaryIO, process.stdin)
    try:
        yield stream
        stream.flush()
    except BrokenPipeError:
        raise NnetbuildError(f"the command {quoted(command, 200)} stopped reading") from None
    finally:
        with suppress(BrokenPipeError):
            stream.close()
        process.wait()
    if process.returncode:
        raise NnetbuildError(_failure_message(command, process.returncode))
