"""Changing an n-gram model: interpolating it with another, and adding words."""

import math
from collections.abc import Collection

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import as_int64, compiled
from nnetbuild.io.ngram_fst import ROOT, NgramFst, first_at_least
from nnetbuild.lm.ngram_building import BOUNDARY, WORD_BITS, HistoryTree, histories_of, levels_of

_LEAST_REMAINDER = 1e-5  # Less probability than this is lost in rounding.
_MOST_FOR_NEW_WORDS = 0.05  # Of the unigrams' probability, for all of them together.


def interpolated(first: NgramFst, second: NgramFst, second_weight: float) -> NgramFst:
    """Return the model with the n-grams of both, each with the weighted mean of its probabilities.

    The costs of backing off are then set so that each history's probabilities sum to one.
    """
    models = first, second
    weights = 1 - second_weight, second_weight
    width = max(len(levels_of(model)) for model in models)
    tree = HistoryTree.of(np.vstack([histories_of(model, width) for model in models]))
    places = np.split(tree.state_of_row, [len(first.parents)])
    keys = np.concatenate([_ngram_keys(*pair) for pair in zip(models, places, strict=True)])
    keys.sort()
    keys = keys[np.append(True, keys[1:] != keys[:-1])]
    states, words = keys >> WORD_BITS, keys.astype(np.int32)

    probabilities = np.zeros(len(keys))
    usual_backoffs = np.zeros(len(tree.parents))
    for model, place, weight in zip(models, places, weights, strict=True):
        nearest = _nearest_states(tree, place)
        probabilities += weight * np.exp(-costs_of(model, nearest[states], words))
        backoffs = np.ones(len(tree.parents))
        backoffs[place[1:]] = np.exp(-model.backoff_costs[1:])
        usual_backoffs += weight * backoffs
    with np.errstate(divide="ignore"):
        mixed = tree.model(-np.log(usual_backoffs), states, words, -np.log(probabilities))
    _normalize(mixed, states, words, probabilities)
    return mixed


def cost_of_new_word(model: NgramFst, num_words: int) -> float:
    """Return the cost for each of some new unigrams: that of an average word of running text."""
    costs = model.costs[: model.first_arc[ROOT + 1]].astype(np.float64)
    costs = costs[costs < np.inf]
    entropy = float(np.average(costs, weights=np.exp(-costs))) if len(costs) else 0.0
    return max(entropy, math.log(max(num_words, 1) / _MOST_FOR_NEW_WORDS))


def with_unigrams(model: NgramFst, words: Collection[int], cost: float) -> NgramFst:
    """Return the model with those of the words that it lacks, as unigrams of this cost."""
    unigrams = model.words[: model.first_arc[ROOT + 1]]
    missing = np.setdiff1d(np.fromiter(words, np.int32), unigrams)
    places = unigrams.searchsorted(missing)
    first_arc = model.first_arc.copy()
    first_arc[ROOT + 1 :] += len(missing)
    return model._replace(
        first_arc=first_arc,
        words=np.insert(model.words, places, missing),
        costs=np.insert(model.costs, places, cost),
    )


@compiled
def costs_of(model: NgramFst, states: Array, words: Array) -> Array:
    """Return the cost of each word in its state, after backing off as far as it needs."""
    costs = np.zeros(len(words))
    for index in range(len(words)):
        state, word = as_int64(states[index]), as_int64(words[index])
        while True:
            end = as_int64(model.first_arc[state + 1])
            arc = first_at_least(model.words, as_int64(model.first_arc[state]), end, word)
            cost = model.final_costs[state] if word == BOUNDARY else np.inf
            if arc < end and model.words[arc] == word:
                cost = model.costs[arc]
            if cost < np.inf or state == ROOT:
                costs[index] += cost
                break
            costs[index] += model.backoff_costs[state]
            state = as_int64(model.parents[state])
    return costs


def _ngram_keys(model: NgramFst, places: Array) -> Array:
    """Return the keys of a model's n-grams, given the place in the new tree of each state."""
    of_arcs = np.repeat(places, np.diff(model.first_arc)) << WORD_BITS | model.words
    return np.append(of_arcs, places[model.final_costs < np.inf] << WORD_BITS | BOUNDARY)


def _nearest_states(tree: HistoryTree, places: Array) -> Array:
    """Return for each state of the tree the one of a model that has most of its history."""
    nearest = np.full(len(tree.parents), -1, np.int32)
    nearest[places] = np.arange(len(places))
    while len(lacking := np.flatnonzero(nearest < 0)):
        nearest[lacking] = nearest[tree.parents[lacking]]
    return nearest


def _normalize(model: NgramFst, states: Array, words: Array, probabilities: Array) -> None:
    """Set the costs of backing off, given all the model's n-grams in the order of their states."""
    for level in levels_of(model):
        ngrams = slice(*states.searchsorted([level.start, level.stop]))
        owners, size = states[ngrams] - level.start, level.stop - level.start
        shorter = np.exp(-costs_of(model, model.parents[states[ngrams]], words[ngrams]))
        left_over = 1 - np.bincount(owners, probabilities[ngrams], size)
        to_cover = 1 - np.bincount(owners, shorter, size)
        is_sure = np.minimum(left_over, to_cover) > _LEAST_REMAINDER
        model.backoff_costs[level][is_sure] = np.log(to_cover[is_sure] / left_over[is_sure])
