"""Making an `NgramFst` from sentences, from a grammar's graph, or from its parts.

Here a history is a row of words, the latest first, filled up with `NO_WORD`. As in the FST, word
0 in a history is the start of the sentence. As the word of an n-gram, it is the end.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.io.fst import Fst
from nnetbuild.io.ngram_fst import ROOT, NgramFst
from nnetbuild.lm.arpa import SENTENCE_MARKS
from nnetbuild.lm.estimation import estimate

NO_WORD = -1
BOUNDARY = 0
WORD_BITS = 32  # A key has a state, and then a word in this many bits.

_LONGEST_HISTORY = 7
_UNKNOWN = ""  # Stands in a sentence for any word that has no id.


class HistoryTree(NamedTuple):
    """Histories and all their endings, numbered as the states of an `NgramFst`."""

    parents: Array
    oldest_words: Array
    state_of_row: Array  # For each of the histories that it was made from.

    @classmethod
    def of(cls, histories: Array) -> "HistoryTree":
        """Make the tree of some histories, (histories, words), and of the sentence's start."""
        states = np.zeros(len(histories), np.int64)
        levels = [np.zeros(1, np.int64)]  # The root.
        for depth, words in enumerate(histories.T):
            rows = np.flatnonzero(words != NO_WORD)
            keys = states[rows] << WORD_BITS | words[rows]
            level = np.unique(keys if depth else np.append(keys, BOUNDARY))
            states[rows] = sum(map(len, levels)) + level.searchsorted(keys)
            levels.append(level)
        keys = np.concatenate(levels)
        return cls((keys >> WORD_BITS).astype(np.int32), keys.astype(np.int32), states)

    def model(self, backoff_costs: Array, states: Array, words: Array, costs: Array) -> NgramFst:
        """Return the model with these costs of backing off, by state, and with these n-grams."""
        num_states = len(self.parents)
        is_end = words == BOUNDARY
        final_costs = np.full(num_states, np.inf, np.float32)
        final_costs[states[is_end]] = costs[is_end]
        arcs = np.flatnonzero(~is_end)
        arcs = arcs[np.argsort(states[arcs] << WORD_BITS | words[arcs], kind="stable")]
        bounds = np.arange(num_states + 1)
        return NgramFst(
            parents=self.parents,
            first_child=(1 + self.parents[1:].searchsorted(bounds)).astype(np.uint32),
            oldest_words=self.oldest_words,
            backoff_costs=backoff_costs.astype(np.float32),
            final_costs=final_costs,
            first_arc=states[arcs].searchsorted(bounds).astype(np.uint32),
            words=words[arcs].astype(np.int32),
            costs=costs[arcs].astype(np.float32),
        )

    def by_state(self, values: Array) -> Array:
        """Return for each state the value of its row, or 0 if it is only the ending of some."""
        spread = np.zeros(len(self.parents), values.dtype)
        spread[self.state_of_row] = values
        return spread


def model_of_sentences(
    sentences: Iterable[Sequence[str]], word_ids: Mapping[str, int], order: int
) -> NgramFst:
    """Estimate a model. A word that has no id parts those before it from those after."""
    known = ([word if word in word_ids else _UNKNOWN for word in words] for words in sentences)
    probabilities, backoffs = estimate(known, order)
    ids = {**word_ids, **dict.fromkeys(SENTENCE_MARKS, BOUNDARY)}
    histories = [history for history in backoffs if _UNKNOWN not in history]
    rows = np.full((len(histories), order - 1), NO_WORD, np.int32)
    for row, history in zip(rows, histories, strict=True):
        row[: len(history)] = [ids[word] for word in reversed(history)]
    tree = HistoryTree.of(rows)
    state_of = dict(zip(histories, tree.state_of_row.tolist(), strict=True))
    ngrams = [one for one, p in probabilities.items() if one and p and _UNKNOWN not in one]
    return tree.model(
        tree.by_state(np.array([-math.log(backoffs[history]) for history in histories])),
        states=np.array([state_of[ngram[:-1]] for ngram in ngrams]),
        words=np.array([ids[ngram[-1]] for ngram in ngrams]),
        costs=-np.log([probabilities[ngram] for ngram in ngrams]),
    )


def model_of_grammar(grammar: Fst) -> NgramFst | None:
    """Return the model of a graph whose outputs are words, if it is a back-off n-gram model."""
    sources, arcs = grammar.sources, grammar.arcs
    is_backoff = arcs["output"] == 0
    num_backoffs = np.bincount(sources[is_backoff], minlength=grammar.num_states)
    roots = np.flatnonzero(num_backoffs == 0)
    ngrams = np.sort(sources[~is_backoff] << WORD_BITS | arcs["output"][~is_backoff])
    if len(roots) != 1 or num_backoffs.max() > 1 or (ngrams[1:] == ngrams[:-1]).any():
        return None
    histories = _histories_of_states(grammar, int(roots[0]))
    if histories is None:
        return None
    shorter = histories[arcs["target"][is_backoff]]
    if ((shorter != histories[sources[is_backoff]]) & (shorter != NO_WORD)).any():
        return None

    tree = HistoryTree.of(histories)
    backoff_costs = np.zeros(grammar.num_states)
    backoff_costs[sources[is_backoff]] = arcs["cost"][is_backoff]
    finals = np.flatnonzero(grammar.final_costs < np.inf)
    return tree.model(
        tree.by_state(backoff_costs),
        states=tree.state_of_row[np.append(sources[~is_backoff], finals)],
        words=np.append(arcs["output"][~is_backoff], np.full(len(finals), BOUNDARY)),
        costs=np.append(arcs["cost"][~is_backoff], grammar.final_costs[finals]),
    )


def _histories_of_states(grammar: Fst, root: int) -> Array | None:
    """Return the fewest words that lead to each state, if they do to all."""
    sources, arcs = grammar.sources, grammar.arcs
    histories = np.full((grammar.num_states, _LONGEST_HISTORY), NO_WORD, np.int32)
    lengths = np.full(grammar.num_states, -1, np.int8)
    lengths[grammar.start] = 1
    lengths[root] = 0
    histories[lengths == 1, 0] = BOUNDARY
    for length in range(_LONGEST_HISTORY):
        is_first = (lengths[sources] == length) & (lengths[arcs["target"]] < 0)
        entering = np.flatnonzero(is_first & (arcs["output"] != 0))
        targets = arcs["target"][entering]
        histories[targets, 0] = arcs["output"][entering]
        histories[targets, 1:] = histories[sources[entering], :-1]
        lengths[targets] = length + 1
    return histories[:, : max(lengths.max(), 1)] if lengths.min() == 0 else None


def histories_of(model: NgramFst, width: int) -> Array:
    """Return the history of each of a model's states, (states, width)."""
    histories = np.full((len(model.parents), width), NO_WORD, np.int32)
    for depth, level in enumerate(levels_of(model)):
        histories[level] = histories[model.parents[level]]
        histories[level, depth] = model.oldest_words[level]
    return histories


def levels_of(model: NgramFst) -> list[slice]:
    """Return the states whose histories have one word, those with two, and so on."""
    levels = [slice(ROOT, ROOT + 1)]
    while (first := levels[-1].stop) < len(model.parents):
        levels.append(slice(first, int(model.first_child[first])))
    return levels[1:]
