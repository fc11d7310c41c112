"""The phones of each word of a graph.

A word's label may lie anywhere from a phone before the word to a phone after it. In a sentence of
one word there is no doubt, though, and a lexicon or an n-gram model allows every such sentence.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.errors import InputError
from nnetbuild.graph.algorithms.storage import FIRST_SIZE, Graph, enlarged
from nnetbuild.graph.recovery.contexts import phones_begun
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.hmm.tree import NO_PHONE
from nnetbuild.io.fst import Fst

Phones = tuple[int, ...]

_CLOSED = -1  # In place of the phone that a transition-id begins: no walk takes it.
_LONGEST_PATH = 2000  # Arcs.
_MOST_STEPS_IN_A_WORD = 20_000  # More mean a loop of phones, which some models have for [unk].
_MOST_STEPS_FOR_AN_ARC = 100
_MOST_WALKED_STATES = 300_000  # Of a grammar that is walked in Python.


class _Sentences(NamedTuple):
    """Sentence i has the word `words[i]`, and the phones `phones[bounds[i]:bounds[i + 1]]`."""

    words: Array
    bounds: Array
    phones: Array
    endless: Array  # The words that were given up on.
    is_complete: bool


class GraphLexicon(Mapping[int, Sequence[Phones]]):
    """Each word id's pronunciations. They are held in arrays, since there may be millions."""

    def __init__(
        self,
        graph: Fst,
        transitions: TransitionModel,
        nonwords: Collection[int],
        word_ends: Collection[int],
    ) -> None:
        """Read a graph, given any phones that are known to lie outside words or to end them."""
        steps = _steps(transitions)
        self.silence = _silence(graph, steps, nonwords or transitions.topology.phones[:1])
        is_silence = transitions.phone_of == self.silence
        self._sentences = sentences = _walked(graph, np.where(is_silence, _CLOSED, steps))
        order = np.argsort(sentences.words, kind="stable")
        self._order = order[~np.isin(sentences.words[order], sentences.endless)]
        self._words = sentences.words[self._order]

        lacking = _unread_words(graph, sentences)
        others: Mapping[int, Collection[Phones]] = {}
        if lacking and word_ends:  # A grammar has words that it never allows alone.
            others = _words_by_their_ends(graph, steps, self.silence, word_ends)
        elif lacking:  # Where phones have no positions, a word may be silence itself.
            is_open = is_silence | (transitions.phone_of == NO_PHONE)
            silent_words = _walked(graph, np.where(is_open, steps, _CLOSED)).words
            others = dict.fromkeys(silent_words.tolist(), ((self.silence,),))
        self._others = {word: sorted(others[word]) for word in sorted(lacking & others.keys())}

    def __getitem__(self, word: int) -> Sequence[Phones]:
        first, end = np.searchsorted(self._words, np.array([word, word + 1], self._words.dtype))
        if first == end:
            return self._others[word]
        _, bounds, phones, *_ = self._sentences
        said = (phones[bounds[i] : bounds[i + 1]].tolist() for i in self._order[first:end])
        return sorted(set(map(tuple, said)))

    def __iter__(self) -> Iterator[int]:
        yield from np.unique(self._words).tolist()
        yield from self._others

    def __len__(self) -> int:
        return len(np.unique(self._words)) + len(self._others)


def _steps(transitions: TransitionModel) -> Array:
    """Return for each transition-id the phone that it begins, or 0, or `_CLOSED`.

    Each HMM state is left by its longest transition alone, so a phone has one path and no loop.
    """
    is_open = np.zeros(transitions.num_ids + 1, bool)
    is_open[0] = True
    for state, first_id in zip(transitions.states, transitions.first_id, strict=True):
        leaving = transitions.topology[state.phone][state.hmm_state].transitions
        is_open[first_id + leaving.index(max(leaving))] = True
    return np.where(is_open, phones_begun(transitions), _CLOSED)


def _silence(graph: Fst, steps: Array, likely: Collection[int]) -> int:
    """Return the phone of a sentence with no words, or else a `likely` one, in use if possible."""
    can_end = _can_end(Graph.of(graph), steps)
    phones: set[int] = set()
    pending = [graph.start]
    seen = {graph.start}
    while pending and not phones:
        arcs = _arcs_of(graph, pending.pop())
        arcs = arcs[(arcs["output"] == 0) & (steps[arcs["input"]] >= 0) & can_end[arcs["target"]]]
        phones = set(steps[arcs["input"]].tolist()) - {NO_PHONE}
        targets = set(arcs["target"].tolist()) - seen
        pending += targets
        seen |= targets
    if phones:
        return min(phones.intersection(likely) or phones)
    used = steps[np.flatnonzero(np.bincount(graph.arcs["input"]))].tolist()
    return min(set(used).intersection(likely) or likely)


