"""Putting a user's text and new words into the graph of a model directory.

The text's n-grams are interpolated with the directory's own. Where it has no n-gram model to mix
with, as in a bare HCLG, one is estimated from sentences drawn from the graph, and the old graph is
kept beside the new as a second way to say any sentence.
"""

import logging
import math
import shutil
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnetbuild.errors import InputError, located, quoted, some_of
from nnetbuild.graph.rebuilding import GraphBuilder, Sounds, either, self_loop_scale_of
from nnetbuild.graph.sampling import random_sentences
from nnetbuild.io.atomic import atomic_write, write_lines
from nnetbuild.io.fst import ARC, Fst, const_pieces, distinct_labels, read_fst, write_fst
from nnetbuild.io.fst_header import SymbolTable
from nnetbuild.io.lookahead_fst import write_lookahead_fst
from nnetbuild.io.ngram_fst import NgramFst, write_ngram_fst
from nnetbuild.io.reads import is_present
from nnetbuild.lm.const_arpa_writing import add_unigrams
from nnetbuild.lm.mixing import cost_of_new_word, interpolated, with_unigrams
from nnetbuild.lm.ngram_building import model_of_grammar, model_of_sentences
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.model_dir.graph_recovery import Recovered
from nnetbuild.model_dir.layouts import Layout
from nnetbuild.text.lexicon import Pronunciation

log = logging.getLogger(__name__)

_ORDER = 3
_FEWEST_DRAWN_WORDS = 30_000
_MOST_DRAWN_WORDS = 1_000_000
_ARCS_FOR_A_DRAWN_WORD = 4


def rewrite_graph(
    model: ModelDirectory,
    recovered: Recovered,
    *,
    sentences: Sequence[Sequence[str]],
    text_weight: float,
    lexicon: Sequence[Pronunciation],
) -> None:
    """Change the graph of a model directory in place, and its rescore/ to match.

    The `sentences` are in the model's spelling, and get the share `text_weight` of the probability.
    The words of `lexicon` are added, or get further pronunciations. Every word keeps its id.
    """
    graph = GraphDirectory(model.files.graph)
    change = _Change(recovered.with_words(lexicon), lexicon, sentences, text_weight)
    with located(graph.graph_file):
        rewrite = _rewrite_lookahead if graph.is_lookahead else _rewrite_static
        words, ngrams = rewrite(graph, model.files, change)
    if is_present(graph.words_file) and words.added:
        write_lines(graph.words_file, (f"{name} {n}" for n, name in words.names.items()))
    if not is_present(model.files.rescoring_lm):
        return
    if change.is_text_alone:
        log.info(
            "%s is left out, since the text is to count alone", model.files.rescoring_lm.parent
        )
        shutil.rmtree(model.files.rescoring_lm.parent)
    else:
        _extend_rescoring(model.files, ngrams)
    if model.files.rnnlm.is_dir() and (words.added or change.is_text_alone):
        log.warning("%s is left out, since it cannot be changed to match", model.files.rnnlm)
        shutil.rmtree(model.files.rnnlm)


@dataclass(frozen=True)
class _Change:
    recovered: Recovered  # With the new pronunciations.
    lexicon: Sequence[Pronunciation]
    sentences: Sequence[Sequence[str]]
    text_weight: float

    @property
    def is_text_alone(self) -> bool:
        return bool(self.sentences) and self.text_weight == 1


class _Words:
    """A graph's words, and the new ones. Those are numbered from `first_free` by their sounds."""

    def __init__(self, old: Mapping[int, str], change: _Change, first_free: int = 0) -> None:
        self._ways = ways = change.recovered.pronunciations
        self.names = dict(old.items())
        self.has_symbols = isinstance(old, SymbolTable)
        composed = {unicodedata.normalize("NFC", name): n for n, name in self.names.items()}
        ids = composed | {name: n for n, name in self.names.items()}
        given = {entry.word for entry in change.lexicon}
        new = sorted(given - ids.keys(), key=lambda word: (ways[word][0], word))
        self.added = dict(enumerate(new, max(first_free, max(self.names) + 1)))
        self.names |= self.added
        ids |= {name: n for n, name in self.added.items()}
        self.spoken = {name: n for name, n in ids.items() if name in ways or self.names[n] in ways}
        self.given = {ids[word] for word in given}

    def sounds(self, wanted: Collection[int] | None = None) -> Sounds:
        """Return the pronunciations of the words that have any, or of those that are `wanted`."""
        sounds: dict[int, list[tuple[int, ...]]] = {}
        for name, number in self.spoken.items():
            if wanted is None or number in wanted:
                sounds[number] = sorted({*sounds.get(number, ()), *self._ways.get(name, ())})
        return sounds


def _new_model(old: NgramFst | None, graph: Fst | None, words: _Words, change: _Change) -> NgramFst:
    """Return the mixed model. Without the `old` one, it is estimated from the `graph`."""
    if change.is_text_alone:
        model = model_of_sentences(change.sentences, words.spoken, _ORDER)
    else:
        if old is None:
            assert graph
            old = _model_drawn_from(graph, words)
        model = old
        if change.sentences:
            of_text = model_of_sentences(change.sentences, words.spoken, _ORDER)
            model = interpolated(model, of_text, change.text_weight)
    return with_unigrams(model, words.given, cost_of_new_word(model, len(words.given)))


