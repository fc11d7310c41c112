"""Lattices, and what is made from them."""

import itertools
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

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
    """Each as its words and its cost."""
    if not len(scores) and state == 3:
        yield (), 0.0
    for source, target, label, word, cost in arcs:
        if source == state and (len(scores) or not label):
            step = cost - (scores[0, label - 1] if label else 0)
            for words, rest in all_paths(arcs, scores[bool(label) :], target):
                yield (word,) * bool(word) + words, step + rest


@given(ARCS, st.integers(1, 3), st.sampled_from([1.0, 100.0]))
def test_a_lattice_holds_every_sentence_within_its_beam(arcs, frames, beam):
    arcs = [arc for arc in arcs if arc[2] or arc[0] < arc[1]] + [
        (0, 3, 1, 1, 1.0),
        (3, 3, 2, 0, 0.5),
    ]
    scores = np.random.default_rng(frames).normal(size=(frames, 2)).astype(np.float32)
    settings = SearchSettings(acoustic_scale=1, beam=1000, lattice_beam=beam)
    decoder = Decoder(Fst.from_arcs(arcs, {3: 0.0}), Alphabet.of([]).transitions(), settings)
    lattice, paths = decoder.decode(scores, lattice=True).lattice, list(all_paths(arcs, scores))
    cheapest = dict(sorted(paths, key=lambda path: -path[1]))
    found = lattice.best(lattice.costs(1), 10_000)
    within = {
        w: cost for w, cost in cheapest.items() if cost < min(cheapest.values()) + beam - 1e-4
    }
    assert {w: dict(found)[w] for w in within} == pytest.approx(within, abs=1e-4)
    assert all(a[1] <= b[1] + 1e-9 for a, b in itertools.pairwise(found))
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
    ours, symbols = f"ark:gunzip -c {decoded}/lat.1.gz |", read_symbols(an4 / "lang/words.txt")
    kaldi("lattice-best-path", ours, f"ark,t:{tmp_path}/best")
    names = {str(number): "O" if word == "OH" else word for word, number in symbols.items()}
    best = {key: [names[n] for n in words] for key, words in merged(tmp_path / "best").items()}
    assert best == merged(decoded / "text")

    data = an4 / "test_hires"
    tables = f"--utt2spk=ark:{data}/utt2spk ark:{data}/cmvn.ark ark:{data}/feats.ark"
    kaldi(
        *("nnet3-latgen-faster", "--acoustic-scale=1", "--beam=15", "--lattice-beam=8"),
        *("--frame-subsampling-factor=3", "--max-active=7000", an4 / "chain/final.mdl"),
        *(an4 / "chain/graph/HCLG.fst", f"ark:apply-cmvn {tables} ark:- |", f"ark:{tmp_path}/lat"),
    )
    text = (data / "text").read_text()
    (tmp_path / "truth").write_text(re.sub(r"(?<= )\S+", lambda word: str(symbols[word[0]]), text))
    errors = []
    for lattices in (ours, f"ark:{tmp_path}/lat"):
        counts = kaldi(
            "lattice-oracle", lattices, f"ark:{tmp_path}/truth", "ark:/dev/null", "ark,t:-"
        )
        errors.append(sum(int(line.split()[1]) for line in counts.splitlines()))
    assert abs(errors[0] - errors[1]) <= 0.005 * 773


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
    truth, certainties = merged(an4 / "test_hires/text"), {True: [], False: []}
    for line in (decoded / "ctm").read_text().splitlines():
        key, *_, word, confidence = line.split()
        certainties[word.replace("OH", "O") in truth[key]].append(float(confidence))
    assert np.mean(certainties[True]) > 0.9 > 0.8 > np.mean(certainties[False])
