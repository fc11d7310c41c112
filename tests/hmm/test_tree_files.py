"""Reading Kaldi's trees, growing one, and subsampling an alignment's phones."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.errors import InputError
from nnetbuild.hmm.clustering import TreeStatistics, cluster_phones, grow_tree
from nnetbuild.hmm.context import Segments
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.hmm.tree import Tree


@pytest.mark.parametrize("name", ["tri", "chain"])
def test_kaldis_trees_give_kaldis_transition_states(name, an4, kaldi, tmp_path):
    tree = Tree.load(an4 / name / "tree")
    transitions = TransitionModel.load(an4 / name / "final.mdl")
    assert tree.transitions(transitions.topology).states == transitions.states
    tree.save(tmp_path / "ours")
    kaldi("copy-tree", tmp_path / "ours", tmp_path / "theirs")
    assert (tmp_path / "theirs").read_bytes() == (an4 / name / "tree").read_bytes()


@given(st.data())
def test_a_damaged_tree_gives_a_message(an4, tmp_path_factory, data):
    content = (an4 / "chain/tree").read_bytes()
    path = tmp_path_factory.getbasetemp() / "tree"
    cut = data.draw(st.integers(0, len(content) - 2))
    path.write_bytes(content[:cut])
    with pytest.raises(InputError, match="tree"):
        Tree.load(path)
    path.write_bytes(content[:cut] + data.draw(st.binary(max_size=2)) + content[cut + 1 :])
    with contextlib.suppress(InputError):
        Tree.load(path).pdf((1, 1), 0)


def test_the_tree_finds_the_context_that_matters():
    random = np.random.default_rng(0)
    statistics = TreeStatistics()
    sets = [[1], [2], [3], [4]]
    events = np.column_stack([random.integers(1, 5, (4000, 3)), np.zeros(4000, int)])
    left, centre = events[:, 0], events[:, 1]
    means = 10 * (centre > 2) + 3 * ((centre == 1) & (left > 2))
    statistics.add(events, means[:, None] + random.normal(size=(4000, 2)))
    questions = cluster_phones(statistics, 1, sets)
    assert frozenset([3, 4]) in questions
    tree = grow_tree(statistics, 1, sets, questions, leaves=5, min_frames=10)
    pdfs = [tree.pdf((phone, 1, 2), 0) for phone in (1, 2, 3, 4)]
    assert pdfs[0] == pdfs[1] != pdfs[2] == pdfs[3]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=8), st.integers(1, 4))
def test_subsampling_keeps_every_phone(lengths, factor):
    segments = Segments(lengths, np.cumsum([0, *lengths]))
    frames = -(-sum(lengths) // factor)
    if frames < len(lengths):
        with pytest.raises(InputError, match="too few"):
            segments.subsampled(factor)
    else:
        owners = segments.subsampled(factor).owners
        assert len(owners) == frames
        assert set(owners) == set(range(len(lengths)))
