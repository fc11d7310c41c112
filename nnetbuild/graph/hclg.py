"""Graphs from transition-ids to words: for decoding, and for aligning one transcript.

HCLG is the composition of the HMMs, the phones' contexts, the lexicon and the grammar.
"""

from collections.abc import Sequence

import numpy as np

from nnetbuild.errors import InputError, located
from nnetbuild.graph.algorithms import self_loops
from nnetbuild.graph.algorithms.context import in_context
from nnetbuild.graph.algorithms.determinization import determinized_composition
from nnetbuild.graph.algorithms.epsilons import skip_single_exits, without_single_entries
from nnetbuild.graph.algorithms.minimization import minimized, trimmed
from nnetbuild.graph.expansion import with_hmms, with_self_loops
from nnetbuild.graph.hmm_lexicon import hmm_lexicon
from nnetbuild.graph.lang import Lang
from nnetbuild.graph.settings import GraphSettings
from nnetbuild.hmm.context import Hmms
from nnetbuild.io.fst import Fst, read_fst


def decoding_graph(lang: Lang, grammar: Fst, hmms: Hmms, settings: GraphSettings) -> Fst:
    """Return HCLG, whose costs include those of the transitions."""
    lexicon = read_fst(lang.files.disambiguated_lexicon)
    with located(lang.directory):
        graph = without_self_loops(lexicon, lang.disambiguation, grammar, hmms)
    costs = hmms.transitions.costs(settings.self_loop_scale)
    return self_loops.with_self_loops(graph, hmms.transitions, costs)


def without_self_loops(lexicon: Fst, disambiguation: list[int], grammar: Fst, hmms: Hmms) -> Fst:
    """Return HCLG before it gets its self-loops and the costs of its transitions."""
    transitions = hmms.transitions
    # Each step replaces `graph`, so that no more than two large ones are held at a time.
    graph = minimized(determinized_composition(minimized(lexicon), grammar))
    _check_sentences(graph, known_inputs=[*transitions.topology.phones, *disambiguation])
    spellings, graph = _over_hmms(graph, hmms, disambiguation)
    graph = determinized_composition(spellings, graph)

    # The disambiguation symbols have done their work.
    graph.arcs["input"][graph.arcs["input"] > transitions.num_ids] = 0
    skip_single_exits(graph)
    graph = trimmed(graph)
    graph = without_single_entries(graph)
    return minimized(graph)


def _check_sentences(lg: Fst, known_inputs: list[int]) -> None:
    if np.isinf(lg.final_costs).all():
        raise InputError("the lexicon can say no sentence of the grammar")
    unknown = np.setdiff1d(lg.arcs["input"], [0, *known_inputs])
    if len(unknown):
        raise InputError(f"the model has no phone {unknown[0]}; it is of another lang directory")


def _over_hmms(lg: Fst, hmms: Hmms, disambiguation: list[int]) -> tuple[Fst, Fst]:
    """Return H, and CLG with an input label for each distinct HMM."""
    clg, first_window, windows = in_context(lg, hmms.tree.width, hmms.tree.centre, disambiguation)
    spellings, hmm_labels = hmm_lexicon(hmms, first_window, windows)
    clg.arcs["input"] = hmm_labels[clg.arcs["input"]]
    return minimized(spellings), minimized(clg)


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
