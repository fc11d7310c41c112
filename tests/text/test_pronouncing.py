"""Pronunciations that are learned from a lexicon, and letters as units."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.text.g2p.graphones import divide
from nnetbuild.text.g2p.ngrams import costs_of, estimate, likeliest
from nnetbuild.text.lexicon import Pronunciation
from nnetbuild.text.pronouncing import learned_pronunciations, letters_of, spelled_pronunciations
from tests.support.commands import refused, run_ok

SYLLABLES = [c + v for c in ("b", "c", "sh", "x", "t", "s") for v in "aeio"]


def said(word):
    """A made-up language, with a soft c, a digraph, a letter of two phones and a silent last e."""
    for letters, sounds in [("sh", "$"), ("ce", "se"), ("ci", "si"), ("c", "k"), ("x", "ks")]:
        word = word.replace(letters, sounds)
    return tuple(word.removesuffix("e").upper())


@pytest.fixture(scope="module")
def words():
    every = ["".join(parts) for parts in itertools.product(SYLLABLES, repeat=3)]
    return random.Random(0).sample(every, 700)


@pytest.fixture(scope="module")
def lexicon(words):
    return [Pronunciation(word, said(word)) for word in words[100:]]


def test_a_languages_rules_are_learned(words, lexicon):
    learned = learned_pronunciations(words, lexicon)
    assert [entry.word for entry in learned] == sorted(words[:100])
    assert sum(entry.phones == said(entry.word) for entry in learned) >= 98


def test_only_letters_that_were_seen_can_be_said(lexicon):
    words = ["BÁTO", "ba-to!", "b4", "бато", "[noise]", "...", "ba" * 100]
    learned = learned_pronunciations(words, [*lexicon, Pronunciation("<unk>", ("SPN",))])
    assert learned == [Pronunciation(word, tuple("BATO")) for word in words[:2]]
    assert learned_pronunciations(["a"], [Pronunciation("<unk>", ("SPN",))]) == []


def test_a_script_of_syllables_has_many_phones_for_a_letter():
    sounds = {"山": ("sh", "a", "n"), "光": ("g", "u", "a", "ng"), "大": ("d", "a"), "阿": ("a",)}
    pairs = [pair for pair in itertools.permutations(sounds, 2) if pair != ("光", "山")]
    lexicon = [Pronunciation(a + b, sounds[a] + sounds[b]) for a, b in pairs]
    [entry] = learned_pronunciations(["光山"], lexicon)
    assert entry.phones == sounds["光"] + sounds["山"]


examples = st.tuples(
    st.text("abc", min_size=1, max_size=5),
    st.lists(st.sampled_from("XY"), min_size=1, max_size=6).map(tuple),
)


@given(st.lists(examples, min_size=1, max_size=6))
def test_a_division_keeps_every_letter_and_phone(examples):
    graphones, groups = divide(examples)
    rows = [[graphones[number] for number in row] for group in groups for row in group]
    joined = [("".join(g.letter for g in row), sum((g.phones for g in row), ())) for row in rows]
    assert set(joined) <= set(examples)
    assert {(word, phones) for word, phones in examples if len(phones) <= 2} <= set(joined)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), max_size=6), st.integers(1, 5))
def test_ngrams_sum_to_one_and_a_wide_search_finds_the_best(sequences, order):
    tree = estimate([np.array([row]) for row in [[0, 1, 2], *sequences]], 3, order)

    def probability(node, token):
        children = range(tree.first_child[node], tree.first_child[node + 1])
        if own := [child for child in children if tree.token[child] == token]:
            return np.exp(-tree.cost[own[0]])
        return np.exp(-tree.backoff_cost[node]) * probability(tree.shorter[node], token)

    for node in range(len(tree.token)):
        assert sum(probability(node, token) for token in range(4)) == pytest.approx(1, abs=1e-4)
    every = np.array(list(itertools.product(range(3), range(1, 3), range(2))))
    found = likeliest(tree, np.array([[0, 3], [1, 3], [0, 2]]), 12)
    assert sorted(costs_of(tree, found)) == sorted(costs_of(tree, every))


@pytest.mark.parametrize(
    ("word", "letters"),
    [
        ("Don't", "d o n t"),
        ("E\u0301te\u0301", "é t é"),
        ("Ёж", "ё ж"),
        ("कि", "क ि"),
        ("한", "\u1112 \u1161 \u11ab"),
        ("mp3", ""),
    ],
)
def test_letters_in_any_script(word, letters):
    assert letters_of(word) == tuple(letters.split())


def test_a_lexicon_of_letters_spells_new_words():
    lexicon = spelled_pronunciations(["abc", "é"])
    assert learned_pronunciations(["Cébb", "abd"], lexicon) == [Pronunciation("Cébb", (*"cébb",))]


def test_the_command(lexicon, tmp_path):
    lines = [f"{word} {' '.join(phones)}" for word, phones, _ in lexicon]
    (tmp_path / "lexicon").write_text("\n".join([*lines, "tot 0.5 A", "tot O", "Tot E"]))
    (tmp_path / "words").write_text("xoci\r\nTOT\r\n\r\nTot\r\nb4\r\nxoci\r\n", "utf-16")
    result = run_ok("g2p", "--lexicon", tmp_path / "lexicon", tmp_path / "words")
    assert result.out == "xoci K S O S I\nTOT E\nTot E\n"
    assert "b4" in result.err
    assert run_ok("g2p", tmp_path / "words").out == "xoci x o c i\nTOT t o t\nTot t o t\n"
    (tmp_path / "words").write_text("42\n")
    assert "no word can be pronounced" in refused("g2p", tmp_path / "words")
