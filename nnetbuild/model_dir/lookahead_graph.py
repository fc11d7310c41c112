"""The files of a graph that is composed on demand, read and checked against each other."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.graph.grammar import NOT_SPOKEN
from nnetbuild.io.fst import PLAIN_KINDS, Fst, distinct_labels, read_body
from nnetbuild.io.fst_header import Header, ids_of, ids_without
from nnetbuild.io.lookahead_fst import LookaheadFst, read_lookahead_fst
from nnetbuild.io.mapped import MappedReader
from nnetbuild.io.ngram_fst import NGRAM_KIND, NgramFst, read_ngram_body
from nnetbuild.io.text import read_integer_rows
from nnetbuild.model_dir.directory import read_names

GRAMMAR_KINDS = (NGRAM_KIND, *PLAIN_KINDS)


class LookaheadFiles(NamedTuple):
    """The paths of such a graph. `words` is read only if the grammar has no symbols."""

    lexicon: Path
    grammar: Path
    disambiguation: Path
    words: Path


@dataclass(frozen=True)
class LookaheadGraph:
    """HCL and G. HCL's outputs and G's inputs are labels, which need not be the ids of `words`."""

    files: LookaheadFiles
    lexicon: LookaheadFst
    grammar: Fst | NgramFst
    disambiguation: list[int]  # Among HCL's inputs.
    words: Mapping[int, str]
    has_symbols: bool  # Whether the words came from the grammar's file.

    @classmethod
    def read(cls, files: LookaheadFiles) -> Self:
        """Read the files, and refuse a grammar that was made for another lexicon."""
        lexicon = read_lookahead_fst(files.lexicon)
        reader = MappedReader(files.grammar)
        header = Header.read(reader, GRAMMAR_KINDS)
        reader.release()
        grammar = (
            read_ngram_body(reader) if header.kind == NGRAM_KIND else read_body(reader, header)
        )
        graph = cls(
            files=files,
            lexicon=lexicon,
            grammar=grammar,
            disambiguation=[
                label for row in read_integer_rows(files.disambiguation) for label in row
            ],
            words=header.symbols or read_names(files.words),
            has_symbols=bool(header.symbols),
        )
        graph._check_words()
        return graph

    def check_transitions(self, num_ids: int) -> None:
        """Refuse a graph that was not made for a model with this many transition-ids."""
        files = self.files
        if min(self.disambiguation, default=num_ids + 1) <= num_ids:
            raise InputError(
                f"{min(self.disambiguation)} is one of the model's {num_ids} transition-ids; "
                f"this file and {files.lexicon.name} were made for another model",
                files.disambiguation,
            )
        inputs = distinct_labels(self.lexicon.fst.arcs["input"])
        unknown = np.setdiff1d(inputs[inputs > num_ids], self.disambiguation)
        if len(unknown):
            raise InputError(
                f"the input {unknown[0]} is neither one of the model's {num_ids} transition-ids "
                f"nor in {files.disambiguation}; one is cut short, or was made for another model",
                files.lexicon,
            )

    def word_of_label(self) -> Array:
        """Return the id of the word that each of HCL's outputs stands for, or else 0."""
        words = np.zeros(self.lexicon.fst.arcs["output"].max(initial=0) + 1, np.int32)
        if isinstance(self.grammar, NgramFst) or self._is_acceptor():
            labels = outputs = ids_without(self.words, NOT_SPOKEN)
        else:
            labels, outputs = self.grammar.arcs["input"], self.grammar.arcs["output"]
        is_known = (labels > 0) & (labels < len(words))
        words[labels[is_known]] = outputs[is_known]
        return words

    def lexicon_over_words(self) -> Fst:
        """Return HCL without disambiguation symbols, and with no outputs but words."""
        fst = self.lexicon.fst
        words = self.word_of_label()[fst.arcs["output"]]
        is_kept = (words > 0) | (fst.arcs["output"] == 0)
        fst = fst.with_only(is_kept)
        fst.arcs["output"] = words[is_kept]
        fst.arcs["input"][np.isin(fst.arcs["input"], self.disambiguation)] = 0
        return fst

    def grammar_over_words(self) -> Fst:
        """Return G as an acceptor of words, which backs off by epsilons."""
        if isinstance(self.grammar, NgramFst):
            return self.grammar.to_fst()
        arcs = self.grammar.arcs.copy()
        arcs["input"] = arcs["output"]
        return replace(self.grammar, arcs=arcs)

    def _is_acceptor(self) -> bool:
        assert isinstance(self.grammar, Fst)
        return bool((self.grammar.arcs["input"] == self.grammar.arcs["output"]).all())

    def _backs_off_by_a_word(self) -> bool:
        """Return whether G backs off by a label, Kaldi's #0, that in HCL is a word's."""
        if isinstance(self.grammar, NgramFst):
            return False
        arcs = self.grammar.arcs
        labels = arcs["input"][(arcs["output"] == 0) & (arcs["input"] != 0)]
        if 2 * len(labels) < self.grammar.num_states or labels.min() != labels.max():
            return False
        arcs = self.lexicon.fst.arcs
        inputs = arcs["input"][arcs["output"] == labels[0]]
        return not ((inputs == 0) | (inputs >= min(self.disambiguation, default=0))).any()

    def _check_words(self) -> None:
        files, grammar = self.files, self.grammar
        if isinstance(grammar, NgramFst):
            inputs = outputs = distinct_labels(grammar.words)
        else:
            inputs, outputs = (distinct_labels(grammar.arcs[side]) for side in ("input", "output"))
        named = ids_of(self.words)
        source = "its symbols lack" if self.has_symbols else f"{files.words} lacks"
        if len(unknown := np.setdiff1d(outputs, named, assume_unique=True)):
            raise InputError(f"the graph has the word {unknown[0]}, which {source}", files.grammar)

        # Either may have words that the other lacks, but relabelling gives none the final label.
        spoken = distinct_labels(self.lexicon.fst.arcs["output"])
        is_of_another = (
            self.lexicon.final_label in inputs
            or 2 * np.isin(inputs, spoken, assume_unique=True).sum() < len(inputs)
            or (self.has_symbols and 2 * len(named) < len(spoken))
            or self._backs_off_by_a_word()
        )
        if is_of_another:
            raise InputError(
                f"its words are not numbered as those of {files.lexicon}; "
                "the two were not made together, or the grammar was not relabelled",
                files.grammar,
            )
