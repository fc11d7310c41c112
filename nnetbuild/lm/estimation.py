"""Estimating a word n-gram model, with interpolated Kneser-Ney smoothing, as ARPA."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

_START, _END = "<s>", "</s>"
_NEVER = -99.0
_DISCOUNT_RANGE = (0.3, 0.95)

Ngram = tuple[str, ...]


def arpa_lines(
    sentences: Iterable[Sequence[str]], order: int, vocabulary: Collection[str] = ()
) -> Iterator[str]:
    """The words of `vocabulary` get a small probability even if no sentence has them."""
    counts = _counts(sentences, order)
    words = {ngram[0] for ngram in counts[0]} | set(vocabulary) - {_START}
    probabilities: dict[Ngram, float] = {(): 1 / len(words)}
    backoffs: dict[Ngram, float] = {}
    for own in counts:
        once, twice = (sum(times == n for times in own.values()) for n in (1, 2))
        discount = min(max(once / max(once + 2 * twice, 1), _DISCOUNT_RANGE[0]), _DISCOUNT_RANGE[1])
        following = defaultdict(list)
        for ngram, times in own.items():
            following[ngram[:-1]].append(times)
        totals = {history: sum(times) for history, times in following.items()}
        backoffs |= {h: discount * len(times) / totals[h] for h, times in following.items()}
        for ngram, times in own.items():
            lower = backoffs[ngram[:-1]] * probabilities[ngram[1:]]
            probabilities[ngram] = (times - discount) / totals[ngram[:-1]] + lower
    for word in words:
        probabilities.setdefault((word,), backoffs[()] / len(words))
    probabilities[_START,] = 0

    by_order = [sorted(g for g in probabilities if len(g) == n) for n in range(1, order + 1)]
    by_order = [ngrams for ngrams in by_order if ngrams]
    yield "\\data\\"
    yield from (f"ngram {n}={len(ngrams)}" for n, ngrams in enumerate(by_order, 1))
    for n, ngrams in enumerate(by_order, 1):
        yield f"\n\\{n}-grams:"
        for ngram in ngrams:
            value = math.log10(probabilities[ngram]) if probabilities[ngram] else _NEVER
            backoff = f"\t{math.log10(backoffs[ngram]):.6f}" if ngram in backoffs else ""
            yield f"{value:.6f}\t{' '.join(ngram)}{backoff}"
    yield "\n\\end\\"


def _counts(sentences: Iterable[Sequence[str]], order: int) -> list[Counter[Ngram]]:
    """By length. A shorter n-gram counts the different words before it, unless none can be."""
    counts: list[Counter[Ngram]] = [Counter() for _ in range(order)]
    for sentence in sentences:
        padded = (_START, *sentence, _END)
        for end in range(2, len(padded) + 1):
            ngram = padded[max(0, end - order) : end]
            counts[len(ngram) - 1][ngram] += 1
    for length in range(order - 1, 0, -1):
        counts[length - 1].update(ngram[1:] for ngram in counts[length])
    return counts
