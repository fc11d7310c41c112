"""How words were said in aligned speech, and the probabilities that a lexicon gets from that.

They are those of Chen et al. (2015), "Pronunciation and silence probability modeling for ASR",
less the correction for silence before a word, which would double the decoding graph.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from nnetbuild.text.lexicon import Pronunciation

_PRIOR_USES = 1  # What each pronunciation is credited with before any is seen.
_PRIOR_GAPS = 2  # How many gaps after a word the overall share of pauses counts for.

_Key = tuple[str, tuple[str, ...]]


@dataclass
class PronunciationCounts:
    """How often each pronunciation was used, and how often a pause followed it."""

    uses: Counter[_Key] = field(default_factory=Counter)
    pauses: Counter[_Key] = field(default_factory=Counter)

    def add(self, word: str, phones: Sequence[str], *, has_pause_after: bool) -> None:
        """Count one use of a word. Its phones have no marks of their positions."""
        key = (word, tuple(phones))
        self.uses[key] += 1
        self.pauses[key] += has_pause_after

    def weighted(self, lexicon: Sequence[Pronunciation]) -> list[Pronunciation]:
        """Return the lexicon with new probabilities. Each word's likeliest pronunciation has 1."""
        weights = [
            self.uses[word, phones] + _PRIOR_USES * probability
            for word, phones, probability in lexicon
        ]
        greatest: dict[str, float] = defaultdict(float)
        for entry, weight in zip(lexicon, weights, strict=True):
            greatest[entry.word] = max(greatest[entry.word], weight)
        return [
            entry._replace(probability=weight / greatest[entry.word])
            for entry, weight in zip(lexicon, weights, strict=True)
        ]

    def pause_probabilities(self, lexicon: Sequence[Pronunciation]) -> list[float]:
        """Return for each entry the probability that silence follows it, which is never 0 or 1."""
        overall = (self.pauses.total() + 1) / (self.uses.total() + 2)
        return [
            (self.pauses[word, phones] + _PRIOR_GAPS * overall)
            / (self.uses[word, phones] + _PRIOR_GAPS)
            for word, phones, _ in lexicon
        ]
