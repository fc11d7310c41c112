"""A high-order n-gram model of short sequences of numbers, held in arrays, and its search.

The smoothing is interpolated Kneser-Ney, with three discounts for each order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled

_ROOT = 0
_DISCOUNTED_COUNTS = np.arange(1, 4)  # Greater counts have the discount of the last.
_DISCOUNT_BOUNDS = (0.3, 0.98)  # As shares of the count. The estimate is wild on few words.


class NgramTree(NamedTuple):
    """A node for each n-gram, under that of its history. The root is the empty one.

    A node's children lie together, in the order of their tokens. Costs are negative logarithms.
    """

    token: Array
    first_child: Array  # With one more element, so that the next node's is where they end.
    shorter: Array  # The node of the n-gram without its first token.
    cost: Array  # Of the token after its history.
    backoff_cost: Array
    start: int  # The node at which a sequence begins.
    end_token: int


def estimate(groups: Sequence[Array], num_tokens: int, order: int) -> NgramTree:
    """Return the model of some sequences. Each group is (sequences, length), and has one length."""
    end_token, start_token = num_tokens, num_tokens + 1
    marks = ((0, 0), (start_token, end_token))
    marked = [np.pad(group, ((0, 0), (1, 1)), constant_values=marks) for group in groups]
    tokens = np.concatenate([group.ravel() for group in marked])
    levels = _count(tokens, start_token, order)
    parent, token, shorter, counts = (np.concatenate(part) for part in zip(*levels, strict=True))
    start = len(levels[1].token)  # The last unigram.

    # An n-gram that longer ones back off to counts once for each token that comes before it.
    predecessors = np.bincount(shorter, minlength=len(token))
    counts = np.where(predecessors > 0, predecessors, counts)
    counts[start] = 0

    probability = np.full(len(token), 1 / (num_tokens + 1))
    backoff = np.ones(len(token))
    first = 1
    for level in levels[1:]:
        nodes = slice(first, first + len(level.token))
        first = nodes.stop
        discounts = _discounts(counts[nodes])
        totals = np.bincount(level.parent, counts[nodes])[level.parent]
        spared = np.bincount(level.parent, discounts)[level.parent] / totals
        backoff[level.parent] = spared
        own_share = (counts[nodes] - discounts) / totals
        probability[nodes] = own_share + spared * probability[level.shorter]

    first_child = 1 + np.searchsorted(parent[1:], np.arange(len(token) + 1))
    return NgramTree(
        token.astype(np.int32),
        first_child.astype(np.int32),
        shorter.astype(np.int32),
        -np.log(probability).astype(np.float32),
        -np.log(backoff).astype(np.float32),
        start,
        end_token,
    )


class _Level(NamedTuple):
    """The nodes of one order."""

    parent: Array
    token: Array
    shorter: Array
    times: Array  # How often the n-gram occurs.


def _count(tokens: Array, start_token: int, order: int) -> list[_Level]:
    """Return the root and then each order's n-grams, given all the sequences end to end."""
    root = np.array([_ROOT])
    levels = [_Level(root, root, root, root)]
    num_nodes = 1
    ends = np.arange(len(tokens))  # Where an n-gram of the present order ends.
    node_ending_at = np.full(len(tokens), _ROOT)  # That of the order before.
    for _ in range(order):
        keys = node_ending_at[ends - 1] * (start_token + 1) + tokens[ends]
        distinct, nodes, counts = np.unique(keys, return_inverse=True, return_counts=True)
        shorter = np.zeros_like(distinct)
        shorter[nodes] = node_ending_at[ends]
        levels.append(_Level(*np.divmod(distinct, start_token + 1), shorter, counts))
        node_ending_at[ends] = num_nodes + nodes
        num_nodes += len(distinct)
        ends = ends[ends + 1 < len(tokens)] + 1
        ends = ends[tokens[ends] != start_token]
    return levels


def _discounts(counts: Array) -> Array:
    """Return what is taken from each count, by Chen and Goodman's estimate."""
    seen = np.maximum(np.bincount(np.minimum(counts, 5), minlength=6), 1)  # By count.
    k = _DISCOUNTED_COUNTS
    estimates = k - (k + 1) * seen[1] / (seen[1] + 2 * seen[2]) * seen[k + 1] / seen[k]
    bounded = np.clip(estimates, *np.outer(_DISCOUNT_BOUNDS, k))
    discounts: Array = np.append(0, bounded)[np.minimum(counts, k[-1])]
    return discounts


@compiled
def _step(tree: NgramTree, node: int, token: int) -> tuple[float, int]:
    """Return the cost of a token after a node, and the node that it leads to."""
    cost = 0.0
    while True:  # The root has every token.
        low, end = tree.first_child[node], tree.first_child[node + 1]
        high = end
        while low < high:
            middle = (low + high) // 2
            if tree.token[middle] < token:
                low = middle + 1
            else:
                high = middle
        if low < end and tree.token[low] == token:
            return cost + tree.cost[low], low
        cost += tree.backoff_cost[node]
        node = tree.shorter[node]


@compiled
def costs_of(tree: NgramTree, sequences: Array) -> Array:
    """Return the cost of each of some whole sequences, (sequences, length)."""
    costs = np.zeros(len(sequences))
    for row in range(len(sequences)):
        node = tree.start
        for token in sequences[row]:
            cost, node = _step(tree, node, token)
            costs[row] += cost
        costs[row] += _step(tree, node, tree.end_token)[0]
    return costs


@compiled
def likeliest(tree: NgramTree, choices: Array, beam: int) -> Array:
    """Return up to `beam` cheap sequences, (sequences, length), found by a beam search.

    `choices`, (length, 2), has for each place the first token allowed and the one after the last.
    """
    sequences = np.zeros((1, len(choices)), np.int64)
    nodes = np.full(1, tree.start)
    costs = np.zeros(1)
    for place in range(len(choices)):
        first, width = choices[place, 0], choices[place, 1] - choices[place, 0]
        next_nodes = np.zeros(len(nodes) * width, np.int64)
        next_costs = np.zeros(len(next_nodes))
        for index in range(len(next_nodes)):
            source = index // width
            cost, next_nodes[index] = _step(tree, nodes[source], first + index % width)
            next_costs[index] = costs[source] + cost
        kept = np.argsort(next_costs)[:beam]
        sequences, nodes, costs = sequences[kept // width], next_nodes[kept], next_costs[kept]
        for row in range(len(kept)):
            sequences[row, place] = first + kept[row] % width
    return sequences
