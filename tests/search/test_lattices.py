"""Lattices, and what is made from them."""

import itertools
import math
import re
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kaldialign import align

from nnetbuild.graph.characters import Alphabet
from nnetbuild.io.fst import Fst
from nnetbuild.io.text import read_symbols
from nnetbuild.search.decoder import Decoder
from nnetbuild.search.settings import SearchSettings
from tests.support.commands import run_ok
from tests.support.files import json_lines, merged

pytestmark = pytest.mark.xdist_group("lattices")

STATE = st.integers(0, 3)
ARCS = st.lists(
    st.tuples(STATE, STATE, st.integers(0, 2), st.integers(0, 2), st.floats(0, 2, width=16)),
    max_size=7,
)


def all_paths(arcs, scores, state=0):
    """Yield the words and the cost of every path from a state to state 3 that takes all frames."""
    if not len(scores) and state == 3:
        yield (), 0.0
    for source, target, label, word, cost in arcs:
        if source != state or (label and not len(scores)):
            continue
        step_cost = cost - scores[0, label - 1] if label else cost
        later_scores = scores[1:] if label else scores
        for words, later_cost in all_paths(arcs, later_scores, target):
            yield (word, *words) if word else words, step_cost + later_cost


@given(ARCS, st.integers(1, 3), st.sampled_from([1.0, 100.0]))
def test_a_lattice_holds_every_sentence_within_its_beam(arcs, frames, beam):
    arcs = [
        (source, target, label, word, cost)
        for source, target, label, word, cost in arcs
        if label or source < target  # No cycle of epsilon arcs.
    ]
    arcs += [(0, 3, 1, 1, 1.0), (3, 3, 2, 0, 0.5)]
    scores = np.random.default_rng(frames).normal(size=(frames, 2)).astype(np.float32)
    settings = SearchSettings(acoustic_scale=1, beam=1000, lattice_beam=beam)
    decoder = Decoder(Fst.from_arcs(arcs, {3: 0.0}), Alphabet.of([]).transitions(), settings)
    lattice = decoder.decode(scores, lattice=True).lattice
    paths = list(all_paths(arcs, scores))
    cheapest = dict(sorted(paths, key=lambda path: -path[1]))
    limit = min(cheapest.values()) + beam - 1e-4
    within = {words: cost for words, cost in cheapest.items() if cost < limit}
    sentences = lattice.best(lattice.costs(1), 10_000)
    assert {words: dict(sentences)[words] for words in within} == pytest.approx(within, abs=1e-4)
    assert all(first.cost <= second.cost + 1e-9 for first, second in itertools.pairwise(sentences))
    if beam == 100:
        weights = np.array([math.exp(-cost) for _, cost in paths])
        expected = weights @ [words.count(1) for words, _ in paths] / weights.sum()
        posteriors = lattice.posteriors(lattice.costs(1))
        assert posteriors[lattice.arcs["output"] == 1].sum() == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def decoded(an4, tmp_path_factory):
    folder = tmp_path_factory.mktemp("decode")
    paths = f"--model={an4}/chain/final.mdl", f"--graph={an4}/chain/graph", f"--dir={folder}"
    outputs = "--lattices", "--nbest=3", "--sweep", "--ctm", "--same-words=O=OH"
    run_ok("decode", *paths, f"--data={an4}/test_hires", *outputs, "--threads=1")
    return folder


def test_kaldi_finds_our_best_paths_and_as_good_an_oracle(decoded, an4, kaldi, tmp_path):
    lattices = f"ark:gunzip -c {decoded}/lat.1.gz |"
    symbols = read_symbols(an4 / "lang/words.txt")
    kaldi("lattice-best-path", lattices, f"ark,t:{tmp_path}/best")
    names = {str(number): "O" if word == "OH" else word for word, number in symbols.items()}
    best = {key: [names[n] for n in words] for key, words in merged(tmp_path / "best").items()}
    assert best == merged(decoded / "text")

    data = an4 / "test_hires"
    tables = f"--utt2spk=ark:{data}/utt2spk ark:{data}/cmvn.ark ark:{data}/feats.ark"
    kaldi(
        "nnet3-latgen-faster",
        "--acoustic-scale=1",
        "--beam=15",
        "--lattice-beam=8",
        "--frame-subsampling-factor=3",
        "--max-active=7000",
        an4 / "chain/final.mdl",
        an4 / "chain/graph/HCLG.fst",
        f"ark:apply-cmvn {tables} ark:- |",
        f"ark:{tmp_path}/lat",
    )
    text = (data / "text").read_text()
    (tmp_path / "truth").write_text(re.sub(r"(?<= )\S+", lambda word: str(symbols[word[0]]), text))

    def oracle_errors(table):
        counts = kaldi("lattice-oracle", table, f"ark:{tmp_path}/truth", "ark:/dev/null", "ark,t:-")
        return sum(int(line.split()[1]) for line in counts.splitlines())

    assert abs(oracle_errors(lattices) - oracle_errors(f"ark:{tmp_path}/lat")) <= 0.005 * 773


def test_the_list_and_the_sweep_agree_with_the_text(decoded):
    lists = json_lines(decoded / "nbest.jsonl")
    firsts = {
        line["id"]: line["text"].replace("OH", "O").split() for line in lists if line["rank"] == 1
    }
    assert firsts == merged(decoded / "text")
    assert len({(line["id"], line["text"]) for line in lists}) == len(lists) > 200
    rows = [line.split("\t") for line in (decoded / "sweep.tsv").read_text().splitlines()[1:]]
    assert ["1", "0", "5.05"] in rows
    assert len({wer for *_, wer in rows}) > 3


def test_wrong_words_have_lower_confidence(decoded, an4):
    truth = merged(an4 / "test_hires/text")
    certainties = {True: [], False: []}
    rows = map(str.split, (decoded / "ctm").read_text().replace(" OH ", " O ").splitlines())
    for key, group in groupby(rows, key=lambda row: row[0]):
        *_, words, confidences = zip(*group, strict=True)
        verdicts = [said == heard for said, heard in align(truth[key], words, "") if heard]
        for is_right, confidence in zip(verdicts, confidences, strict=True):
            certainties[is_right].append(float(confidence))
    assert np.mean(certainties[True]) > 0.9 > 0.8 > np.mean(certainties[False])
    chances = [*certainties[True], *(1 - np.array(certainties[False]))]
    share_right = len(certainties[True]) / len(chances)
    entropy = -share_right * np.log(share_right) - (1 - share_right) * np.log(1 - share_right)
    assert -np.log(chances).mean() < entropy  # The normalized cross-entropy is above 0.
