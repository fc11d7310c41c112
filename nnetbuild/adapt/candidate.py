"""The copy of a model directory that adapting changes, scores, and at last hands over."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nnetbuild.graph.lang_layout import LangLayout
from nnetbuild.io.atomic import write_bytes
from nnetbuild.io.reads import is_present
from nnetbuild.io.streams import read_bytes
from nnetbuild.model_dir.copying import copy_model_directory
from nnetbuild.model_dir.directory import ModelDirectory, copy_if_present
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.model_dir.graph_editing import rewrite_graph
from nnetbuild.model_dir.graph_recovery import Recovered
from nnetbuild.model_dir.layouts import finished_model_folder
from nnetbuild.recognize.acoustic_model import NetworkModel
from nnetbuild.text.lexicon import Pronunciation
from nnetbuild.text.normalization import Words

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    """A model directory at `root`, made from the `original` with its `graph`."""

    root: Path
    original: NetworkModel
    graph: GraphDirectory
    recovered: Recovered

    def reset(self) -> None:
        """Make it a copy of the original."""
        if self.root.exists():
            shutil.rmtree(self.root)
        source = self.original.directory
        copy = copy_model_directory(source, self.graph.root, self.root)
        if not copy.files.feature_files():  # They were found in a conf/ above the original.
            copy.write_feature_options(source.read_feature_options(self.original.input_dim))

    def add_language(
        self, sentences: Sequence[Words], text_weight: float, lexicon: Sequence[Pronunciation]
    ) -> bool:
        """Put text and new words in its graph, and return whether there were any."""
        if not (sentences or lexicon):
            return False
        log.info("making the graph")
        copy = ModelDirectory.find(self.root)
        self._bring_in_grammar(GraphDirectory(copy.files.graph))
        rewrite_graph(
            copy,
            self.recovered,
            sentences=sentences,
            text_weight=text_weight,
            lexicon=lexicon,
        )
        return True

    def _bring_in_grammar(self, graph: GraphDirectory) -> None:
        """Copy a recipe's G, if it is the graph's own. Text is mixed more exactly with that."""
        work = self.original.directory.root.parent
        lang = LangLayout(work / "lang")
        is_recipes = finished_model_folder(work) == self.graph.root.parent
        if not is_recipes or graph.is_lookahead or is_present(graph.grammar_file):
            return
        if is_present(lang.words) and read_bytes(lang.words) == read_bytes(graph.words_file):
            copy_if_present(lang.grammar, graph.grammar_file)

    def write_network(self, model: bytes) -> None:
        """Replace its model file."""
        write_bytes(ModelDirectory.find(self.root).model_file, model)
