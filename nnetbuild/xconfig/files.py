"""Writing an expansion to a directory."""

from dataclasses import replace
from pathlib import Path

from nnetbuild.io.atomic import atomic_write
from nnetbuild.io.writer import Writer
from nnetbuild.xconfig.output import Expansion


def with_matrices_in(expansion: Expansion, directory: Path, *, absolute: bool) -> Expansion:
    """Write the matrices that the expansion made, and point its lines at them."""
    names: dict[str, str] = {}
    for index, (given, matrix) in enumerate(expansion.files.items()):
        name = Path(given).name
        if name in ("", "..", "final.config") or name in map(_file_name, names.values()):
            name = f"matrix{index}.mat"
        with atomic_write(directory / name) as file:
            Writer(file, binary=False).matrix(matrix)
        names[given] = str(directory / name) if absolute else name
    lines = [
        replace(line, values={**line.values, "matrix": names[line.values["matrix"]]})
        if line.values.get("matrix") in names
        else line
        for line in expansion.lines
    ]
    return replace(expansion, lines=lines)


def _file_name(path: str) -> str:
    return Path(path).name
