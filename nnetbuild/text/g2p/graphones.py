"""Dividing the phones of a lexicon's words among their letters.

A graphone is a letter with the run of phones that it makes, which may be empty: BOX is B:B, O:AA
and X:K+S. Their probabilities are learned by expectation maximization over every way to divide
every word. Words with equally many letters and phones are computed together.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array

Phones = tuple[str, ...]
Example = tuple[str, Phones]  # A word's letters, and its phones.

_ITERATIONS = 6
_SHARE_DIVIDED = 0.98  # Of the words. The rest need longer runs, and are mostly abbreviations.
_LONGEST_RUNS = (2, 6)  # The bounds of the most phones that one letter may make.
_ODDS_OF_OTHER_LENGTHS = 0.1  # At first, for each phone more or fewer than one.
_SMALLEST_PROBABILITY = 1e-7  # The product of `_LONGEST_WORD` of these must not underflow.
_LONGEST_WORD = 40


class Graphone(NamedTuple):
    """A letter, and the phones that it makes."""

    letter: str
    phones: Phones


def divide(examples: Sequence[Example]) -> tuple[list[Graphone], list[Array]]:
    """Return the graphones that are used, sorted by letter, and the words as their numbers.

    Each array is (words, letters), for words of one length. A word that is very long, or has too
    many phones for its letters, is left out.
    """
    longest_run = _longest_run(examples)
    by_shape = defaultdict(list)
    for letters, phones in examples:
        if len(letters) <= _LONGEST_WORD and len(phones) <= longest_run * len(letters):
            by_shape[len(letters), len(phones)].append((letters, phones))
    if not by_shape:
        return [], []
    candidates, lattices = _lattices(list(by_shape.values()), longest_run)

    lengths = np.array([len(graphone.phones) for graphone in candidates])
    letter_codes = np.array([ord(graphone.letter) for graphone in candidates])
    probabilities = _ODDS_OF_OTHER_LENGTHS ** np.abs(lengths - 1.0)
    for _ in range(_ITERATIONS):
        counts = np.sum([_expected_counts(arcs, probabilities) for arcs in lattices], axis=0)
        totals = np.bincount(letter_codes, counts)[letter_codes]
        probabilities = np.maximum(counts / totals, _SMALLEST_PROBABILITY)

    paths = [_best_paths(arcs, probabilities) for arcs in lattices]
    used = np.unique(np.concatenate([path.ravel() for path in paths]))
    return [candidates[index] for index in used], [np.searchsorted(used, path) for path in paths]


def _longest_run(examples: Sequence[Example]) -> int:
    """Return the most phones that a letter needs. A script of syllables needs more than two."""
    needs = [len(phones) / len(letters) for letters, phones in examples]
    return int(np.clip(np.ceil(np.quantile(needs or [0], _SHARE_DIVIDED)), *_LONGEST_RUNS))


def _lattices(
    groups: Sequence[Sequence[Example]], longest_run: int
) -> tuple[list[Graphone], list[Array]]:
    """Return every possible graphone, and for each group of words of one shape, its arcs.

    The arcs are (letters, longest run + 1, phones + 1, words). Element [i, n, j] is the number of
    the graphone in which letter i makes the n phones from phone j on, or as many as there are.
    """
    run_ids: dict[Phones, int] = {}
    runs_by_group = []
    for group in groups:
        runs = [
            [
                [run_ids.setdefault(phones[j : j + n], len(run_ids)) for _, phones in group]
                for j in range(len(group[0][1]) + 1)
            ]
            for n in range(longest_run + 1)
        ]
        runs_by_group.append(np.array(runs))

    numbered = []
    for group, group_runs in zip(groups, runs_by_group, strict=True):
        codes = np.array([list(map(ord, letters)) for letters, _ in group]).T
        keys = codes[:, None, None, :] * len(run_ids) + group_runs
        distinct = np.unique(keys)
        numbered.append((distinct, np.searchsorted(distinct, keys).astype(np.int32)))
    all_keys = np.unique(np.concatenate([distinct for distinct, _ in numbered]))
    for distinct, arcs in numbered:
        arcs[:] = np.searchsorted(all_keys, distinct)[arcs]

    all_runs = list(run_ids)
    pairs = (divmod(key, len(all_runs)) for key in all_keys.tolist())
    graphones = [Graphone(chr(code), all_runs[run]) for code, run in pairs]
    return graphones, [arcs for _, arcs in numbered]


def _expected_counts(arcs: Array, probabilities: Array) -> Array:
    """Return how often each graphone is used by a group's words, by the forward-backward method."""
    letters, lengths, positions, words = arcs.shape
    lengths = min(lengths, positions)
    weights = probabilities[arcs]
    forward = np.zeros((letters + 1, positions, words))
    forward[0, 0] = 1
    for i in range(letters):
        for n in range(lengths):
            forward[i + 1, n:] += (forward[i] * weights[i, n])[: positions - n]

    onward = np.zeros_like(weights)  # The probability of an arc and all that follows it.
    backward = np.zeros((positions, words))
    backward[-1] = 1 / forward[-1, -1]
    for i in reversed(range(letters)):
        for n in range(lengths):
            onward[i, n, : positions - n] = weights[i, n, : positions - n] * backward[n:]
        backward = onward[i].sum(axis=0)
    posteriors = forward[:-1, None] * onward
    return np.bincount(arcs.ravel(), posteriors.ravel(), len(probabilities))


def _best_paths(arcs: Array, probabilities: Array) -> Array:
    """Return the likeliest graphones, (words, letters), of a group's words."""
    letters, lengths, positions, words = arcs.shape
    best = np.zeros((positions, words))
    best[0] = 1
    choices = []
    for i in range(letters):
        arriving = np.zeros((lengths, positions, words))
        for n in range(min(lengths, positions)):
            arriving[n, n:] = (best * probabilities[arcs[i, n]])[: positions - n]
        # Rounding must not decide which of two equal letters is the silent one.
        arriving *= (1 - 1e-9 * np.arange(lengths))[:, None, None] ** i
        choices.append(arriving.argmax(axis=0))
        best = arriving.max(axis=0)

    paths = np.zeros((words, letters), np.int64)
    each_word = np.arange(words)
    position = np.full(words, positions - 1)
    for i in reversed(range(letters)):
        length = choices[i][position, each_word]
        position -= length
        paths[:, i] = arcs[i, length, position, each_word]
    return paths
