"""Lock files, also on file systems that have no `flock`, as Lustre and NFS may not."""

import errno
import fcntl
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, TextIO

from nnetbuild.errors import InputError
from nnetbuild.io.confinement import require_inside

log = logging.getLogger(__name__)

_LOCK_FILE = ".lock"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
_LONGEST_HOLDER = 300  # Characters of a process id and a host's name.
_LONGEST_PROCESS_ID = 9  # Digits.


def lacks_locks(error: OSError) -> bool:
    """Say whether an error of `flock` means that the file system has no such thing."""
    return error.errno in _NO_LOCKS


def is_running(process_id: int) -> bool:
    """Say whether this machine has a process with this id."""
    try:
        os.kill(process_id, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass  # It is another user's.
    return True


@contextmanager
def locked_directory(directory: Path) -> Iterator[None]:
    """Create a directory and lock it for the block, or refuse if another run holds it.

    The system drops the lock when its holder dies.
    """
    with _open_lock(directory) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            process_id, _ = _holder(lock)
            _refuse(directory, process_id)
        except OSError as error:
            if not lacks_locks(error):
                raise
            _check_holder(lock, directory)
        lock.truncate(0)
        lock.write(f"{os.getpid()} {socket.gethostname()}")
        lock.flush()
        try:
            yield
        finally:
            lock.truncate(0)


def _open_lock(directory: Path) -> TextIO:
    require_inside(directory)
    path = directory / _LOCK_FILE
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():
            path.unlink()
        return path.open("a+", errors="replace")
    except OSError as error:
        raise InputError(f"cannot be used as a directory: {error.strerror}", directory) from None


def _holder(lock: TextIO) -> tuple[str, str]:
    """Return the process id and the host that a lock file names. Either may be empty."""
    lock.seek(0)
    process_id, _, host = lock.read(_LONGEST_HOLDER).strip().partition(" ")
    return process_id, host


def _check_holder(lock: TextIO, directory: Path) -> None:
    """In place of a lock, refuse if the process that the file names still runs here."""
    process_id, host = _holder(lock)
    is_id = process_id.isdecimal() and len(process_id) <= _LONGEST_PROCESS_ID
    is_another_here = is_id and host == socket.gethostname() and int(process_id) != os.getpid()
    if is_another_here and is_running(int(process_id)):
        _refuse(directory, process_id)
    log.warning(
        "%s: this file system has no locks (flock), so a second run from another machine "
        "would not be noticed",
        directory,
    )


def _refuse(directory: Path, process_id: str) -> NoReturn:
    raise InputError(
        f"another run (process {process_id}) is already using this directory; "
        "wait for it, or choose another --dir",
        directory,
    ) from None
