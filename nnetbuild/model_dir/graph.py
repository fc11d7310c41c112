"""A graph directory: the decoding graph, and the names of its words."""

import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from nnetbuild.errors import InputError
from nnetbuild.graph.lang import Lang
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import PLAIN_KINDS, Fst, distinct_labels, read_body, write_fst
from nnetbuild.io.fst_header import Header, ids_of
from nnetbuild.io.mapped import MappedReader
from nnetbuild.model_dir.directory import copy_if_present, read_names
from nnetbuild.model_dir.lookahead_graph import GRAMMAR_KINDS, LookaheadFiles, LookaheadGraph
from nnetbuild.search.composed_graph import ComposedGraph
from nnetbuild.search.graph import SearchGraph, StaticGraph

_STATIC_GRAPH = "HCLG.fst"
_LOOKAHEAD_PAIR = ("HCLr.fst", "Gr.fst")


class GraphDirectory:
    """Reads and writes a graph directory. `path` is the folder, or the graph's own file in it.

    The graph is HCLG if there is one, and otherwise HCL and G, which are composed on demand.
    """

    def __init__(self, path: Path) -> None:
        self.root = path.parent if path.is_file() else path
        self.graph_file = path if path.is_file() else path / _STATIC_GRAPH
        has_half = any(os.path.exists(self.root / name) for name in _LOOKAHEAD_PAIR)
        if self.graph_file.name in _LOOKAHEAD_PAIR or (has_half and not self.graph_file.exists()):
            self.graph_file = self.root / _LOOKAHEAD_PAIR[0]
        self.words_file = self.root / "words.txt"
        self.phones_file = self.root / "phones.txt"
        self.grammar_file = self.root / "G.fst"  # The one that HCLG was made from, if it is kept.

    @property
    def is_lookahead(self) -> bool:
        """Whether the graph is composed on demand. `graph_file` is then HCL."""
        return self.graph_file.name in _LOOKAHEAD_PAIR

    @property
    def lookahead_files(self) -> LookaheadFiles:
        """Where the files of a graph that is composed on demand lie, if this is one."""
        lexicon, grammar = (self.root / name for name in _LOOKAHEAD_PAIR)
        return LookaheadFiles(lexicon, grammar, self.root / "disambig_tid.int", self.words_file)

    def required_files(self) -> list[Path]:
        """Return the files that decoding cannot do without."""
        if not self.is_lookahead:
            return [self.graph_file, self.words_file]
        *graph_files, words_file = self.lookahead_files
        return [*graph_files, words_file] if words_file.exists() else graph_files

    def search_graph(self, transitions: TransitionModel) -> tuple[SearchGraph, Mapping[int, str]]:
        """Return the graph to search, of either kind, and its words by number."""
        if not self.is_lookahead:
            fst, words = self.read()
            return StaticGraph(fst), words
        graph = self.read_lookahead()
        graph.check_transitions(transitions.num_ids)
        return ComposedGraph.of(graph.lexicon, graph.grammar, transitions.num_ids), graph.words

    def read(self) -> tuple[Fst, Mapping[int, str]]:
        """Return a graph from transition-ids to words, and those by number. It has no others.

        For a graph that is composed on demand this is HCL, which allows any words in any order.
        """
        if self.is_lookahead:
            lookahead = self.read_lookahead()
            return lookahead.lexicon_over_words(), lookahead.words
        reader = MappedReader(self.graph_file)
        header = Header.read(reader, PLAIN_KINDS)
        graph = read_body(reader, header)
        words = header.symbols or read_names(self.words_file)
        if len(unknown := np.setdiff1d(distinct_labels(graph.arcs["output"]), ids_of(words))):
            source = "its symbols lack" if header.symbols else "words.txt lacks"
            raise InputError(
                f"the graph has the word {unknown[0]}, which {source}", self.graph_file
            )
        return graph, words

    def read_lookahead(self) -> LookaheadGraph:
        """Return the parts of a graph that is composed on demand."""
        return LookaheadGraph.read(self.lookahead_files)

    def read_grammar(self) -> Fst:
        """Return the G of a graph that is composed on demand, as an acceptor of words."""
        return self.read_lookahead().grammar_over_words()

    def read_words(self) -> Mapping[int, str]:
        """Return the words by number. As in Vosk, symbols in the graph come before words.txt."""
        path = self.lookahead_files.grammar if self.is_lookahead else self.graph_file
        symbols = Header.read(MappedReader(path), GRAMMAR_KINDS).symbols if path.is_file() else None
        return symbols or read_names(self.words_file)

    def word_ids(self) -> dict[str, int]:
        """Return the number of each word, in Unicode's composed form."""
        return {unicodedata.normalize("NFC", word): n for n, word in self.read_words().items()}

    def read_phone_names(self) -> dict[int, str]:
        """Return the phones' names by number, or nothing if they are not recorded."""
        return read_names(self.phones_file) if self.phones_file.exists() else {}

    def write(self, graph: Fst, lang: Lang, *, has_phones: bool) -> None:
        """Write a graph, with the names from the lang directory that it was made from."""
        write_fst(self.root / _STATIC_GRAPH if self.is_lookahead else self.graph_file, graph)
        copy_if_present(lang.words_file, self.words_file)
        if has_phones:
            copy_if_present(lang.phones_file, self.phones_file)

    def copy_from(self, source: "GraphDirectory") -> None:
        """Copy in the files of another graph directory that decoding needs."""
        if source.is_lookahead:
            self.graph_file.unlink(missing_ok=True)  # It would be used in their place.
            copies = [self.root / original.name for original in source.required_files()]
        else:
            copies = [self.root / _STATIC_GRAPH, self.words_file]
        for original, copy in zip(source.required_files(), copies, strict=True):
            copy_if_present(original, copy)
