"""Language models that are asked for one word at a time, and the back-off n-gram model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Protocol, TypeVar

State = TypeVar("State", bound=Hashable)

ROOT = -1  # The node of the history that has no words.
LEAF = -2  # In place of the node of an n-gram that has neither a back-off weight nor children.


class WordScorer(Protocol[State]):
    """A deterministic model of word ids. A cost is a negated natural logarithm.

    Histories with equal states have the same future. What cannot be said has an infinite cost.
    """

    @property
    def start(self) -> State:
        """The state at the beginning of a sentence."""

    def step(self, state: State, word: int) -> tuple[float, State]:
        """Return the cost of a word, and the state after it."""

    def ending_cost(self, state: State) -> float:
        """Return the cost of ending the sentence."""


def sentence_cost(scorer: WordScorer[State], words: list[int]) -> float:
    """Return the cost of a whole sentence."""
    total = 0.0
    state = scorer.start
    for word in words:
        cost, state = scorer.step(state, word)
        total += cost
    return total + scorer.ending_cost(state)


class NgramModel(ABC):
    """A `WordScorer` over a tree of n-grams, with the costs of Kaldi's `ConstArpaLm`.

    A state holds the nodes of the history's endings, longest first. Kaldi departs from the ARPA
    definition in two ways, and so does this. It forgets words until the history is one that some
    n-gram continues, without paying their back-off weights. And a word that the model lacks costs
    what `unknown_word` does, if the model has that, but leaves an empty history.
    """

    def __init__(self, start_word: int, end_word: int, unknown_word: int | None) -> None:
        self._start_word = start_word
        self._end_word = end_word
        self._unknown_word = unknown_word

    @abstractmethod
    def _child(self, node: int, word: int) -> tuple[float, int] | None:
        """Return the log probability and the node of the n-gram that adds a word, if it exists."""

    @abstractmethod
    def _backoff(self, node: int) -> float:
        """Return the log of a node's back-off weight."""

    @abstractmethod
    def _has_children(self, node: int) -> bool: ...

    def has_word(self, word: int) -> bool:
        """Say whether the model has a unigram for the word."""
        return self._child(ROOT, word) is not None

    @property
    def has_unknown_word(self) -> bool:
        """Whether there is a cost for the words that the model lacks."""
        return self._unknown_word is not None and self.has_word(self._unknown_word)

    @property
    def start(self) -> tuple[int, ...]:
        """The state at the beginning of a sentence."""
        unigram = self._child(ROOT, self._start_word)
        return () if unigram is None or unigram[1] == LEAF else (unigram[1],)

    def step(self, state: tuple[int, ...], word: int) -> tuple[float, tuple[int, ...]]:
        """Return the cost of a word, and the state after it."""
        unigram = self._child(ROOT, word)
        if unigram is None:
            if self._unknown_word is None or word == self._unknown_word:
                return math.inf, ()
            return self.step(state, self._unknown_word)[0], ()

        backoff = 0.0
        log_probability = None
        next_state: list[int] = []
        for history in (*state, ROOT):
            ngram = unigram if history == ROOT else self._child(history, word)
            if ngram is None:
                if log_probability is None:
                    backoff += self._backoff(history)
                continue
            if log_probability is None:
                log_probability = ngram[0]
            node = ngram[1]
            if node != LEAF and (next_state or self._has_children(node)):
                next_state.append(node)
        assert log_probability is not None  # The unigram has one.
        return -(backoff + log_probability), tuple(next_state)

    def ending_cost(self, state: tuple[int, ...]) -> float:
        """Return the cost of ending the sentence."""
        return self.step(state, self._end_word)[0]
