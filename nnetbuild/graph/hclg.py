"""Graphs from transition-ids to words: for decoding, and for aligning one transcript."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnetbuild.errors import InputError, located
from nnetbuild.graph.characters import TOKENS_FILE, Alphabet, spelling_graph
from nnetbuild.graph.expansion import with_hmms, with_self_loops
from nnetbuild.graph.lang import Lang
from nnetbuild.graph.operations import Transducer
from nnetbuild.graph.settings import GraphSettings
from nnetbuild.hmm.context import Hmms
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.atomic import copy_present
from nnetbuild.io.fst import Fst, read_fst, write_fst


def make_graph(lang: Lang, model: Path, directory: Path, settings: GraphSettings) -> None:
    transitions = TransitionModel.load(model)
    if not (lang.directory / "G.fst").exists():
        raise InputError("there is no G.fst; give --lm to 'nnetbuild lang'", lang.directory)
    grammar = Transducer.of(read_fst(lang.directory / "G.fst"))
    if (model.parent / TOKENS_FILE).exists():
        if settings.self_loop_scale is not None:
            raise InputError("self_loop_scale does not apply to a CTC model", model)
        alphabet = Alphabet.load(model.parent)
        with located(lang.directory):
            graph = spelling_graph(alphabet, lang.words, grammar)
        beside = ["words.txt"]
    else:
        hmms = Hmms.beside(transitions, model.parent)
        with located(model):
            lang.check_phones(transitions.topology, model.parent)
        graph, beside = _hclg(lang, grammar, hmms, settings), ["words.txt", "phones.txt"]
    write_fst(directory / "HCLG.fst", graph)
    copy_present(beside, lang.directory, directory)


def _hclg(lang: Lang, grammar: Transducer, hmms: Hmms, settings: GraphSettings) -> Fst:
    tree, transitions = hmms.tree, hmms.transitions
    lexicon = Transducer.of(read_fst(lang.directory / "L_disambig.fst"))
    with located(lang.directory):
        words = lexicon.with_grammar(grammar)
        contexts, windows = words.in_context(tree.width, tree.centre, lang.disambiguation)
        graph = with_hmms(contexts.arrays(), windows, hmms)
        if tree.width > 1:  # Many contexts have the same pdfs, and their paths can be shared.
            graph = Transducer.of(graph).optimized().arrays()
    return with_self_loops(graph, transitions, transitions.costs(settings.self_loop_scale))


class TranscriptGraphs:
    """Graphs for forced alignment. They carry no transition costs: the search adds those."""

    def __init__(self, lang: Lang, hmms: Hmms) -> None:
        self._lang, self._hmms = lang, hmms
        self._no_costs = np.zeros(hmms.transitions.num_ids + 1)

    def __call__(self, words: Sequence[str]) -> Fst:
        tree = self._hmms.tree
        contexts, windows = self._lang.pronounce(words).in_context(tree.width, tree.centre)
        graph = with_hmms(contexts.arrays(), windows, self._hmms)
        return with_self_loops(graph, self._hmms.transitions, self._no_costs)
