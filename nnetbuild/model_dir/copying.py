"""Copying a whole model directory, in whichever layout it has."""

import os
from fnmatch import fnmatch
from pathlib import Path

from nnetbuild.errors import InputError
from nnetbuild.io.atomic import write_bytes
from nnetbuild.io.streams import read_bytes
from nnetbuild.model_dir.directory import ModelDirectory, copy_if_present
from nnetbuild.model_dir.layouts import CHECKPOINTS_FOLDER, KaldiOnlineLayout

# What training and decoding leave beside a model. It can be large, and is of the old weights.
_LEFTOVER_FOLDERS = (CHECKPOINTS_FOLDER, "egs", "log", "q", "decode*", "data", "data_ivectors")
_LEFTOVER_FILES = ("[0-9]*.mdl", "[0-9]*.raw", "ali.*.gz", "lat.*.gz", "cache.*", "log.jsonl")


def copy_model_directory(source: ModelDirectory, graph: Path, target: Path) -> ModelDirectory:
    """Make a copy that is whole in itself and can be written to, and return it.

    Links are followed. The copy's model is the source's `model_file`, even if that is a checkpoint.
    The folder `graph` is brought in, unless it is the source's own.
    """
    files = source.files
    for path in sorted(source.root.iterdir()):
        leftovers = _LEFTOVER_FOLDERS if path.is_dir() else _LEFTOVER_FILES
        if not any(fnmatch(path.name, pattern) for pattern in leftovers):
            _copy(path, target / path.name)
    if graph != files.graph or not graph.is_relative_to(source.root):
        _copy(graph, ModelDirectory.at(target).files.graph)
    write_bytes(target / files.model.relative_to(source.root), source.read_model_bytes())
    return ModelDirectory.find(target)


def relocate_options(copy: ModelDirectory, old_root: Path, new_root: Path) -> None:
    """Have the options of Kaldi's online decoder, which name files in `old_root`, name the copy's.

    `new_root` is where the copy will lie.
    """
    old, new = (os.fsencode(f"={root.absolute()}/") for root in (old_root, new_root))
    for path in KaldiOnlineLayout(copy.root).feature_options_folder.glob("*.conf"):
        write_bytes(path, read_bytes(path).replace(old, new))


def _copy(source: Path, target: Path, above: tuple[Path, ...] = ()) -> None:
    """Copy contents alone, since the original may be read-only. `above` are the folders entered."""
    if source.name.startswith("."):
        return
    if source.is_dir():
        folder = source.resolve()
        if folder in above or target.resolve().is_relative_to(folder):
            raise InputError("this link leads back to a folder that holds it or --dir", source)
        for path in sorted(source.iterdir()):
            _copy(path, target / path.name, (*above, folder))
    elif source.is_file():  # And not a broken link.
        copy_if_present(source, target)
