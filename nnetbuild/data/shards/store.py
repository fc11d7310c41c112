"""A folder on a disk or behind an fsspec URL. Every request ends: it has a deadline and retries."""

import hashlib
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

from nnetbuild.data.shards.index import File
from nnetbuild.data.shards.settings import store_retries, store_timeout
from nnetbuild.errors import InputError, NnetbuildError
from nnetbuild.io.atomic import atomic_write
from nnetbuild.io.locations import Url

log = logging.getLogger(__name__)

T = TypeVar("T")

_PIECE = 1 << 23
_MOST_PARTS = 9000  # S3 allows 10,000.
_SLOWEST_RATE = 1 << 17  # Bytes a second. Anything slower has stalled.
_LONGEST_PAUSE = 30
_S3 = ("s3://", "s3a://")
_SETUP_ERRORS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound")


class AccessError(InputError):
    """The store refuses us. Some do so for any file that is not there."""


@dataclass(frozen=True)
class Store:
    root: Path

    @property
    def is_local(self) -> bool:
        return not isinstance(self.root, Url)

    def size(self, name: str) -> int | None:
        """None if there is no such file."""
        info = self._info(name)
        return None if info is None else int(info.get("size") or 0)

    def pieces(self, name: str, size: int) -> Iterator[bytes]:
        """The first `size` bytes, or as many as there are."""
        position = 0
        while position < size:
            end = min(position + _PIECE, size)
            try:
                piece = self._request(name, partial(_read, position, end), end - position)
            except FileNotFoundError:
                return
            if not piece:
                return
            position += len(piece)
            yield piece

    def problem(self, file: File, keep: Callable[[bytes], object] = len) -> str | None:
        """What is wrong with the store's copy of `file`, whose bytes are passed to `keep`."""
        size = self.size(file.name)
        if size is None:
            return "is missing"
        if size != file.size:
            return f"is damaged: it has {size} bytes, and should have {file.size}"
        digest = hashlib.sha256()
        for piece in self.pieces(file.name, size):
            digest.update(piece)
            keep(piece)
        return None if digest.hexdigest() == file.sha256 else "is damaged: its checksum is wrong"

    def vouches_for(self, name: str, source: Path) -> bool:
        """Whether the store's own checksum shows, with no download, that it has this file."""
        info = self._info(name) or {}
        return "ETag" in info and str(info["ETag"]).strip('"') == _etag(source)

    def send(self, source: Path, name: str) -> None:
        if self.is_local:
            with source.open("rb") as file, atomic_write(self.root / name) as copy:
                shutil.copyfileobj(file, copy)
            return
        from fsspec.callbacks import Callback

        size, progress, is_s3 = source.stat().st_size, Callback(), self._is_s3()
        options = {"chunksize": _part_size(size), "max_concurrency": 1} if is_s3 else {}

        def put(system: Any, path: str) -> None:
            if not is_s3:  # There it would create a bucket for a mistyped name.
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            system.put_file(str(source), path, callback=progress, **options)

        try:
            unreported = min(size, 2 * _part_size(size)) if is_s3 else size
            self._request(name, put, unreported, lambda: progress.value)
        except FileNotFoundError as error:
            raise InputError(f"cannot be written: {error}", self.root / name) from None
        if self.size(name) != size:
            raise NnetbuildError(f"{self.root / name}: the store did not keep it; upload again")

    def _is_s3(self) -> bool:
        return str(self.root).startswith(_S3)

    def _info(self, name: str) -> dict[str, Any] | None:
        try:
            info: dict[str, Any] = self._request(name, _status)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return None if info["type"] == "directory" else info

    def _request(
        self,
        name: str,
        action: Callable[[Any, str], T],
        size: int = 0,
        progress: Callable[[], object] = int,
    ) -> T:
        where = self.root / name
        if self.is_local:
            return action(None, str(where))
        timeout, retries = store_timeout(), store_retries()
        backend = _backend(str(self.root))
        # A connection does not survive a fork, or follow a change of credentials.
        context = os.getpid(), *(item for item in os.environ.items() if item[0].startswith("AWS_"))

        def attempt() -> T:
            if backend == "s3":  # One client serves every bucket.
                return action(_connect("s3://", timeout, context)[0], str(where))
            system, folder = _connect(str(self.root), timeout, context)
            return action(system, f"{folder}/{name}")

        # S3 has timeouts of its own, which come first. Its client also takes a while to load.
        patience = timeout + size / _SLOWEST_RATE + (10 if backend == "s3" else 0)
        for number in range(retries + 1):
            try:
                return _watched(attempt, patience, progress)
            except (FileNotFoundError, NotADirectoryError):
                raise
            except Exception as error:  # Each back end has its own kinds.
                cause = " ".join(str(error).split())[:300] or type(error).__name__
                if isinstance(error, PermissionError) or type(error).__name__ in _SETUP_ERRORS:
                    raise AccessError(
                        f"no access ({cause}); check the credentials", where
                    ) from None
                if _is_mistake(error):
                    raise InputError(f"this URL cannot be used ({cause})", where) from None
            if number < retries:
                log.warning("%s: %s; trying again", where, cause)
                time.sleep(min(0.5 * 2**number, _LONGEST_PAUSE))
        raise NnetbuildError(
            f"{where}: the store failed {retries + 1} times ({cause}); "
            "when it is back, run the same command to go on"
        )


