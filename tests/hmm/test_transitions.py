"""The transition model."""

import pickle

import numpy as np

from nnetbuild.hmm.topology import Topology
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.reader import Reader
from nnetbuild.io.tables import read_archive


def test_transition_estimates_equal_kaldi(an4, kaldi, tmp_path):
    alignments = f"ark:gunzip -c {an4}/tri/ali.1.gz|"
    kaldi("nnet3-am-train-transitions", an4 / "tdnn/final.mdl", alignments, tmp_path / "k.mdl")
    start = TransitionModel.load(an4 / "tdnn/final.mdl")
    labels = np.concatenate(
        [ids for _, ids in read_archive(f"{an4}/tri/ali.1.gz", Reader.integers)]
    )
    estimated = start.reestimated(np.bincount(labels, minlength=start.num_ids + 1))
    expected = TransitionModel.load(tmp_path / "k.mdl")
    np.testing.assert_allclose(estimated.log_probs, expected.log_probs, atol=1e-5)


def test_the_number_of_pdfs_is_right_in_a_pickle_made_before_or_after_it_is_asked_for():
    model = TransitionModel.monophone(Topology.chain([1, 2]), {1: 0, 2: 2})
    before = pickle.dumps(model)
    assert model.num_pdfs == 4
    assert pickle.loads(before).num_pdfs == 4
    assert pickle.loads(pickle.dumps(model)).num_pdfs == 4
