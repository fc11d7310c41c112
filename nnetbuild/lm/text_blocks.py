"""Reading a text file many lines at a time, where a step of Python for each line is too slow."""

import io
from collections.abc import Generator
from pathlib import Path
from typing import Any, NoReturn, cast

from nnetbuild.errors import InputError
from nnetbuild.io.streams import open_file
from nnetbuild.io.text import _HEAD_BYTES, _encoding_of, read_lines

_BLOCK_CHARACTERS = 1 << 20


def read_blocks(path: Path) -> Generator[str, None, None]:
    """Yield the text of a file as `read_lines` decodes it, in blocks that end with a newline."""
    with open_file(path) as file:
        encoding = _encoding_of(cast(Any, file).peek(_HEAD_BYTES)[:_HEAD_BYTES])
        with io.TextIOWrapper(file, encoding) as text:
            try:
                while block := text.read(_BLOCK_CHARACTERS) + text.readline():
                    if "\0" in block:
                        _refuse(path)
                    yield block if block.endswith("\n") else f"{block}\n"
            except UnicodeError:
                _refuse(path)


def _refuse(path: Path) -> NoReturn:
    """Raise the error of `read_lines`, which names the first line that is not text."""
    for _ in read_lines(path):
        pass
    raise InputError("the file changed while it was being read", path)
