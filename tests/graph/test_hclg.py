"""The decoding graph, searched for sentences whose probabilities are known."""

import math

import numpy as np
import pytest

from nnetbuild.graph.operations import Transducer
from nnetbuild.hmm.topology import Topology
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import read_fst
from nnetbuild.io.text import read_symbols
from nnetbuild.io.writer import Writer
from nnetbuild.search.decoder import Decoder
from nnetbuild.search.settings import SearchSettings
from tests.support.commands import run_ok
from tests.support.language import lang_command


@pytest.mark.parametrize(
    ("sentence", "log10"),
    [
        ("A TWO", -0.2 - 0.1 - 0.3),
        ("TOOT", -0.5 - 0.9 - 0.7),
        ("TO A", -0.5 - 0.6 - 0.2 - 0.5 - 0.1 - 0.7),
    ],
)
def test_the_graph_gives_each_sentence_its_probability(sentence, log10, tmp_path):
    run_ok(*lang_command(tmp_path))
    lang = tmp_path / "lang"
    topology = Topology.load(lang / "topo")
    transitions = TransitionModel.monophone(topology, {p: 5 * p for p in topology.phones})
    with (tmp_path / "a.mdl").open("wb") as file:
        transitions.write(Writer(file, binary=False))
    run_ok(
        "graph",
        f"--model={tmp_path}/a.mdl",
        f"--lang={lang}",
        f"--dir={tmp_path}",
        "--self-loop-scale=0",
    )

    words = [read_symbols(lang / "words.txt")[word] for word in sentence.split()]
    graph = Transducer.of(read_fst(tmp_path / "HCLG.fst")).sorted_by_output()
    decoder = Decoder(
        graph.compose(Transducer.linear(words)).arrays(), transitions, SearchSettings()
    )
    best_path = decoder.decode(np.zeros((30, transitions.num_pdfs)))
    assert best_path.words == words
    silence_choices = (len(words) + 1) * math.log(2)
    assert best_path.cost == pytest.approx(-log10 * math.log(10) + silence_choices, abs=0.01)
