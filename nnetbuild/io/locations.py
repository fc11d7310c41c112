"""URLs that travel as paths."""

import os
import re
from pathlib import Path, PosixPath
from typing import Self

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+:"
_URL = re.compile(rf"(\w+::)*{_SCHEME}//")
_COLLAPSED = re.compile(rf"((?:^|::){_SCHEME})(?:/|$)(?:@(?=/|$))?")


class Url(PosixPath):
    """Prints with the `//` that a path drops. An empty host is kept as `@`."""

    def __str__(self) -> str:
        return _COLLAPSED.sub(r"\1//", super().__str__())

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return self


def parse_location(text: str) -> Path:
    if not _URL.match(text):
        return Path(text)
    if text.startswith("file://"):
        return Path(text.removeprefix("file://"))
    return Url(text.replace(":///", "://@/"))


def as_location(path: Path | str) -> Path:
    """Also recognises a URL that has been through a plain `Path`."""
    if isinstance(path, str):
        return parse_location(path)
    first = "".join(path.parts[:1])
    if isinstance(path, Url) or not re.fullmatch(_SCHEME, first) or os.path.exists(first):
        return path
    return Path("/", *path.parts[1:]) if first == "file:" else Url(path)