def _model_drawn_from(graph: Fst, words: _Words) -> NgramFst:
    size = len(graph.arcs) // _ARCS_FOR_A_DRAWN_WORD
    size = min(max(size, _FEWEST_DRAWN_WORDS), _MOST_DRAWN_WORDS)
    sentences = random_sentences(graph, words.names, size, np.random.default_rng(0))
    if not sentences:
        raise InputError("no sentence can be drawn from this graph")
    model = model_of_sentences(sentences, words.spoken, _ORDER)
    # A word that was never drawn is rarer than one that was drawn once.
    return with_unigrams(model, distinct_labels(graph.arcs["output"]), math.log(2 * size))


def _beside(old: Fst, new: Fst, change: _Change) -> Fst:
    """Return the graph in which a sentence takes the old way or the new, whichever is likelier."""
    return either(old, new, (-math.log(1 - change.text_weight) if change.sentences else 0.0, 0.0))


def _rewrite_static(
    graph: GraphDirectory, files: Layout, change: _Change
) -> tuple[_Words, NgramFst]:
    old_graph, names = graph.read()
    words = _Words(names, change)
    stored = (path for path in (graph.grammar_file, files.rescoring_grammar) if is_present(path))
    grammar_file = next(stored, None)
    old = model_of_grammar(read_fst(grammar_file)) if grammar_file else None
    model = _new_model(old, old_graph, words, change)

    grammar = model.to_fst()
    used = set(distinct_labels(model.words).tolist())
    sounds = words.sounds(used)
    if old:
        _warn_of_lost(words.names[word] for word in sorted(used - sounds.keys()))
    new_graph = _builder(change, old_graph).hclg(sounds, grammar)
    if old or change.is_text_alone:
        write_fst(graph.grammar_file, grammar)  # For rescoring, and for adapting again.
    else:
        new_graph = _beside(old_graph, new_graph, change)
        graph.grammar_file.unlink(missing_ok=True)
    with atomic_write(graph.graph_file) as file:
        file.writelines(const_pieces(new_graph, words.names if words.has_symbols else None))
    return words, model


def _rewrite_lookahead(
    graph: GraphDirectory, files: Layout, change: _Change
) -> tuple[_Words, NgramFst]:
    parts = graph.read_lookahead()
    word_of_label = parts.word_of_label()
    first_free = max(len(word_of_label), parts.lexicon.final_label + 1, max(parts.words) + 1)
    words = _Words(parts.words, change, first_free)
    symbols = words.names if words.has_symbols else None
    if isinstance(parts.grammar, NgramFst):
        model = _new_model(parts.grammar, None, words, change)
        write_ngram_fst(parts.files.grammar, model, symbols)
        labels = np.arange(max(words.names) + 1)
    else:
        old_grammar = parts.grammar_over_words()
        old = model_of_grammar(old_grammar)
        model = _new_model(old, old_grammar, words, change)
        grammar = model.to_fst()
        if not (old or change.is_text_alone):
            grammar = _beside(old_grammar, grammar, change)
        # A word that has no label yet gets one that HCL has never had.
        labels = np.arange(max(words.names) + 1)
        labels[1:first_free] += len(labels)
        labels[word_of_label[word_of_label > 0]] = np.flatnonzero(word_of_label)
        grammar.arcs["input"] = labels[grammar.arcs["output"]]
        with atomic_write(parts.files.grammar) as file:
            file.writelines(const_pieces(grammar.sorted_by("input"), symbols))

    if change.lexicon:
        sounds = words.sounds()
        had = word_of_label[distinct_labels(parts.lexicon.fst.arcs["output"])].tolist()
        _warn_of_lost(words.names[word] for word in had if word and word not in sounds)
        by_label = {int(labels[word]): ways for word, ways in sounds.items()}
        builder = _builder(change, parts.lexicon_over_words())
        write_lookahead_fst(parts.files.lexicon, builder.hcl(by_label, parts.lexicon.final_label))
    return words, model


def _builder(change: _Change, old_graph: Fst) -> GraphBuilder:
    hmms = change.recovered.hmms
    scale = self_loop_scale_of(old_graph, hmms.transitions)
    return GraphBuilder(hmms, change.recovered.silence, scale)


def _warn_of_lost(words: Iterable[str]) -> None:
    if lost := list(map(quoted, words)):
        log.warning("the new graph lacks %s, whose phones the old one does not show", some_of(lost))


def _extend_rescoring(files: Layout, model: NgramFst) -> None:
    """Give the new words the same cost in both of rescoring's models, so that it leaves them alone.

    Rescoring then adds to a sentence what it did before, and the text keeps its effect.
    """
    grammar = read_fst(files.rescoring_grammar)
    missing = np.setdiff1d(distinct_labels(model.words), distinct_labels(grammar.arcs["output"]))
    if not len(missing):
        return
    cost = cost_of_new_word(model, len(missing))
    loops = np.zeros(len(missing), ARC)
    loops["input"] = loops["output"] = missing
    loops["cost"] = cost
    loops["target"] = root = int(np.diff(grammar.first_arc).argmax())  # It has all the unigrams.
    first_arc = grammar.first_arc.copy()
    arcs = np.insert(grammar.arcs, first_arc[root + 1], loops)
    first_arc[root + 1 :] += len(loops)
    grammar = replace(grammar, first_arc=first_arc, arcs=arcs)
    write_fst(files.rescoring_grammar, grammar.sorted_by("input"))
    add_unigrams(files.rescoring_lm, missing.tolist(), cost)
