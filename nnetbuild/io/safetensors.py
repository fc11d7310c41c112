"""Opening safetensors files, with errors in our own words."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors

from nnetbuild.errors import InputError

CHECKPOINT_MODEL = "model"  # The tensor of a checkpoint that holds the model file's bytes.


def is_safetensors(head: bytes) -> bool:
    """Say whether a file's first nine bytes are a 64-bit length and the start of a JSON object."""
    return head[4:9] == b"\0\0\0\0{"


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    """Yield the library's handle on a file, whose tensors it gives as NumPy arrays."""
    safe_open: Any = safetensors.safe_open
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"not a checkpoint, or truncated or damaged ({error})", path) from None


def read_tensor_bytes(path: Path, name: str) -> bytes:
    """Return the bytes of one tensor, such as the model that a checkpoint holds."""
    with open_safetensors(path) as file:
        return bytes(file.get_tensor(name).tobytes())
