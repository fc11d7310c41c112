"""Drawing sentences from the language model that a graph holds."""

from collections.abc import Mapping

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.graph.algorithms.storage import Graph
from nnetbuild.io.fst import Fst

_LONGEST_SENTENCE = 50  # Words.
_MOST_ARCS_FOR_A_WORD = 100  # It ends the walk of a graph that has few words, or none.
_MANY_ARCS = 64  # The running sums of a state that has more are kept.


def random_sentences(
    graph: Fst, words: Mapping[int, str], num_words: int, random: np.random.Generator
) -> list[tuple[str, ...]]:
    """Walk a graph whose outputs are words, G or HCLG, until about so many have been said."""
    labels = random_words(graph, num_words, random)
    names = {label: words[label] for label in np.unique(labels).tolist() if label}
    sentences = np.split(labels, np.flatnonzero(labels == 0))
    spelled = (tuple(names[label] for label in one.tolist() if label) for one in sentences)
    return [sentence for sentence in spelled if sentence]


def random_words(graph: Fst, num_words: int, random: np.random.Generator) -> Array:
    """As `random_sentences`, but return the ids in one array, with a 0 between two sentences."""
    labels: Array = _walk(Graph.of(graph), num_words, int(random.integers(2**31)))
    return labels


@compiled
def _walk(graph: Graph, num_words: int, seed: int) -> Array:
    np.random.seed(seed)  # This is numba's own generator, of this thread.
    labels = np.zeros(num_words + _LONGEST_SENTENCE, np.int32)
    running_sums = np.zeros(len(graph.arcs), np.float32)  # Only those that are used take memory.
    count = length = 0
    state = graph.start
    for _ in range(num_words * _MOST_ARCS_FOR_A_WORD):
        first, end = graph.first_arc[state], graph.first_arc[state + 1]
        if end - first <= _MANY_ARCS or not running_sums[end - 1]:
            total = 0.0
            for index in range(first, end):
                arc = graph.arcs[index]
                if arc["target"] != state or arc["output"]:  # An HMM's loop says nothing.
                    total += np.exp(-np.float64(arc["cost"]))
                running_sums[index] = total
        going_on = running_sums[end - 1] if first < end else 0.0
        drawn = np.random.random() * (going_on + np.exp(-graph.final_costs[state]))
        if drawn < going_on and length < _LONGEST_SENTENCE:
            arc = graph.arcs[first + np.searchsorted(running_sums[first:end], drawn, "right")]
            state = arc["target"]
            if arc["output"]:
                labels[count] = arc["output"]
                count += 1
                length += 1
            continue
        count += length > 0
        if count >= num_words:
            break
        length = 0
        state = graph.start
    return labels[:count]
