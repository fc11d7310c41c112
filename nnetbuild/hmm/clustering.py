"""Growing a tree: statistics, questions found by clustering phones, and greedy splitting.

An event is a window of phones followed by a pdf class. Each set of frames is modelled by one
diagonal Gaussian, whose statistics, its "sums", are a row of (sum, sum of squares, count).
A split is worth the log likelihood that it gains.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.hmm.gmm import with_moments
from nnetbuild.hmm.tree import MAX_DEPTH, NO_PHONE, PDF_CLASS, Node, Split, Table, Tree

_RELATIVE_VARIANCE_FLOOR = 0.01  # Times the variance of all frames.
_ABSOLUTE_VARIANCE_FLOOR = 1e-10
_MAX_GROWN_DEPTH = MAX_DEPTH // 2  # The rest is room for the splits above the roots.
_MOST_UNMERGED_ROWS = 20_000
_COUNT = -1  # The column of sums that counts the frames.

Question = frozenset[int]  # The values to which the answer is yes.
PhoneSets = Sequence[Sequence[int]]  # Each holds the variants of one phone, which share a root.


class TreeStatistics:
    """The sums of the frames of each event."""

    def __init__(self) -> None:
        self._parts: list[tuple[Array, Array]] = []  # Events and sums. The first has no repeats.
        self._rows = 0

    def add(self, events: Array, features: Array) -> None:
        """Count an utterance, given its events, (frames, width + 1), and features."""
        self.add_sums(*_summed_runs(events, with_moments(features.astype(np.float64))))

    def add_sums(self, events: Array, sums: Array) -> None:
        """Count what `arrays` gave for other frames."""
        self._parts.append((events, sums))
        self._rows += len(events)
        if self._rows > len(self._parts[0][0]) + _MOST_UNMERGED_ROWS:
            self._merge()

    def arrays(self) -> tuple[Array, Array]:
        """Return the sorted events, (events, width + 1), and their sums, (events, 2 * dim + 1)."""
        self._merge()
        return self._parts[0]

    def _merge(self) -> None:
        events, sums = map(np.concatenate, zip(*self._parts, strict=True))
        order = np.lexsort(events.T[::-1])
        self._parts = [_summed_runs(events[order], sums[order])]
        self._rows = len(self._parts[0][0])


def _summed_runs(events: Array, sums: Array) -> tuple[Array, Array]:
    """Return the event of each run of equal ones, and the total of its sums."""
    starts = np.flatnonzero(np.append(True, (events[1:] != events[:-1]).any(1)))
    return events[starts], np.add.reduceat(sums, starts)


def gaussian_of(sums: Array) -> tuple[Array, Array]:
    """Return the means and the variances, (..., dim), of sums of shape (..., 2 * dim + 1)."""
    moments = sums[..., :_COUNT] / np.maximum(sums[..., _COUNT:], 1)
    means, mean_squares = np.split(moments, 2, axis=-1)
    return means, mean_squares - means**2


def variance_floor(sums: Array) -> Array:
    """Return the least variance, (dim,), that a Gaussian may have, from the sums of all events."""
    _, variances = gaussian_of(sums.sum(0))
    floor: Array = np.maximum(_RELATIVE_VARIANCE_FLOOR * variances, _ABSOLUTE_VARIANCE_FLOOR)
    return floor


def _log_likelihood(sums: Array, floor: Array) -> Array:
    """Return that of each set of frames under its Gaussian, up to a constant for each frame."""
    _, variances = gaussian_of(sums)
    floored = np.maximum(variances, floor)
    result: Array = -0.5 * sums[..., _COUNT] * (np.log(floored) + variances / floored).sum(-1)
    return result


def cluster_phones(statistics: TreeStatistics, centre: int, sets: PhoneSets) -> list[Question]:
    """Merge the two most alike groups of phones until two are left, and return every group."""
    events, sums = statistics.arrays()
    floor = variance_floor(sums)
    groups = [frozenset(phones) for phones in sets]
    group_sums = np.array([sums[np.isin(events[:, centre], phones)].sum(0) for phones in sets])
    questions = list(groups)
    while len(groups) > 2:
        apart = _log_likelihood(group_sums, floor)
        merged = _log_likelihood(group_sums[:, None] + group_sums, floor)
        losses = apart[:, None] + apart - merged
        np.fill_diagonal(losses, np.inf)
        kept, absorbed = sorted(divmod(int(losses.argmin()), len(groups)))
        groups[kept] |= groups.pop(absorbed)
        group_sums[kept] += group_sums[absorbed]
        group_sums = np.delete(group_sums, absorbed, axis=0)
        questions.append(groups[kept])
    return questions


def grow_tree(
    statistics: TreeStatistics,
    centre: int,
    sets: PhoneSets,
    questions: Iterable[Question],
    leaves: int,
    min_frames: int,
) -> Tree:
    """Start with a leaf for each set of phones, and make the best split until there are `leaves`.

    No split leaves fewer than `min_frames` on a side, so the tree may end up smaller.
    """
    events, sums = statistics.arrays()
    grower = _Grower(events, sums, questions, min_frames)
    roots = [
        grower.new_leaf(np.flatnonzero(np.isin(events[:, centre], phones)), depth=0)
        for phones in sets
    ]
    grower.split_best(times=leaves - len(roots))
    pdfs = itertools.count()
    nodes = [root.to_node(pdfs) for root in roots]
    return Tree(grower.width, centre, _choice_among(centre, sets, nodes))


class _Test(NamedTuple):
    """A question about one column of an event."""

    key: int
    question: Question


@dataclass
class _Branch:
    """A node of a growing tree. It is a leaf until it has children."""

    rows: Array  # Of its events.
    depth: int
    children: "tuple[_Test, _Branch, _Branch] | None" = None  # The test, and its yes and no.

    def to_node(self, pdfs: Iterator[int]) -> Node:
        """Return the finished subtree, whose leaves take the next numbers of `pdfs`."""
        if self.children is None:
            return next(pdfs)
        test, yes, no = self.children
        return Split(test.key, test.question, yes.to_node(pdfs), no.to_node(pdfs))


class _Questions:
    """The questions about one key. `answers`, (questions, values), is 1 where one says yes."""

    def __init__(self, questions: list[Question], num_values: int) -> None:
        self.questions = questions
        values = np.arange(num_values)
        self.answers = np.array([np.isin(values, list(question)) for question in questions], float)


class _Candidate(NamedTuple):
    """The best split of a leaf. Candidates sort by gain, the greatest first, and then by age."""

    negated_gain: float
    serial: int
    leaf: _Branch
    test: _Test


class _Grower:
    """Keeps the best split of every leaf in a heap."""

    def __init__(
        self, events: Array, sums: Array, questions: Iterable[Question], min_frames: int
    ) -> None:
        self.width: int = events.shape[1] - 1
        self._events = events
        self._sums = sums
        self._min_frames = min_frames
        self._floor = variance_floor(sums)
        self._candidates: list[_Candidate] = []
        self._serials = itertools.count()

        about_phones = list(dict.fromkeys([*questions, frozenset([NO_PHONE])]))
        last_class = events[:, PDF_CLASS].max()
        about_classes = [frozenset(range(last + 1)) for last in range(last_class + 1)]
        self._num_values = 1 + max(events.max(), max(map(max, about_phones)))
        self._questions_by_key = {PDF_CLASS: _Questions(about_classes, self._num_values)}
        for position in range(self.width):
            self._questions_by_key[position] = _Questions(about_phones, self._num_values)

    def new_leaf(self, rows: Array, depth: int) -> _Branch:
        """Return a leaf with these events, having noted how best to split it."""
        leaf = _Branch(rows, depth)
        gain, test = self._best_test(rows)
        if test and depth < _MAX_GROWN_DEPTH:
            heapq.heappush(self._candidates, _Candidate(-gain, next(self._serials), leaf, test))
        return leaf

    def split_best(self, times: int) -> None:
        """Split the leaf that gains most, so many times or until no leaf can be split."""
        for _ in range(times):
            if not self._candidates:
                return
            _, _, leaf, test = heapq.heappop(self._candidates)
            is_yes = np.isin(self._events[leaf.rows, test.key], list(test.question))
            yes = self.new_leaf(leaf.rows[is_yes], leaf.depth + 1)
            no = self.new_leaf(leaf.rows[~is_yes], leaf.depth + 1)
            leaf.children = (test, yes, no)

    def _best_test(self, rows: Array) -> tuple[float, _Test | None]:
        """Return the most that a split of these events gains, and its test, if any gains."""
        sums = self._sums[rows]
        total = sums.sum(0)
        best_gain = 0.0
        best_test = None
        for key, askable in self._questions_by_key.items():
            sums_by_value = np.zeros((self._num_values, sums.shape[1]))
            np.add.at(sums_by_value, self._events[rows, key], sums)
            yes = askable.answers @ sums_by_value
            no = total - yes
            gains = _log_likelihood(yes, self._floor) + _log_likelihood(no, self._floor)
            gains -= _log_likelihood(total, self._floor)
            gains[np.minimum(yes[:, _COUNT], no[:, _COUNT]) < self._min_frames] = 0
            if gains.max() > best_gain:
                best_gain = gains.max()
                best_test = _Test(key, askable.questions[gains.argmax()])
        return best_gain, best_test


def _choice_among(key: int, sets: PhoneSets, nodes: Sequence[Node]) -> Node:
    """Return balanced splits that lead to `nodes[i]` when the phone at `key` is in `sets[i]`."""
    if len(sets) == 1:
        return nodes[0]
    half = len(sets) // 2
    return Split(
        key,
        _union(sets[:half]),
        yes=_choice_among(key, sets[:half], nodes[:half]),
        no=_choice_among(key, sets[half:], nodes[half:]),
    )


def _union(sets: PhoneSets) -> Question:
    return frozenset(phone for phones in sets for phone in phones)


def counted_tree(pairs: Mapping[tuple[int, int], float], sets: PhoneSets, leaves: int) -> Tree:
    """Return a left-biphone tree for the chain topology, from counts of phone pairs and no audio.

    Each set of phones has two pdfs. The commonest pairs of sets get a pdf of their own for their
    first frame, which is the one that the phone before it colours.
    """
    left_key, centre = 0, 1
    set_of = {phone: index for index, phones in enumerate(sets) for phone in phones}
    set_pairs: Counter[tuple[int, int]] = Counter()
    for (left, phone), times in pairs.items():
        set_pairs[set_of[phone], set_of[left]] += round(times)
    spare_leaves = max(0, leaves - 2 * len(sets))
    commonest = sorted(pair for pair, _ in set_pairs.most_common(spare_leaves))

    pdfs = itertools.count()
    roots = []
    for index in range(len(sets)):
        left_sets = [sets[left] for central, left in commonest if central == index]
        first_frame: Node = next(pdfs)
        if left_sets:
            by_left_set = _choice_among(left_key, left_sets, [next(pdfs) for _ in left_sets])
            first_frame = Split(left_key, _union(left_sets), yes=by_left_set, no=first_frame)
        later_frames = next(pdfs)
        roots.append(Table(PDF_CLASS, (first_frame, later_frames)))
    return Tree(width=2, centre=centre, root=_choice_among(centre, sets, roots))
