"""The file that says that a model, or its alignments, has one frame for every n of input."""

from pathlib import Path

from nnetbuild.io.text import read_count

SUBSAMPLING_FILE = "frame_subsampling_factor"


def subsampling_in(folder: Path) -> int:
    path = folder / SUBSAMPLING_FILE
    return read_count(path) if path.exists() else 1
