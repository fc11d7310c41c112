"""Opening safetensors files, with errors in our own words."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors

from nnetbuild.errors import InputError


def is_safetensors(head: bytes) -> bool:
    """The file starts with a 64-bit length and a JSON object."""
    return head[4:9] == b"\0\0\0\0{"


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    safe_open: Any = safetensors.safe_open
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"not a checkpoint, or truncated or damaged ({error})", path) from None


def read_tensor_bytes(path: Path, name: str) -> bytes:
    with open_safetensors(path) as file:
        return bytes(file.get_tensor(name).tobytes())
