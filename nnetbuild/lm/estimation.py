"""Estimating a word n-gram model, with interpolated Kneser-Ney smoothing, as ARPA.

With counts c, a discount D for each order, and h' for the history h less its first word:

    P(w | h) = (c(h, w) - D) / c(h) + backoff(h) P(w | h')
    backoff(h) = D (the number of different words after h) / c(h)
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from nnetbuild.lm.arpa import LOG_ZERO, SENTENCE_END, SENTENCE_START

# The usual estimate of a discount is wild on little text.
_MIN_DISCOUNT = 0.3
_MAX_DISCOUNT = 0.95

Ngram = tuple[str, ...]


def arpa_lines(
    sentences: Iterable[Sequence[str]], order: int, vocabulary: Collection[str] = ()
) -> Iterator[str]:
    """Yield the lines of an ARPA model of some sentences, each a sequence of words.

    The words of `vocabulary` get a small probability even if no sentence has them.
    """
    yield from _formatted(*estimate(sentences, order, vocabulary))


def estimate(
    sentences: Iterable[Sequence[str]], order: int, vocabulary: Collection[str] = ()
) -> tuple[dict[Ngram, float], dict[Ngram, float]]:
    """Return the probability of each n-gram, and the backoff of each history."""
    counts_by_order = _count_ngrams(sentences, order)
    seen_words = {word for (word,) in counts_by_order[0]}
    words = seen_words | (set(vocabulary) - {SENTENCE_START})

    probabilities: dict[Ngram, float] = {(): 1 / len(words)}  # Unigrams back off to all words.
    backoffs: dict[Ngram, float] = {}
    for counts in counts_by_order:
        _add_order(counts, probabilities, backoffs)
    for word in words - seen_words:
        probabilities[word,] = backoffs[()] / len(words)
    probabilities[SENTENCE_START,] = 0
    return probabilities, backoffs


def _count_ngrams(sentences: Iterable[Sequence[str]], order: int) -> list[Counter[Ngram]]:
    """Return the counts of the unigrams, the bigrams, and so on.

    Below the highest order, an n-gram's count is the number of different words before it,
    unless it starts a sentence.
    """
    counts: list[Counter[Ngram]] = [Counter() for _ in range(order)]
    for sentence in sentences:
        marked = (SENTENCE_START, *sentence, SENTENCE_END)
        for end in range(2, len(marked) + 1):
            ngram = marked[max(0, end - order) : end]
            counts[len(ngram) - 1][ngram] += 1
    for length in range(order - 1, 0, -1):
        counts[length - 1].update(longer[1:] for longer in counts[length])
    return counts


def _discount(counts: Counter[Ngram]) -> float:
    """Return n1 / (n1 + 2 n2), where nk n-grams were seen k times, kept within bounds."""
    seen = Counter(counts.values())
    usual = seen[1] / max(seen[1] + 2 * seen[2], 1)
    return min(max(usual, _MIN_DISCOUNT), _MAX_DISCOUNT)


def _add_order(
    counts: Counter[Ngram], probabilities: dict[Ngram, float], backoffs: dict[Ngram, float]
) -> None:
    """Add n-grams of one order, and their histories' backoffs, to a model of the lower orders."""
    discount = _discount(counts)
    totals: Counter[Ngram] = Counter()
    different_words: Counter[Ngram] = Counter()
    for ngram, count in counts.items():
        totals[ngram[:-1]] += count
        different_words[ngram[:-1]] += 1
    for history, total in totals.items():
        backoffs[history] = discount * different_words[history] / total
    for ngram, count in counts.items():
        history = ngram[:-1]
        backed_off = backoffs[history] * probabilities[ngram[1:]]
        probabilities[ngram] = (count - discount) / totals[history] + backed_off


def _formatted(
    probabilities: Mapping[Ngram, float], backoffs: Mapping[Ngram, float]
) -> Iterator[str]:
    """Yield the lines of a model's ARPA file."""
    highest_order = max(map(len, probabilities))
    sections = {
        order: sorted(ngram for ngram in probabilities if len(ngram) == order)
        for order in range(1, highest_order + 1)
    }
    yield "\\data\\"
    for order, ngrams in sections.items():
        yield f"ngram {order}={len(ngrams)}"
    for order, ngrams in sections.items():
        yield f"\n\\{order}-grams:"
        for ngram in ngrams:
            probability = probabilities[ngram]
            log_probability = math.log10(probability) if probability else LOG_ZERO
            backoff = f"\t{math.log10(backoffs[ngram]):.6f}" if ngram in backoffs else ""
            yield f"{log_probability:.6f}\t{' '.join(ngram)}{backoff}"
    yield "\n\\end\\"