def _status(system: Any, path: str) -> Any:
    if system is not None:
        return system.info(path)
    return {"size": os.stat(path).st_size, "type": "file" if os.path.isfile(path) else "directory"}


def _read(start: int, end: int, system: Any, path: str) -> bytes:
    if system is not None:
        return bytes(system.cat_file(path, start=start, end=end))
    with open(path, "rb") as file:
        return os.pread(file.fileno(), end - start, start)


def _is_mistake(error: Exception) -> bool:
    kinds = ValueError, TypeError, NotImplementedError, ImportError
    return isinstance(error, kinds) or type(error).__name__ == "ParamValidationError"


def _backend(url: str) -> str:
    """Import it, and return its name."""
    import fsspec  # Local data never pays for the import.

    scheme = "s3" if url.startswith(_S3) else url.partition(":")[0]
    if scheme == "s3" and not url.split("/")[2]:
        raise InputError("the bucket is missing; write s3://BUCKET/FOLDER", url)
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        hint = "run pip install 'nnetbuild[s3]'" if scheme == "s3" else error
        raise InputError(f"{scheme}:// needs a package that is missing; {hint}", url) from None
    except ValueError:
        raise InputError(f"fsspec knows no store of the kind {scheme}://", url) from None
    return scheme


@lru_cache(maxsize=16)
def _connect(url: str, timeout: float, _context: object) -> Any:
    """The file system, and the path of `url` in it."""
    import fsspec

    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    if not url.startswith(_S3):
        return fsspec.core.url_to_fs(url, **options)
    # s3fs and botocore each retry too, which would multiply the wait.
    ours = {"connect_timeout": timeout, "read_timeout": timeout, "retries": {"max_attempts": 0}}
    users = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    system = fsspec.filesystem("s3", config_kwargs=ours | users, **options)
    system.retries = 1
    return system, ""


def _watched(action: Callable[[], T], patience: float, progress: Callable[[], object]) -> T:
    """Leave `action` behind in its thread once `progress` has stood still for too long."""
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


def _part_size(size: int) -> int:
    return max(_PIECE, size // _MOST_PARTS)


def _etag(path: Path) -> str:
    """The checksum that S3 gives a file that `send` has sent."""
    size = path.stat().st_size
    part, md5 = _part_size(size), partial(hashlib.md5, usedforsecurity=False)
    with path.open("rb") as file:
        if size < 2 * part:
            return md5(file.read()).hexdigest()
        digests = [md5(data).digest() for data in iter(partial(file.read, part), b"")]
    return f"{md5(b''.join(digests)).hexdigest()}-{len(digests)}"
