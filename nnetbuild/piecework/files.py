"""The files that hold finished work: values, and the files that they were made from.

Each is a zip archive, whose checksums show any damage. The members `0`, `1` and so on are the
values, and `reads` comes last. All are MessagePack, so that opening one runs no code.
"""

import os
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.io.atomic import atomic_write
from nnetbuild.io.reads import Reads, noting_reads, outside_cache, time_of_change

_READS = "reads"


def write_values(path: Path, values: Iterable[object]) -> None:
    """Store values as they are made, with the files that making them reads."""
    encoder = msgspec.msgpack.Encoder(enc_hook=_from_numpy)
    with (
        atomic_write(path, is_durable=False) as file,
        zipfile.ZipFile(file, "w") as archive,
        noting_reads() as reads,
    ):
        for number, value in enumerate(values):
            archive.writestr(str(number), encoder.encode(value))
        # A name need not be valid UTF-8.
        names = {os.fsencode(name): time for name, time in outside_cache(reads).items()}
        archive.writestr(_READS, encoder.encode(names))


def read_values(path: Path, value_type: Any) -> Iterator[Any]:
    """Yield the values of a file that `write_values` wrote."""
    decoder = msgspec.msgpack.Decoder(value_type, dec_hook=_to_numpy)
    with zipfile.ZipFile(path) as archive:
        for number in range(len(archive.namelist()) - 1):
            yield decoder.decode(archive.read(str(number)))


def reads_of(path: Path) -> Reads:
    """Return the files that the values were made from."""
    with zipfile.ZipFile(path) as archive:
        names = msgspec.msgpack.decode(archive.read(_READS), type=dict[bytes, int | None])
    return {os.fsdecode(name): time for name, time in names.items()}


def is_current(path: Path) -> bool:
    """Say whether a file of values is there and whole, and nothing that it rests on has changed."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                return False
        reads = reads_of(path)
    except (OSError, KeyError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile):
        return False
    return all(time_of_change(name) == time for name, time in reads.items())


def _from_numpy(value: Array | np.generic) -> object:
    if isinstance(value, np.generic):
        return value.item()
    return value.dtype.str, value.shape, value.tobytes()


def _to_numpy(wanted: type, stored: tuple[str, list[int], bytes]) -> Array:
    dtype, shape, data = stored
    return np.frombuffer(data, dtype).reshape(shape)
