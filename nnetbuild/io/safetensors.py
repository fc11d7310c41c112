"""Safetensors files with a checksum, and with errors in our own words."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError

CHECKPOINT_MODEL = "model"  # The tensor of a checkpoint that holds the model file's bytes.
CHECKSUM = "sha256"  # The tensor that holds the digest of the metadata and of all the others.


class DamagedFileError(InputError):
    """A file could be read, but does not hold what was written."""


def is_safetensors(head: bytes) -> bool:
    """Say whether a file's first nine bytes are a 64-bit length and the start of a JSON object."""
    return head[4:9] == b"\0\0\0\0{"


def safetensors_bytes(tensors: Mapping[str, Array], metadata: dict[str, str]) -> bytes:
    """Return the contents of a file with these tensors, and their checksum."""
    checksum = np.frombuffer(_digest(metadata, tensors, tensors.__getitem__), np.uint8)
    return safetensors.numpy.save({**tensors, CHECKSUM: checksum}, metadata)


def _digest(
    metadata: Mapping[str, str], names: Iterable[str], tensor_of: Callable[[str], Array]
) -> bytes:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name in sorted(names):
        tensor = tensor_of(name)
        digest.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        digest.update(tensor.tobytes())
    return digest.digest()


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    """Yield the library's handle on a file, whose tensors it gives as NumPy arrays.

    If the file has a checksum, that is checked first.
    """
    safe_open: Any = safetensors.safe_open
    try:
        with safe_open(path, "numpy") as file:
            _verify(file, path)
            yield file
    except safetensors.SafetensorError as error:
        problem = f"not a checkpoint, or truncated or damaged ({error})"
        raise DamagedFileError(problem, path) from None
    except OSError as error:
        raise InputError(f"cannot be read as a checkpoint ({error})", path) from None


def _verify(file: Any, path: Path) -> None:
    names = set(file.keys())
    if CHECKSUM in names:
        digest = _digest(file.metadata() or {}, names - {CHECKSUM}, file.get_tensor)
        if digest != file.get_tensor(CHECKSUM).tobytes():
            raise DamagedFileError("this checkpoint is damaged: its checksum is wrong", path)


def read_tensor_bytes(path: Path, name: str) -> bytes:
    """Return the bytes of one tensor, such as the model that a checkpoint holds."""
    with open_safetensors(path) as file:
        return bytes(file.get_tensor(name).tobytes())
