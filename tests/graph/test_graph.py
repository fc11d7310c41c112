import math
import re

import numpy as np
import pytest

from nnetbuild.graph.operations import Transducer
from nnetbuild.hmm.topology import Topology
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import read_fst
from nnetbuild.io.reader import Reader
from nnetbuild.io.tables import read_archive
from nnetbuild.io.text import read_symbols
from nnetbuild.io.writer import Writer
from nnetbuild.search.decoder import Decoder
from nnetbuild.search.settings import SearchSettings
from nnetbuild.text.lexicon import Pronunciation, read_lexicon
from tests.support.commands import refused, run_ok
from tests.support.language import ARPA, LEXICON, lang_command


def test_lexicon_forms(tmp_path):
    (tmp_path / "a").write_text(";;; CMUdict\nB(2)\tB  IY # note\n\nB B IY\ne\u0301 EY\n")
    assert read_lexicon(tmp_path / "a") == [
        Pronunciation("B", ("B", "IY")),
        Pronunciation("é", ("EY",)),
    ]
    (tmp_path / "b").write_text("B 0.5 B IY\nC 1.0 S IY\n")
    assert [entry.probability for entry in read_lexicon(tmp_path / "b")] == [0.5, 1]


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
    options = f"--model={tmp_path}/a.mdl", f"--lang={lang}", f"--dir={tmp_path}"
    run_ok("graph", *options, "--self-loop-scale=0")

    words = [read_symbols(lang / "words.txt")[word] for word in sentence.split()]
    graph = Transducer.of(read_fst(tmp_path / "HCLG.fst")).sorted_by_output()
    decoder = Decoder(
        graph.compose(Transducer.linear(words)).arrays(), transitions, SearchSettings()
    )
    found = decoder.decode(np.zeros((30, transitions.num_pdfs)))
    assert found.words == words
    silence_choices = (len(words) + 1) * math.log(2)
    assert found.cost == pytest.approx(-log10 * math.log(10) + silence_choices, abs=0.01)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lexicon": LEXICON + "ODD\n"}, "lexicon.txt:6: .*no phones"),
        ({"lexicon": LEXICON.lower()}, "letter case"),
        ({"arpa": ARPA[:-20]}, "lm.arpa.*(truncated|expected)"),
        ({"arpa": ARPA.replace("-0.9", "-0,9")}, "lm.arpa:11: .*must be a number"),
        ({"arpa": ARPA.replace("2=3", "2=4")}, "lm.arpa:15: there are 3 2-grams"),
        ({"arpa": LEXICON}, "not an ARPA model"),
    ],
)
def test_mistakes(changes, message, tmp_path):
    assert re.search(message, refused(*lang_command(tmp_path, **changes)))
    assert not (tmp_path / "lang").exists()


def test_transition_estimates_equal_kaldi(an4, kaldi, tmp_path):
    alignments = f"ark:gunzip -c {an4}/tri/ali.1.gz|"
    kaldi("nnet3-am-train-transitions", an4 / "tdnn/final.mdl", alignments, tmp_path / "k.mdl")
    start = TransitionModel.load(an4 / "tdnn/final.mdl")
    labels = np.concatenate([v for _, v in read_archive(f"{an4}/tri/ali.1.gz", Reader.integers)])
    ours = start.reestimated(np.bincount(labels, minlength=start.num_ids + 1))
    expected = TransitionModel.load(tmp_path / "k.mdl")
    np.testing.assert_allclose(ours.log_probs, expected.log_probs, atol=1e-5)
