"""Requests to a store behind an fsspec URL. Every request ends: it has a deadline and retries."""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from nnetbuild.data.shards import s3
from nnetbuild.data.shards.settings import store_retries, store_timeout
from nnetbuild.errors import InputError, NnetbuildError

log = logging.getLogger(__name__)

T = TypeVar("T")

_SLOWEST_RATE = 1 << 17  # Bytes a second. Anything slower has stalled.
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30
# S3 has timeouts of its own, which should come first. Its client also takes a while to load.
_S3_GRACE_SECONDS = 10
_LONGEST_CAUSE = 300  # Characters.
# These are botocore's, which may not be installed.
_CREDENTIAL_ERRORS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound")
_URL_ERRORS = (ValueError, TypeError, NotImplementedError, ImportError)


class AccessError(InputError):
    """The store refuses us. Some do so for any file that is not there."""


def request(
    root: Path,
    name: str,
    action: Callable[[Any, str], T],
    *,
    size: int = 0,
    progress: Callable[[], object] = lambda: None,
    retries: int | None = None,
) -> T:
    """Return `action(file_system, path)` for the file `name` below the URL `root`.

    An attempt is given up when `progress` has stood still for the timeout, plus the time to move
    `size` bytes. A missing file raises FileNotFoundError or NotADirectoryError, as on a disk.
    """
    where = root / name
    timeout = store_timeout()
    retries = store_retries() if retries is None else retries
    is_s3 = str(root).startswith(s3.URL_PREFIXES)
    _import_back_end(str(root))
    context = _connection_context()

    def attempt() -> T:
        if is_s3:
            system, _ = _connect("s3://", timeout, context)
            return action(system, str(where))
        system, folder = _connect(str(root), timeout, context)
        return action(system, f"{folder}/{name}")

    patience = timeout + size / _SLOWEST_RATE + (_S3_GRACE_SECONDS if is_s3 else 0)
    for number in range(retries + 1):
        try:
            return _run_until_stalled(attempt, patience, progress)
        except (FileNotFoundError, NotADirectoryError):
            raise
        except Exception as error:  # Each back end has its own kinds.
            cause = " ".join(str(error).split())[:_LONGEST_CAUSE] or type(error).__name__
            _raise_if_permanent(error, cause, where)
        if number < retries:
            log.warning("%s: %s; trying again", where, cause)
            time.sleep(min(_FIRST_PAUSE_SECONDS * 2**number, _LONGEST_PAUSE_SECONDS))
    raise NnetbuildError(
        f"{where}: the store failed {retries + 1} times ({cause}); "
        "when it is back, run the same command to go on"
    )


def _raise_if_permanent(error: Exception, cause: str, where: Path) -> None:
    """Raise an InputError for a failure that trying again cannot cure."""
    kind = type(error).__name__
    if isinstance(error, PermissionError) or kind in _CREDENTIAL_ERRORS:
        raise AccessError(f"no access ({cause}); check the credentials", where) from None
    if isinstance(error, _URL_ERRORS) or kind == "ParamValidationError":
        raise InputError(f"this URL cannot be used ({cause})", where) from None


def _import_back_end(url: str) -> None:
    """Import the package that serves a URL, or raise an InputError that says why none does."""
    import fsspec  # Local data never pays for the import.

    scheme = "s3" if url.startswith(s3.URL_PREFIXES) else url.partition(":")[0]
    bucket = url.partition("://")[2].partition("/")[0]
    if scheme == "s3" and not bucket:
        raise InputError("the bucket is missing; write s3://BUCKET/FOLDER", url)
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        hint = "run pip install 'nnetbuild[s3]'" if scheme == "s3" else error
        raise InputError(f"{scheme}:// needs a package that is missing; {hint}", url) from None
    except ValueError:
        raise InputError(f"fsspec knows no store of the kind {scheme}://", url) from None


def _connection_context() -> object:
    """Return a value that changes after a fork or a change of credentials, as a connection must."""
    credentials = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return os.getpid(), credentials


@lru_cache(maxsize=16)
def _connect(url: str, timeout: float, _context: object) -> Any:
    """Return the file system, and the path of `url` in it. `_context` only keys the cache."""
    import fsspec

    options = {"skip_instance_cache": True, "use_listings_cache": False}
    if url.startswith(s3.URL_PREFIXES):
        return s3.connect(timeout, **options), ""
    return fsspec.core.url_to_fs(url, **options)


def _run_until_stalled(
    action: Callable[[], T], patience: float, progress: Callable[[], object]
) -> T:
    """Return `action()`, or leave it in its thread once `progress` stops for `patience` seconds."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    while True:
        before = progress()
        if wait([future], patience).done:
            return future.result()
        if progress() == before:
            raise TimeoutError(f"no answer in {patience:.0f} s")