def _walked(fst: Fst, steps: Array) -> _Sentences:
    graph = Graph.of(fst)
    sentences = _one_word_sentences(graph, steps, _can_end(graph, steps))
    if not sentences.is_complete:
        raise InputError("its words cannot be told apart; it is not a graph of Kaldi's kind")
    return sentences


def _unread_words(graph: Fst, sentences: _Sentences) -> set[int]:
    is_unread = np.bincount(graph.arcs["output"], minlength=1) > 0
    for read in (0, sentences.words, sentences.endless):
        is_unread[read] = False
    return set(np.flatnonzero(is_unread).tolist())


def _arcs_of(graph: Fst, state: int) -> Array:
    return graph.arcs[graph.first_arc[state] : graph.first_arc[state + 1]]


@compiled
def _can_end(graph: Graph, steps: Array) -> Array:
    """Return whether each state leads to a final one without a word's label."""
    can_end: Array = graph.final_costs < np.inf
    has_changed = True
    while has_changed:
        has_changed = False
        for state in range(len(can_end) - 1, -1, -1):
            if can_end[state]:
                continue
            for index in range(graph.first_arc[state], graph.first_arc[state + 1]):
                arc = graph.arcs[index]
                if not arc["output"] and steps[arc["input"]] >= 0 and can_end[arc["target"]]:
                    can_end[state] = has_changed = True
                    break
    return can_end


@compiled
def _one_word_sentences(graph: Graph, steps: Array, can_end: Array) -> _Sentences:
    """Walk every path that has one word and no cycle, depth first."""
    # By depth: the state, its next arc, the number of phones so far, and the word or 0.
    path = np.zeros((_LONGEST_PATH, 4), np.int64)
    path[0, 0], path[0, 1] = graph.start, graph.first_arc[graph.start]
    said = np.zeros(_LONGEST_PATH, np.int32)
    is_on_path = np.zeros((2, len(can_end)), np.bool_)  # Before the word's label, and after.
    is_on_path[0, graph.start] = True
    words, bounds, endless = [np.int32(0)], [0], [np.int32(0)]
    phones = np.empty(FIRST_SIZE, np.int32)
    steps_left = _MOST_STEPS_FOR_AN_ARC * (len(graph.arcs) + _MOST_STEPS_IN_A_WORD)
    steps_in_word = 0
    depth = 0
    while depth >= 0 and steps_left:
        state, index, length, word = path[depth, 0], path[depth, 1], path[depth, 2], path[depth, 3]
        is_given_up = word and steps_in_word > _MOST_STEPS_IN_A_WORD
        if index == graph.first_arc[state + 1] or is_given_up or depth + 1 == _LONGEST_PATH:
            if is_given_up:
                endless.append(np.int32(word))
            is_on_path[min(word, 1), state] = False
            depth -= 1
            continue

        path[depth, 1] += 1
        arc = graph.arcs[index]
        phone, target = steps[arc["input"]], arc["target"]
        if phone == _CLOSED or (word and arc["output"]):
            continue
        if not word:
            word = arc["output"]
            steps_in_word = 0
        if is_on_path[min(word, 1), target] or (word and not can_end[target]):
            continue

        steps_left -= 1
        steps_in_word += 1
        said[length] = phone
        length += phone > 0
        depth += 1
        path[depth, 0], path[depth, 1] = target, graph.first_arc[target]
        path[depth, 2], path[depth, 3] = length, word
        is_on_path[min(word, 1), target] = True
        if word and length and graph.final_costs[target] < np.inf:
            if bounds[-1] + length > len(phones):
                phones = enlarged(phones, bounds[-1] + length)
            for position in range(length):
                phones[bounds[-1] + position] = said[position]
            words.append(np.int32(word))
            bounds.append(bounds[-1] + length)
    return _Sentences(np.array(words)[1:], np.array(bounds), phones, np.array(endless), depth < 0)


def _words_by_their_ends(
    graph: Fst, steps: Array, silence: int, word_ends: Collection[int]
) -> dict[int, set[Phones]]:
    """Walk a small graph, and give the nth label of each path the phones of its nth word."""
    found = defaultdict(set)
    # A state, with the phones and the labels that are not paired yet.
    pending: deque[tuple[int, Phones, tuple[int, ...]]] = deque([(graph.start, (), ())])
    seen = set(pending)
    while pending and len(seen) < _MOST_WALKED_STATES:
        state, earlier_phones, earlier_words = pending.popleft()
        for label, word, _, target in _arcs_of(graph, state).tolist():
            phone = int(steps[label])
            if phone == _CLOSED:
                continue
            phones = earlier_phones if phone in (NO_PHONE, silence) else (*earlier_phones, phone)
            words = (*earlier_words, word) if word else earlier_words
            ends = [end for end, last in enumerate(phones, 1) if last in word_ends]
            if words and ends:
                found[words[0]].add(phones[: ends[0]])
                phones, words = phones[ends[0] :], words[1:]
            if (target, phones, words) not in seen:
                seen.add((target, phones, words))
                pending.append((target, phones, words))
    return found
