"""The denominator graph, against Kaldi's."""

import numpy as np

from nnetbuild.graph.denominator import Denominator
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import read_fst


def test_normalization_sums_the_ways_to_start_where_kaldi_takes_the_best(an4):
    def entering(graph):
        arcs = graph.arcs[graph.sources == graph.start]
        return np.bincount(arcs["input"], np.exp(-arcs["cost"]))

    num_pdfs = TransitionModel.load(an4 / "chain/final.mdl").num_pdfs
    denominator = Denominator(read_fst(an4 / "chain/den.fst"), num_pdfs)
    best = entering(read_fst(an4 / "chain/normalization.fst"))
    summed = entering(denominator.normalization)
    assert (summed > best - 1e-6).all()
    assert np.isclose(summed, best, rtol=1e-3).mean() > 0.3
