"""Files that hold one of Kaldi's objects, such as a tree or a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnetbuild.io.atomic import atomic_write
from nnetbuild.io.reader import Reader
from nnetbuild.io.streams import open_file
from nnetbuild.io.writer import Writer


@contextmanager
def reading_object(path: Path) -> Iterator[Reader]:
    """Yield a reader at the start of the file's object, which may be binary or text."""
    with open_file(path) as file:
        reader = Reader(file, str(path))
        reader.start_object()
        yield reader


@contextmanager
def writing_object(path: Path, *, binary: bool = True) -> Iterator[Writer]:
    """Yield a writer for one object. The file appears when the block succeeds."""
    with atomic_write(path) as file:
        writer = Writer(file, binary)
        writer.start_object()
        yield writer
