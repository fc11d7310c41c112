"""A model directory in a zip file, as Vosk publishes them. It is unpacked once, into the cache."""

import hashlib
import logging
import os
import shutil
import stat
import tempfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from nnetbuild.errors import InputError, quoted
from nnetbuild.io.locations import cache_folder
from nnetbuild.io.streams import open_file
from nnetbuild.model_dir.layouts import holds_model

log = logging.getLogger(__name__)

_ZIP_MARK = b"PK\x03\x04"
_MOST_MEMBERS = 10_000
_MOST_EXPANSION = 100  # Models shrink to about a half, and graphs to a tenth at the least.
_FINDER_FOLDER = "__MACOSX"
_UNIX_MODE_SHIFT = 16
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)


def is_zip(path: Path | str) -> bool:
    """Whether this is a file that begins as a zip file does, even if its end is missing."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open_file(Path(path)) as file:
        return file.read(len(_ZIP_MARK)) == _ZIP_MARK


def unpacked(path: Path) -> Path:
    """Return the folder of the model directory in a zip file. It must not be changed."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = _checked_members(archive, path)
            folder = cache_folder() / "models" / _digest(members)
            if not _is_whole(folder, members):
                _unpack(archive, members, folder, path)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"the zip file is truncated or damaged ({error})", path) from None
    return _model_folder(folder, path)


def _checked_members(archive: zipfile.ZipFile, path: Path) -> dict[Path, zipfile.ZipInfo]:
    """Return the files by their relative paths, having checked that they are safe to write."""
    members = {}
    for member in archive.infolist():
        name = PureWindowsPath(member.filename)  # It takes both kinds of slash.
        if name.anchor or ".." in name.parts:
            raise InputError(f"{quoted(member.filename)} would lie outside the model", path)
        if stat.S_ISLNK(member.external_attr >> _UNIX_MODE_SHIFT):
            raise InputError(f"{quoted(member.filename)} is a link; zip the file itself", path)
        is_file = name.parts and not member.filename.endswith(("/", "\\"))
        if is_file and _FINDER_FOLDER not in name.parts:
            members[Path(*name.parts)] = member
    # The library never gives more of a member than its stated size.
    size = sum(member.file_size for member in members.values())
    if len(members) > _MOST_MEMBERS or size > _MOST_EXPANSION * path.stat().st_size:
        problem = (
            f"it would unpack to {len(members):,} files of {size:,} bytes, which no model does"
        )
        raise InputError(problem, path)
    return members


def _digest(members: dict[Path, zipfile.ZipInfo]) -> str:
    listing = [(str(name), member.file_size, member.CRC) for name, member in members.items()]
    return hashlib.sha256(repr(sorted(listing)).encode()).hexdigest()[:16]


def _is_whole(folder: Path, members: dict[Path, zipfile.ZipInfo]) -> bool:
    return all(
        (folder / name).is_file() and (folder / name).stat().st_size == member.file_size
        for name, member in members.items()
    )


def _unpack(
    archive: zipfile.ZipFile, members: dict[Path, zipfile.ZipInfo], folder: Path, path: Path
) -> None:
    """Write each file under a hidden name first, since other processes may be doing the same."""
    log.info("unpacking %s into %s", path, folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
            partial = Path(scratch, "member")
            for name, member in members.items():
                with archive.open(member) as source, partial.open("wb") as target:
                    shutil.copyfileobj(source, target)
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                partial.replace(folder / name)
    except OSError as error:
        problem = f"cannot be unpacked into {folder}: {error.strerror or error}"
        raise InputError(f"{problem}; NNETBUILD_CACHE chooses another place", path) from None


def _model_folder(folder: Path, path: Path) -> Path:
    """Return the model directory in what was unpacked, which is usually one folder down."""
    while not holds_model(folder):
        inner = [entry for entry in folder.glob("[!.]*") if entry.is_dir()]
        inner = list(filter(holds_model, inner)) or inner
        if len(inner) != 1:
            raise InputError("expected one model directory, with a final.mdl, in this zip", path)
        folder = inner[0]
    return folder
