"""The file that says that a model, or its alignments, has one frame for every n of input."""

from pathlib import Path

from nnetbuild.io.atomic import write_lines
from nnetbuild.io.text import read_count

SUBSAMPLING_FILE = "frame_subsampling_factor"


def subsampling_in(folder: Path) -> int:
    path = folder / SUBSAMPLING_FILE
    return read_count(path) if path.exists() else 1


def write_subsampling(folder: Path, factor: int) -> None:
    if factor > 1:
        write_lines(folder / SUBSAMPLING_FILE, [str(factor)])
    else:
        (folder / SUBSAMPLING_FILE).unlink(missing_ok=True)
