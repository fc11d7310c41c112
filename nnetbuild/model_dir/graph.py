"""A graph directory: the decoding graph, and the names of its words."""

from pathlib import Path

import numpy as np

from nnetbuild.errors import InputError
from nnetbuild.graph.lang import Lang
from nnetbuild.io.fst import Fst, read_fst, write_fst
from nnetbuild.model_dir.directory import copy_if_present, read_names


class GraphDirectory:
    """Reads and writes a graph directory. `path` is the folder, or the graph's own file in it."""

    def __init__(self, path: Path) -> None:
        self.graph_file = path if path.is_file() else path / "HCLG.fst"
        self.root = self.graph_file.parent
        self.words_file = self.root / "words.txt"
        self.phones_file = self.root / "phones.txt"

    def required_files(self) -> list[Path]:
        """Return the files that decoding cannot do without."""
        return [self.graph_file, self.words_file]

    def read(self) -> tuple[Fst, dict[int, str]]:
        """Return the graph and its words by number, having checked that it has no others."""
        graph = read_fst(self.graph_file)
        words = read_names(self.words_file)
        unknown = set(np.unique(graph.arcs["output"]).tolist()) - {0, *words}
        if unknown:
            raise InputError(
                f"the graph has the word {min(unknown)}, which words.txt lacks", self.graph_file
            )
        return graph, words

    def read_phone_names(self) -> dict[int, str]:
        """Return the phones' names by number, or nothing if they are not recorded."""
        return read_names(self.phones_file) if self.phones_file.exists() else {}

    def write(self, graph: Fst, lang: Lang, *, has_phones: bool) -> None:
        """Write a graph, with the names from the lang directory that it was made from."""
        write_fst(self.graph_file, graph)
        copy_if_present(lang.words_file, self.words_file)
        if has_phones:
            copy_if_present(lang.phones_file, self.phones_file)

    def copy_from(self, source: "GraphDirectory") -> None:
        """Copy in the files of another graph directory that decoding needs."""
        for original, copy in zip(source.required_files(), self.required_files(), strict=True):
            copy_if_present(original, copy)
