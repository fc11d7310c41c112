"""Choosing the sentence with the fewest expected errors."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.search.minimum_risk import least_risky
from nnetbuild.search.word_lattice import END, WORD_ARC, WordLattice


def chosen_among(probabilities):
    """Return the choice in a lattice that has these sentences, as a tree."""
    prefixes = sorted({words[:n] for words in probabilities for n in range(len(words) + 1)})
    state = {prefix: number for number, prefix in enumerate(prefixes)}
    arcs = [(state[words[:-1]], state[words], words[-1], 0, 0, 0, 0, 0) for words in prefixes[1:]]
    for words, probability in probabilities.items():
        arcs.append((state[words], len(state), END, -np.log(probability), 0, 0, 0, 0))
    lattice = WordLattice.of(np.array(arcs, WORD_ARC), np.zeros(0, np.int32))
    return least_risky(lattice, lattice.costs(1)).words


def test_words_that_most_paths_share_beat_the_likeliest_path():
    assert chosen_among({(1, 2): 0.4, (3, 4): 0.32, (3, 5): 0.14, (6, 4): 0.14}) == (3, 4)
    assert chosen_among({(1, 3): 0.4, (1, 2, 3): 0.3, (1, 2, 3, 4): 0.3}) == (1, 2, 3)
    assert chosen_among({(1, 2, 3, 5): 0.4, (1, 3, 5): 0.3, (1, 3, 5, 4): 0.3}) == (1, 3, 5)


@given(st.lists(st.lists(st.integers(1, 4), max_size=5).map(tuple), min_size=1, unique=True))
def test_a_sentence_with_most_of_the_probability_wins(sentences):
    first, *others = sentences
    assert chosen_among({first: 0.6} | dict.fromkeys(others, 0.4 / len(sentences))) == first
