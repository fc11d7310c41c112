"""The grammar of a list of phrases, in which all other speech comes out as one unknown word.

Other speech is heard as the language's commonest words, which fit it far better than a noise phone
does. Each costs more than a whole phrase, so that a phrase is always preferred to its own words.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from nnetbuild.graph.sampling import random_words
from nnetbuild.io.fst import Arc, Fst
from nnetbuild.io.ngram_fst import ROOT, NgramFst

Phrase = tuple[int, ...]

_MOST_FILLERS = 2000
_DRAWN_WORDS = 20_000
_FILLER_PENALTY = 2.0
_BETWEEN_PHRASES = 0


def commonest_words(graph: Fst | NgramFst) -> dict[int, float]:
    """Return the cost of each of the commonest words of a language model, or of an HCLG."""
    if isinstance(graph, NgramFst):
        unigrams = slice(graph.first_arc[ROOT + 1])
        words, costs = graph.words[unigrams], graph.costs[unigrams]
    else:
        drawn = random_words(graph, _DRAWN_WORDS, np.random.default_rng(0))
        words, counts = np.unique(drawn[drawn > 0], return_counts=True)
        costs = np.log(counts.sum() / counts)
    chosen = np.argsort(costs, kind="stable")[:_MOST_FILLERS]
    return dict(zip(words[chosen].tolist(), costs[chosen].tolist(), strict=True))


def phrase_grammar(
    phrases: Collection[Phrase],
    fillers: Mapping[int, float],
    labels: Mapping[int, int],
    unknown: int,
) -> Fst:
    """Return the graph of any number of the phrases, with any of the `fillers` between them.

    Its inputs are the words' `labels`. A filler, given with its cost, has the output `unknown`.
    In a phrase, that word stands for one filler or more.
    """
    phrase_cost = math.log(len(phrases))
    num_begun = Counter(phrase[:end] for phrase in phrases for end in range(len(phrase)))
    states = {beginning: state for state, beginning in enumerate(sorted(num_begun))}
    steps = [(begun[:-1], begun[-1], states[begun], num_begun[begun]) for begun in states if begun]
    steps += [(phrase[:-1], phrase[-1], _BETWEEN_PHRASES, 1) for phrase in phrases]
    arcs: list[Arc] = []

    def add_fillers(source: int, target: int, cost: float) -> None:
        cost += _FILLER_PENALTY
        arcs.extend((source, target, labels[w], unknown, cost + own) for w, own in fillers.items())

    add_fillers(_BETWEEN_PHRASES, _BETWEEN_PHRASES, phrase_cost)
    within_unknown = len(states)
    for before, word, target, num_phrases in steps:
        cost = math.log(num_begun[before] / num_phrases)
        if word != unknown:
            arcs.append((states[before], target, labels[word], word, cost))
            continue
        add_fillers(states[before], within_unknown, cost)
        add_fillers(within_unknown, within_unknown, 0.0)
        arcs.append((within_unknown, target, 0, 0, 0.0))
        within_unknown += 1
    return Fst.from_arcs(arcs, {_BETWEEN_PHRASES: 0.0})
