"""Replacing the language model of a decoding graph with a larger one, in the lattices."""

import logging
import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from nnetbuild.errors import InputError, located, quoted, some_of
from nnetbuild.graph.lang_layout import LangLayout
from nnetbuild.io.atomic import atomic_write
from nnetbuild.io.reads import is_present
from nnetbuild.io.streams import open_file, read_bytes
from nnetbuild.io.text import read_integer_rows, read_symbols
from nnetbuild.lm.arpa import BACKOFF, EPSILON, SENTENCE_MARKS
from nnetbuild.lm.arpa_table import ArpaTable
from nnetbuild.lm.const_arpa import ConstArpa, is_const_arpa
from nnetbuild.lm.const_arpa_writing import write_const_arpa
from nnetbuild.lm.grammar_scorer import GrammarScorer
from nnetbuild.lm.scorer import NgramModel, sentence_cost
from nnetbuild.model_dir.directory import ModelDirectory, copy_if_present
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.search.decoder import Hypothesis
from nnetbuild.search.rescoring import with_costs_of
from nnetbuild.search.word_lattice import WordLattice

log = logging.getLogger(__name__)

_USUAL_UNKNOWN_WORDS = ("<UNK>", "<unk>")
_NOT_WORDS = (EPSILON, BACKOFF, *SENTENCE_MARKS)


@dataclass(frozen=True)
class Rescoring:
    """The language model to put into the lattices, and the one to take out."""

    lm: Path  # An ARPA file, which may be gzipped, or Kaldi's G.carpa.
    old_lm: Path | None = None  # A G.fst or its lang directory. By default, one near the graph.


class Rescorer:
    """Two language models that have been read, and checked against a graph's words."""

    def __init__(self, rescoring: Rescoring, graph: GraphDirectory) -> None:
        self.lm_file = rescoring.lm
        self.grammar_file = find_grammar(rescoring.old_lm, graph)
        word_ids = graph.word_ids()
        _require_same_ids(self.grammar_file, word_ids, graph)
        self._grammar = GrammarScorer(self.grammar_file)
        self._model = self._read_model(word_ids, graph)

        words = [word for word in word_ids if word not in _NOT_WORDS]
        self._missing_words = [word for word in words if not self._model.has_word(word_ids[word])]
        if set(words) <= {*self._missing_words, *_USUAL_UNKNOWN_WORDS}:
            problem = "the language model and the graph have no word in common"
            raise InputError(f"{problem}; do they differ in letter case?", self.lm_file)

    def log_models(self) -> None:
        """Say which grammar is taken out, and what becomes of words that the new model lacks."""
        log.info("rescoring with %s in place of %s", self.lm_file, self.grammar_file)
        if self._missing_words:
            log.info(
                "%d words of the graph are not in %s, and %s: %s",
                len(self._missing_words),
                self.lm_file,
                "count as its unknown word" if self._model.has_unknown_word else "are ruled out",
                some_of(self._missing_words),
            )

    def write(self, const_arpa: Path, grammar: Path) -> None:
        """Store both models, in the forms that Kaldi and Vosk read."""
        copy_if_present(self.grammar_file, grammar)
        if isinstance(self._model, ArpaTable):
            with located(self.lm_file):
                write_const_arpa(const_arpa, self._model.tree())
        else:
            with open_file(self.lm_file) as original, atomic_write(const_arpa) as copy:
                shutil.copyfileobj(original, copy)

    def rescore(self, first_pass: Hypothesis, lattice: WordLattice) -> WordLattice | None:
        """Return a search's word lattice with the new costs, or None if no sentence is left."""
        if first_pass.is_complete and sentence_cost(self._grammar, first_pass.words) == math.inf:
            raise InputError(
                "this grammar does not allow a sentence that the graph does; "
                "give the one that the graph was made from as --old-lm",
                self.grammar_file,
            )
        without_lm = with_costs_of(self._grammar, lattice, scale=-1)
        return with_costs_of(self._model, without_lm, scale=1) if without_lm else None

    def _read_model(self, word_ids: dict[str, int], graph: GraphDirectory) -> NgramModel:
        if self.lm_file.exists() and not self.lm_file.is_file():
            raise InputError("give an ARPA file or a G.carpa, not a folder or a pipe", self.lm_file)
        if is_const_arpa(self.lm_file):
            _require_same_ids(self.lm_file, word_ids, graph)
            return ConstArpa(self.lm_file)
        return ArpaTable(self.lm_file, word_ids, _unknown_word(self.grammar_file, word_ids))


def own_rescoring(model: ModelDirectory, wanted: Rescoring | None = None) -> Rescoring | None:
    """Return the rescoring for a directory's own graph: the one that is `wanted`, or else its own.

    What the directory holds and nothing will use gets a warning.
    """
    files = model.files
    if files.rnnlm.is_dir():
        log.warning("%s is not used: rescoring with an RNNLM is not supported", files.rnnlm)
    grammar = files.rescoring_grammar if is_present(files.rescoring_grammar) else None
    if wanted:
        return replace(wanted, old_lm=wanted.old_lm or grammar)
    if is_present(files.rescoring_lm):
        return Rescoring(files.rescoring_lm, files.rescoring_grammar)
    if grammar:
        log.warning("%s is missing, so nothing is rescored", files.rescoring_lm)
    return None


def find_grammar(old_lm: Path | None, graph: GraphDirectory) -> Path:
    """Return the G.fst that `old_lm` names, or else the one that lies near the graph."""
    if old_lm:
        return LangLayout(old_lm).grammar if old_lm.is_dir() else old_lm
    parent = graph.root.resolve().parent
    for folder in (graph.root, parent, parent / "lang"):
        grammar_file = LangLayout(folder).grammar
        if grammar_file.is_file():
            return grammar_file
    raise InputError(
        "rescoring needs the G.fst that this graph was made from, and there is none in it, "
        "beside it or in ../lang; give the file or its lang directory as --old-lm",
        graph.root,
    )


def _require_same_ids(model_file: Path, word_ids: dict[str, int], graph: GraphDirectory) -> None:
    """Check a model that holds only the ids of words against the words.txt beside it, if any."""
    words_file = LangLayout(model_file.parent).words
    if not is_present(words_file):
        return
    if is_present(graph.words_file) and read_bytes(words_file) == read_bytes(graph.words_file):
        return
    model_ids = read_symbols(words_file)
    for word, number in word_ids.items():
        if word not in _NOT_WORDS and model_ids.get(word) != number:
            raise InputError(
                f"{quoted(word)} is not word {number}, as it is in {graph.words_file}; "
                f"{model_file.name} must be made with the graph's words",
                words_file,
            )


def _unknown_word(grammar_file: Path, word_ids: dict[str, int]) -> int | None:
    """Return the word that stands for all others: the lang directory's, or else a usual one."""
    oov_file = LangLayout(grammar_file.parent).oov_id
    if oov_file.exists():
        return next((row[0] for row in read_integer_rows(oov_file)), None)
    return next((word_ids[word] for word in _USUAL_UNKNOWN_WORDS if word in word_ids), None)
