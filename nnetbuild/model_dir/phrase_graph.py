"""A graph for a user's list of phrases, in place of a model directory's language model."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, groupby
from pathlib import Path
from typing import Self

import numpy as np

from nnetbuild.errors import InputError, quoted
from nnetbuild.graph.phrases import Phrase, commonest_words, phrase_grammar
from nnetbuild.graph.rebuilding import GraphBuilder, self_loop_scale_of
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import Fst, distinct_labels
from nnetbuild.io.lookahead_fst import LookaheadFst
from nnetbuild.io.text import read_lines, words_of
from nnetbuild.io.timed_text import Word
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.model_dir.graph_recovery import recover
from nnetbuild.search.composed_graph import ComposedGraph
from nnetbuild.text.normalization import Normalizer

UNKNOWN = "[unk]"

PhraseSource = str | os.PathLike[str] | Iterable[str]  # A file, or its lines.


@dataclass(frozen=True)
class PhraseList:
    """The phrases as a user wrote them, each with its place for messages."""

    lines: Sequence[tuple[object, list[str]]]

    @classmethod
    def read(cls, source: PhraseSource) -> Self:
        """Read a phrase from each line. One that is only [unk] adds nothing."""
        lines: Iterable[tuple[object, str]]
        if isinstance(source, str | os.PathLike):
            where: object = Path(source)
            lines = read_lines(Path(source))
        else:
            where = "grammar"
            lines = ((f"phrase {n} of the grammar", line) for n, line in enumerate(source, 1))
        split = [(place, words_of(line)) for place, line in lines]
        phrases = [(place, words) for place, words in split if set(words) - {UNKNOWN}]
        if not phrases:
            raise InputError("there is no phrase here; give one on each line", where)
        return cls(phrases)

    def graph(
        self, directory: ModelDirectory, graph: GraphDirectory, transitions: TransitionModel
    ) -> tuple[ComposedGraph, Mapping[int, str]]:
        """Return the graph to search in place of the directory's own, and its words by number."""
        if directory.is_ctc:
            raise InputError(
                "a CTC model takes no grammar; make it a graph instead", directory.root
            )
        make = self._with_lookahead if graph.is_lookahead else self._with_recovered_lexicon
        lexicon, grammar, names = make(directory, graph, transitions)
        return ComposedGraph.of(lexicon, grammar, transitions.num_ids), names

    def _with_lookahead(
        self, directory: ModelDirectory, graph: GraphDirectory, transitions: TransitionModel
    ) -> tuple[LookaheadFst, Fst, dict[int, str]]:
        parts = graph.read_lookahead()
        parts.check_transitions(transitions.num_ids)
        spoken = distinct_labels(parts.lexicon.fst.arcs["output"])
        word_of_label = parts.word_of_label()
        label_of_word = np.zeros(max(parts.words) + 1, np.int32)
        label_of_word[word_of_label[spoken]] = spoken
        label_of_word[0] = 0

        has_label = label_of_word.astype(bool).tolist()
        ids = {name: number for number, name in parts.words.items() if has_label[number]}
        unknown = len(label_of_word)
        phrases, names = self._spelled(directory, ids, unknown)
        fillers = {w: cost for w, cost in commonest_words(parts.grammar).items() if has_label[w]}
        labels = {word: int(label_of_word[word]) for word in {*fillers, *names} - {unknown}}
        return parts.lexicon, phrase_grammar(phrases, fillers, labels, unknown), names

    def _with_recovered_lexicon(
        self, directory: ModelDirectory, graph: GraphDirectory, transitions: TransitionModel
    ) -> tuple[LookaheadFst, Fst, dict[int, str]]:
        recovered = recover(directory, graph, transitions)
        ways = recovered.pronunciations
        fst, words = graph.read()
        unknown = max(words) + 1
        ids = {name: number for number, name in words.items() if name in ways}
        phrases, names = self._spelled(directory, ids, unknown)
        fillers = {word: cost for word, cost in commonest_words(fst).items() if words[word] in ways}

        sounds = {word: ways[words[word]] for word in {*fillers, *names} - {unknown}}
        in_order = sorted(sounds, key=lambda word: (sounds[word][0], word))
        labels = {word: label for label, word in enumerate(in_order, 1)}
        builder = GraphBuilder(
            recovered.hmms, recovered.silence, self_loop_scale_of(fst, transitions)
        )
        lexicon = builder.hcl({labels[word]: sounds[word] for word in in_order}, len(labels) + 1)
        return lexicon, phrase_grammar(phrases, fillers, labels, unknown), names

    def _spelled(
        self, directory: ModelDirectory, ids: dict[str, int], unknown: int
    ) -> tuple[list[Phrase], dict[int, str]]:
        """Return the distinct phrases as ids, given those of the model's words, and their names."""
        ids[UNKNOWN] = unknown

        @cache  # It takes seconds for a large vocabulary, so it is the last resort.
        def normalizer() -> Normalizer:
            return Normalizer.of(ids.keys(), directory.read_text_rules())

        spelled = []
        for place, written in self.lines:
            for words in _spellings(written, normalizer):
                if words and all(word in ids for word in words):
                    spelled.append(words)
                    break
            else:
                lacking = next((word for word in words if word not in ids), written[0])
                problem = f"the model does not know the word {quoted(lacking)}"
                raise InputError(f"{problem}; add it with 'nnetbuild adapt --lexicon'", place)
        phrases = sorted({tuple(ids[word] for word in words) for words in spelled})
        return phrases, {ids[word]: word for word in chain([UNKNOWN], *spelled)}


def _spellings(words: list[str], normalizer: Callable[[], Normalizer]) -> Iterator[list[str]]:
    """Yield the ways in which a model might spell a phrase, the quickest to find first."""
    yield words
    for change in (str.lower, str.upper, lambda word: unicodedata.normalize("NFD", word)):
        yield [word if word == UNKNOWN else change(word) for word in words]
    yield list(normalizer()(words))


def with_unknown_joined(words: Iterable[Word]) -> list[Word]:
    """Return the words with one [unk] for each run of them."""
    joined: list[Word] = []
    for is_unknown, group in groupby(words, lambda word: word.word == UNKNOWN):
        run = list(group)
        if is_unknown:
            surest = max(run, key=lambda word: word.confidence or 0)
            run = [surest._replace(start=run[0].start, end=run[-1].end)]
        joined += run
    return joined
