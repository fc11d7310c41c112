"""Locations: local paths, and URLs that can be passed wherever a `Path` is."""

import os
import re
from pathlib import Path, PosixPath
from typing import Self

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+:"
_URL = re.compile(rf"(\w+::)*{_SCHEME}//")  # fsspec chains protocols: `simplecache::s3://bucket`.
# What a path leaves of `scheme://`, with the `@` that stands for an empty host.
_COLLAPSED_SCHEME = re.compile(rf"((?:^|::){_SCHEME})(?:/|$)(?:@(?=/|$))?")


class Url(PosixPath):
    """A URL as a path, which prints with the `//` that a path drops and is already absolute.

    An empty host, as in `memory:///name`, is held as `@` so that it is not dropped too.
    """

    def __str__(self) -> str:
        return _COLLAPSED_SCHEME.sub(r"\1//", super().__str__())

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return self


def parse_location(text: str) -> Path:
    """Return a `Url` for text such as `s3://bucket/name`, and a plain path for a local file."""
    if not _URL.match(text):
        return Path(text)
    if text.startswith("file://"):
        return Path(text.removeprefix("file://"))
    return Url(text.replace(":///", "://@/"))


def as_location(path: Path | str) -> Path:
    """As `parse_location`, but also recognise a URL that has been through a plain `Path`."""
    if isinstance(path, str):
        return parse_location(path)
    if isinstance(path, Url) or not path.parts:
        return path
    scheme, *rest = path.parts
    if not re.fullmatch(_SCHEME, scheme) or os.path.exists(scheme):
        return path
    return Path("/", *rest) if scheme == "file:" else Url(path)


def cache_folder() -> Path:
    """Return the absolute path of the folder that holds copies of files in stores."""
    if folder := os.environ.get("NNETBUILD_CACHE"):
        return Path(os.path.abspath(os.path.expanduser(folder)))
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "nnetbuild").absolute()
