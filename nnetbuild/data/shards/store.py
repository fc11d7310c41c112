"""A folder of files, on a disk or behind an fsspec URL."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nnetbuild.data.shards import s3
from nnetbuild.data.shards.index import File, Slice
from nnetbuild.data.shards.remote import request
from nnetbuild.errors import InputError, NnetbuildError
from nnetbuild.io.atomic import atomic_write
from nnetbuild.io.locations import Url

_PIECE_BYTES = 1 << 23


@dataclass(frozen=True)
class Store:
    """Reads, checks and writes files by their names below `root`, which is a path or a `Url`."""

    root: Path

    @property
    def is_local(self) -> bool:
        """Whether the files can be opened where they are."""
        return not isinstance(self.root, Url)

    def size(self, name: str) -> int | None:
        """Return a file's size in bytes, or None if there is no such file."""
        info = self._info(name)
        return None if info is None else int(info.get("size") or 0)

    def pieces(self, name: str, size: int, offset: int = 0) -> Iterator[bytes]:
        """Yield `size` bytes of a file from `offset` on, in pieces, or as many as there are."""
        position, end = offset, offset + size
        while position < end:
            try:
                piece = self._read(name, position, min(position + _PIECE_BYTES, end))
            except FileNotFoundError:
                return
            if not piece:
                return
            position += len(piece)
            yield piece

    def problem(self, file: File, keep: Callable[[bytes], object] | None = None) -> str | None:
        """Return what is wrong with the store's copy of `file`, or None if it is good.

        The words can follow "this file". Each piece that is read is also passed to `keep`.
        """
        if isinstance(file, Slice):
            data = b"".join(self.pieces(file.name, file.size, file.offset))
            if keep:
                keep(data)
            return None if len(data) == file.size else "is missing, or is cut short"
        size = self.size(file.name)
        if size is None:
            return "is missing"
        if size != file.size:
            return f"is damaged: it has {size} bytes, and should have {file.size}"
        digest = hashlib.sha256()
        for piece in self.pieces(file.name, size):
            digest.update(piece)
            if keep:
                keep(piece)
        return None if digest.hexdigest() == file.sha256 else "is damaged: its checksum is wrong"

    def vouches_for(self, name: str, source: Path) -> bool:
        """Say whether the store's checksum shows, with no download, that `name` equals `source`."""
        info = self._info(name) or {}
        return "ETag" in info and str(info["ETag"]).strip('"') == s3.etag(source)

    def send(self, source: Path, name: str) -> None:
        """Copy a local file into the store, under this name."""
        if self.is_local:
            with source.open("rb") as file, atomic_write(self.root / name) as copy:
                shutil.copyfileobj(file, copy)
            return
        size = source.stat().st_size
        try:
            self._put(source, name, size)
        except FileNotFoundError as error:
            raise InputError(f"cannot be written: {error}", self.root / name) from None
        if self.size(name) != size:
            raise NnetbuildError(f"{self.root / name}: the store did not keep it; upload again")

    def _put(self, source: Path, name: str, size: int) -> None:
        if str(self.root).startswith(s3.URL_PREFIXES):
            try:
                s3.upload(source, partial(self._call_s3, name))
            except FileNotFoundError:
                # If only the last answer was lost, asking again finds the upload gone.
                if not self.vouches_for(name, source):
                    raise
            return
        from fsspec.callbacks import Callback

        sent = Callback()

        def put(system: Any, path: str) -> None:
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
            system.put_file(str(source), path, callback=sent)

        # A store may report no progress until the end.
        request(self.root, name, put, size=size, progress=lambda: sent.value)

    def _call_s3(self, name: str, method: str, retries: int | None = None, **fields: Any) -> Any:
        def call(system: Any, path: str) -> Any:
            bucket, key, _ = system.split_path(path)
            return system.call_s3(method, Bucket=bucket, Key=key, **fields)

        return request(self.root, name, call, size=len(fields.get("Body", b"")), retries=retries)

    def _read(self, name: str, start: int, end: int) -> bytes:
        if self.is_local:
            with (self.root / name).open("rb") as file:
                return os.pread(file.fileno(), end - start, start)

        def read(system: Any, path: str) -> bytes:
            return bytes(system.cat_file(path, start=start, end=end))

        return request(self.root, name, read, size=end - start)

    def _info(self, name: str) -> dict[str, Any] | None:
        """Return fsspec's description of a file, or None if there is no such file."""
        try:
            if self.is_local:
                path = self.root / name
                size = os.stat(path).st_size
                return {"size": size} if os.path.isfile(path) else None
            info: dict[str, Any] = request(self.root, name, lambda system, path: system.info(path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        return None if info["type"] == "directory" else info
