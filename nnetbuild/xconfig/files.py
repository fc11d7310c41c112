"""Writing the matrices of an expansion to a directory."""

from dataclasses import replace
from pathlib import Path

from nnetbuild.io.atomic import atomic_write
from nnetbuild.io.writer import Writer
from nnetbuild.xconfig.output import Expansion

_UNUSABLE_NAMES = ("", "..", "final.config")


def with_matrices_in(expansion: Expansion, directory: Path, *, absolute: bool) -> Expansion:
    """Write the expansion's matrices to `directory`, and return it with lines that name them.

    The lines give each file's whole path if `absolute`, and otherwise its name alone.
    """
    taken = set(_UNUSABLE_NAMES)
    new_paths: dict[str, str] = {}
    for index, (given_path, matrix) in enumerate(expansion.files.items()):
        name = Path(given_path).name
        if name in taken:
            name = f"matrix{index}.mat"
        taken.add(name)
        with atomic_write(directory / name) as file:
            Writer(file, binary=False).matrix(matrix)
        new_paths[given_path] = str(directory / name) if absolute else name

    lines = []
    for line in expansion.lines:
        if line.values.get("matrix") in new_paths:
            new_path = new_paths[line.values["matrix"]]
            line = replace(line, values={**line.values, "matrix": new_path})
        lines.append(line)
    return replace(expansion, lines=lines)
