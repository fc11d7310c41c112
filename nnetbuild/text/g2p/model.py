"""A joint-sequence model of spelling and sound: n-grams of graphones, read in both directions."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import numpy as np

from nnetbuild.text.g2p.graphones import Phones, divide
from nnetbuild.text.g2p.ngrams import costs_of, estimate, likeliest
from nnetbuild.text.lexicon import Pronunciation

_ORDER = 8
_BEAM = 20
_SHARE_WITH_INNER_CAPITALS = (
    0.2  # With more, capitals are other letters, as in Buckwalter's Arabic.
)


class G2p:
    """Learns from the entries of a lexicon, and then says other words in the same phones."""

    def __init__(self, lexicon: Sequence[Pronunciation]) -> None:
        mixed = sum(_has_inner_capitals(entry.word) for entry in lexicon)
        self._keeps_case = mixed > _SHARE_WITH_INNER_CAPITALS * len(lexicon)
        examples = sorted({(self._letters(entry.word), entry.phones) for entry in lexicon})
        self._graphones, words = divide(examples)
        self._choices: dict[str, tuple[int, int]] = {}  # Each letter's range of graphones.
        for number, (letter, _) in enumerate(self._graphones):
            first, _ = self._choices.get(letter, (number, number))
            self._choices[letter] = first, number + 1
        if words:
            self._forward = estimate(words, len(self._graphones), _ORDER)
            backward_words = [group[:, ::-1] for group in words]
            self._backward = estimate(backward_words, len(self._graphones), _ORDER)

    def __call__(self, word: str) -> Phones | None:
        """Return the likeliest phones, or None if the word has a letter or digit never seen.

        Accents and punctuation that the lexicon does not have are passed over.
        """
        letters = self._letters(word)
        if any(letter.isalnum() and letter not in self._choices for letter in letters):
            return None
        choices = [self._choices[letter] for letter in letters if letter in self._choices]
        if not choices:
            return None
        paths = likeliest(self._forward, np.array(choices), _BEAM)
        costs = costs_of(self._forward, paths) + costs_of(self._backward, paths[:, ::-1].copy())
        # Several divisions may give the same phones.
        weights: dict[Phones, float] = defaultdict(float)
        for path, weight in zip(paths.tolist(), np.exp((costs.min() - costs) / 2), strict=True):
            runs = (self._graphones[number].phones for number in path)
            weights[tuple(chain.from_iterable(runs))] += weight
        weights.pop((), None)
        return max(weights, key=lambda phones: weights[phones], default=None)

    def _letters(self, word: str) -> str:
        """Return a word with its accents, and the parts of Korean syllables, as letters."""
        return unicodedata.normalize("NFKD", word if self._keeps_case else word.casefold())


def _has_inner_capitals(word: str) -> bool:
    return any(map(str.isupper, word[1:])) and any(map(str.islower, word))
