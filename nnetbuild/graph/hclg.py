"""Graphs from transition-ids to words: for decoding, and for aligning one transcript.

HCLG is the composition of the HMMs, the phones' contexts, the lexicon and the grammar.
"""

from collections.abc import Sequence

import numpy as np

from nnetbuild.errors import located
from nnetbuild.graph.expansion import with_hmms, with_self_loops
from nnetbuild.graph.lang import Lang
from nnetbuild.graph.operations import Transducer
from nnetbuild.graph.settings import GraphSettings
from nnetbuild.hmm.context import Hmms
from nnetbuild.io.fst import Fst


def decoding_graph(lang: Lang, grammar: Transducer, hmms: Hmms, settings: GraphSettings) -> Fst:
    """Return HCLG, whose costs include those of the transitions."""
    tree = hmms.tree
    lexicon = lang.read_disambiguated_lexicon()
    with located(lang.directory):
        lg = lexicon.with_grammar(grammar)
        clg, windows = lg.in_context(tree.width, tree.centre, lang.disambiguation)
        hclg = with_hmms(clg.arrays(), windows, hmms)
        if tree.width > 1:  # Many contexts have the same pdfs, and their paths can be shared.
            hclg = Transducer.of(hclg).optimized().arrays()
    costs = hmms.transitions.costs(settings.self_loop_scale)
    return with_self_loops(hclg, hmms.transitions, costs)


class TranscriptGraphs:
    """Makes graphs for forced alignment. They carry no transition costs: the search adds those."""

    def __init__(self, lang: Lang, hmms: Hmms) -> None:
        self._lang = lang
        self._hmms = hmms
        self._no_costs = np.zeros(hmms.transitions.num_ids + 1)

    def __call__(self, words: Sequence[str]) -> Fst:
        """Return the graph of every way to say these words."""
        tree = self._hmms.tree
        contexts, windows = self._lang.pronounce(words).in_context(tree.width, tree.centre)
        graph = with_hmms(contexts.arrays(), windows, self._hmms)
        return with_self_loops(graph, self._hmms.transitions, self._no_costs)
