"""Graphs from transition-ids to words: for decoding, and for aligning one transcript."""

from collections.abc import Sequence

import numpy as np

from nnetbuild.errors import located
from nnetbuild.graph.expansion import with_hmms, with_self_loops
from nnetbuild.graph.lang import Lang
from nnetbuild.graph.operations import Transducer
from nnetbuild.graph.settings import GraphSettings
from nnetbuild.hmm.context import Hmms
from nnetbuild.io.fst import Fst, read_fst


def decoding_graph(lang: Lang, grammar: Transducer, hmms: Hmms, settings: GraphSettings) -> Fst:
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
