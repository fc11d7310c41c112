"""How far the paths that a search still holds agree with the best one.

This gives confidences in the middle of an utterance, where a lattice after every few frames would
take time that grows with the square of its length.
"""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.search.kernel import arcs_leading_to

_MOST_PATHS = 50


def shares_in_agreement(trace: Array, outputs: Array, first_entry: int, costs: Array) -> Array:
    """Return for each word of the best path the probability of the paths that agree that far.

    The paths end in the entries of the trace from `first_entry` on, and have these costs.
    `outputs` has the word of each arc of the graph.
    """
    best = costs.argmin()
    tokens = np.arange(len(costs))
    if len(costs) > _MOST_PATHS:
        tokens = np.argpartition(costs, _MOST_PATHS)[:_MOST_PATHS]
    tokens = np.concatenate([[best], tokens[tokens != best]])
    weights = np.exp(costs[best] - costs[tokens])
    return _agreeing_weights(trace, outputs, first_entry + tokens, weights / weights.sum())


@compiled
def _agreeing_weights(trace: Array, outputs: Array, entries: Array, weights: Array) -> Array:
    labels = outputs[arcs_leading_to(trace, entries[0])]
    best_words = labels[labels != 0]
    totals = np.zeros(len(best_words))
    for path in range(len(entries)):
        position = 0
        for arc in arcs_leading_to(trace, entries[path]):
            if outputs[arc] != 0:
                if position == len(best_words) or outputs[arc] != best_words[position]:
                    break
                totals[position] += weights[path]
                position += 1
    return totals
