"""Growing a tree: statistics, questions found by clustering phones, and greedy splitting.

Each set of frames is modelled by one diagonal Gaussian, whose statistics are a row of
(sum, sum of squares, count). A split is worth the log likelihood that it gains.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.hmm.gmm import with_moments
from nnetbuild.hmm.tree import MAX_DEPTH, NO_PHONE, PDF_CLASS, Node, Split, Tree, table

_VARIANCE_FLOOR = 0.01  # Times the variance of all frames.

Question = frozenset[int]


class TreeStatistics:
    """By event: a window of phones, and then a pdf class."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, ...], Array] = {}

    def add(self, events: Array, features: Array) -> None:
        changes = np.flatnonzero(np.append(True, (events[1:] != events[:-1]).any(1)))
        sums = np.add.reduceat(with_moments(features.astype(np.float64)), changes)
        for event, row in zip(map(tuple, events[changes].tolist()), sums, strict=True):
            self._sums[event] = self._sums.get(event, 0) + row

    def arrays(self) -> tuple[Array, Array]:
        events = sorted(self._sums)
        return np.array(events), np.array([self._sums[event] for event in events])


def gaussian_of(sums: Array) -> tuple[Array, Array]:
    """The mean and the variance."""
    means, squares = np.split(sums[..., :-1] / np.maximum(sums[..., -1:], 1), 2, axis=-1)
    return means, squares - means**2


def variance_floor(sums: Array) -> Array:
    floor: Array = np.maximum(_VARIANCE_FLOOR * gaussian_of(sums.sum(0))[1], 1e-10)
    return floor


def _log_likelihood(sums: Array, floor: Array) -> Array:
    """Up to a constant for each frame."""
    variances = gaussian_of(sums)[1]
    floored = np.maximum(variances, floor)
    result: Array = -0.5 * sums[..., -1] * (np.log(floored) + variances / floored).sum(-1)
    return result


def _summed_by(values: Array, sums: Array, size: int) -> Array:
    totals = np.zeros((size, sums.shape[1]))
    np.add.at(totals, values, sums)
    return totals


def cluster_phones(
    statistics: TreeStatistics, centre: int, sets: Sequence[Sequence[int]]
) -> list[Question]:
    """Merge the two most alike groups of phones until one is left. Each group is a question."""
    events, sums = statistics.arrays()
    floor = variance_floor(sums)
    groups = [frozenset(phones) for phones in sets]
    totals = np.array([sums[np.isin(events[:, centre], phones)].sum(0) for phones in sets])
    questions = list(groups)
    while len(groups) > 2:
        alone = _log_likelihood(totals, floor)
        losses = alone[:, None] + alone - _log_likelihood(totals[:, None] + totals, floor)
        np.fill_diagonal(losses, np.inf)
        first, second = sorted(divmod(int(losses.argmin()), len(groups)))
        groups[first] |= groups.pop(second)
        totals[first] += totals[second]
        totals = np.delete(totals, second, axis=0)
        questions.append(groups[first])
    return questions


@dataclass
class _Branch:
    rows: Array  # Its events.
    depth: int = 0
    question: tuple[int, Question] | None = None  # The best key and set of values to split by.
    children: list["_Branch"] = field(default_factory=list)


def grow_tree(
    statistics: TreeStatistics,
    centre: int,
    sets: Sequence[Sequence[int]],
    questions: Iterable[Question],
    leaves: int,
    min_frames: int,
) -> Tree:
    """Each set of phones starts as one leaf. The best split is made until there are `leaves`."""
    events, sums = statistics.arrays()
    width, floor = events.shape[1] - 1, variance_floor(sums)
    about_phones = list(dict.fromkeys([*questions, frozenset([NO_PHONE])]))
    classes = range(events[:, PDF_CLASS].max() + 1)
    about_classes = [frozenset(classes[: end + 1]) for end in classes]
    size = 1 + max(events.max(), *map(max, about_phones))
    askable = {}
    for key in (PDF_CLASS, *range(width)):
        own = about_classes if key == PDF_CLASS else about_phones
        askable[key] = own, np.array([np.isin(np.arange(size), list(q)) for q in own], float)

    waiting: list[tuple[float, int, _Branch]] = []
    order = count()

    def consider(branch: _Branch) -> _Branch:
        own, best = sums[branch.rows], 0.0
        total = own.sum(0)
        for key, (candidates, members) in askable.items():
            yes = members @ _summed_by(events[branch.rows, key], own, size)
            gains = _log_likelihood(yes, floor) + _log_likelihood(total - yes, floor)
            gains -= _log_likelihood(total, floor)
            gains[np.minimum(yes[:, -1], total[-1] - yes[:, -1]) < min_frames] = 0
            if gains.max() > best:
                best, branch.question = gains.max(), (key, candidates[gains.argmax()])
        if branch.question and branch.depth < MAX_DEPTH // 2:
            heapq.heappush(waiting, (-best, next(order), branch))
        return branch

    roots = [consider(_Branch(np.flatnonzero(np.isin(events[:, centre], s)))) for s in sets]
    for _ in range(leaves - len(roots)):
        if not waiting:
            break
        branch = heapq.heappop(waiting)[2]
        assert branch.question
        yes = np.isin(events[branch.rows, branch.question[0]], list(branch.question[1]))
        branch.children = [consider(_Branch(branch.rows[m], branch.depth + 1)) for m in (yes, ~yes)]

    pdfs = count()

    def finished(branch: _Branch) -> Node:
        if branch.question and branch.children:
            return Split(*branch.question, *map(finished, branch.children))
        return next(pdfs)

    return Tree(width, centre, _by_set(centre, sets, [finished(root) for root in roots]))


def _by_set(key: int, sets: Sequence[Sequence[int]], nodes: Sequence[Node]) -> Node:
    if len(sets) == 1:
        return nodes[0]
    half = len(sets) // 2
    first = frozenset(phone for phones in sets[:half] for phone in phones)
    return Split(
        key, first, _by_set(key, sets[:half], nodes[:half]), _by_set(key, sets[half:], nodes[half:])
    )


def counted_tree(
    pairs: Mapping[tuple[int, int], float], sets: Sequence[Sequence[int]], leaves: int
) -> Tree:
    """A left-biphone tree for the chain topology, from counts of phone pairs and no audio.

    Each set of phones has two pdfs. The commonest pairs of sets get a pdf of their own for their
    first frame, which is the one that the phone before it colours.
    """
    set_of = {phone: index for index, phones in enumerate(sets) for phone in phones}
    totals: Counter[tuple[int, int]] = Counter()
    for (left, phone), times in pairs.items():
        totals[set_of[phone], set_of[left]] += round(times)
    chosen = sorted(pair for pair, _ in totals.most_common(max(0, leaves - 2 * len(sets))))
    pdfs = count()
    roots = []
    for index in range(len(sets)):
        lefts = [sets[left] for own, left in chosen if own == index]
        first: Node = next(pdfs)
        if lefts:
            special = frozenset(phone for phones in lefts for phone in phones)
            first = Split(0, special, _by_set(0, lefts, [next(pdfs) for _ in lefts]), first)
        roots.append(table(PDF_CLASS, {0: first, 1: next(pdfs)}))
    return Tree(2, 1, _by_set(1, sets, roots))
