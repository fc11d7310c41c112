"""Reading and querying ARPA files and G.carpa, against Kaldi."""

import gzip
import math
import re
import struct
import unicodedata

import numpy as np
import pytest

from nnetbuild.errors import InputError
from nnetbuild.io.fst import Fst, write_fst
from nnetbuild.lm.arpa_table import ArpaTable
from nnetbuild.lm.const_arpa import ConstArpa
from nnetbuild.lm.estimation import arpa_lines
from nnetbuild.lm.grammar_scorer import GrammarScorer
from nnetbuild.lm.scorer import sentence_cost
from tests.support.language import ARPA

WORDS = {"<eps>": 0, "A": 1, "TO": 2, "TOOT": 3, "TWO": 4, "<s>": 5, "</s>": 6}
SENTENCES = [[], [1, 4], [2, 3, 1], [4, 4]]
LOG10_PROBABILITIES = [-1.2, -0.6, -3.3, -2.7]  # No n-gram continues TO, so it has no back-off.
START, END, UNKNOWN, ABSENT = 20, 21, 1, 9  # The random models have the words from 1 to 8.


def log10_probabilities(model):
    return [-sentence_cost(model, words) / math.log(10) for words in SENTENCES]


def write_random_model(folder, order, kaldi, unknown_word):
    """Write a pruned model, whose words are their own ids, as lm.arpa and G.carpa."""
    random = np.random.default_rng(order)
    text = [random.integers(1, 9, random.integers(1, 7)).astype(str) for _ in range(60)]
    arpa = "\n".join(arpa_lines(text, order)) + "\n"
    if order > 1:  # Histories that have a back-off weight, but which no n-gram continues.
        arpa, num_pruned = re.subn(rf"(?m)^\S+\t(\S+ ){{{order - 2}}}3 \S+\n", "", arpa)
        arpa = re.sub(rf"(?<=ngram {order}=)\d+", lambda n: str(int(n[0]) - num_pruned), arpa)
    (folder / "lm.arpa").write_text(arpa)
    (folder / "lm.int").write_text(arpa.replace("<s>", str(START)).replace("</s>", str(END)))
    symbols = f"--bos-symbol={START}", f"--eos-symbol={END}", f"--unk-symbol={unknown_word or -1}"
    kaldi("arpa-to-const-arpa", *symbols, "lm.int", "G.carpa", cwd=folder)


@pytest.mark.parametrize(("order", "unknown_word"), [(1, None), (2, 1), (3, None), (4, 1)])
def test_both_forms_give_kaldis_costs(order, unknown_word, kaldi, tmp_path, monkeypatch):
    monkeypatch.setattr("nnetbuild.io.text._BLOCK_CHARACTERS", 200)
    write_random_model(tmp_path, order, kaldi, unknown_word)
    random = np.random.default_rng(0)
    sentences = [random.integers(1, ABSENT + 1, length % 8).tolist() for length in range(200)]
    with (tmp_path / "lattices").open("w") as file:
        for key, words in enumerate(sentences):
            arcs = "".join(f"{n} {n + 1} {word} 0,0,\n" for n, word in enumerate(words))
            file.write(f"{key} \n{arcs}{len(words)} 0,0,\n\n")
    rescored = "ark:lattice-lmrescore-const-arpa ark:lattices G.carpa ark:- |"
    unwanted = "ark:/dev/null"
    lines = kaldi("nbest-to-linear", rescored, unwanted, unwanted, "ark,t:-", cwd=tmp_path)
    expected = [math.inf] * len(sentences)
    for key, cost in map(str.split, lines.splitlines()):
        expected[int(key)] = float(cost)
    assert (math.inf in expected) == (unknown_word is None)

    word_ids = {str(word): word for word in range(1, ABSENT + 1)}
    (tmp_path / "G.carpa.gz").write_bytes(gzip.compress((tmp_path / "G.carpa").read_bytes()))
    for model in (
        ArpaTable(tmp_path / "lm.arpa", word_ids, unknown_word),
        ConstArpa(tmp_path / "G.carpa"),
        ConstArpa(tmp_path / "G.carpa.gz"),
    ):
        costs = [sentence_cost(model, words) for words in sentences]
        assert costs == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lm", ARPA.encode()),
        ("lm.gz", gzip.compress(ARPA.encode(), mtime=0)),
        ("lm", ARPA.replace("\n", " \r\n").replace(" ", " \t").rstrip().encode()),
        ("lm", ARPA.replace("\n", "\r").encode()),
        ("lm", ARPA.removeprefix("a comment\n").encode("utf-8-sig")),
        ("lm", ARPA.encode("utf-16")),
        ("lm", ARPA.replace("-0.5", "-5E-1").replace("-0.7", "-.07e+1").encode()),
        ("lm", ARPA.replace("-99", "-Inf").replace("TOOT", "TOOT +0.").encode()),
        ("lm", ARPA.replace(" A", "\N{NO-BREAK SPACE}A").encode()),
        ("lm", ARPA.replace(" TWO", "\fTWO").replace("TOOT", "TOOT\x1a").encode()),
        ("lm", ARPA.replace("-0.8", "\ufeff-0.8").encode()),
    ],
    ids=[
        "plain",
        "gzip",
        "spaces",
        "returns",
        "mark",
        "utf-16",
        "exponents",
        "infinity",
        "no-break spaces",
        "control characters",
        "joined files",
    ],
)
def test_an_arpa_file_in_any_form(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    model = ArpaTable(tmp_path / name, WORDS, None)
    assert log10_probabilities(model) == pytest.approx(LOG10_PROBABILITIES)


def test_decomposed_accents_match_composed_ones(tmp_path):
    (tmp_path / "lm").write_text(ARPA.replace("TOOT", unicodedata.normalize("NFD", "TÔT")))
    assert ArpaTable(tmp_path / "lm", WORDS | {"TÔT": 7}, None).has_word(7)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-0.3 TWO </s>", "-0.3 A TWO", r"lm:15: this section has 'A TWO' twice"),
        ("-0.5 A -0.1", "-0.5 B -0.1", r"lm:17: the model lacks the 1-gram"),
        ("-0.7 </s>", "-0.7 B", r"lm: the language model needs the unigrams <s> and </s>"),
    ],
)
def test_a_model_that_is_no_tree_of_ngrams_is_refused(old, new, message, tmp_path):
    (tmp_path / "lm").write_text(ARPA.replace(old, new))
    with pytest.raises(InputError, match=message):
        ArpaTable(tmp_path / "lm", WORDS, None)


def test_a_cut_arpa_file_is_refused(tmp_path):
    for name, content in (("lm", ARPA.rstrip().encode()), ("lm.gz", gzip.compress(ARPA.encode()))):
        for length in range(len(content)):
            (tmp_path / name).write_bytes(content[:length])
            with pytest.raises(InputError, match=f"^{tmp_path / name}"):
                ArpaTable(tmp_path / name, WORDS, None)


def test_a_cut_or_damaged_carpa_gives_no_other_error(kaldi, tmp_path):
    write_random_model(tmp_path, 3, kaldi, UNKNOWN)
    content = (tmp_path / "G.carpa").read_bytes()
    path = tmp_path / "damaged"
    for length in [*range(2, 90), *range(90, len(content), 37), len(content) - 1]:
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=f"^{path}"):
            ConstArpa(path)

    random = np.random.default_rng(0)
    places = set()
    for position in range(2, len(content), 7):
        path.write_bytes(content[:position] + random.bytes(4) + content[position + 4 :])
        try:
            assert sentence_cost(ConstArpa(path), random.integers(1, 9, 30).tolist()) > -math.inf
        except InputError as error:
            places.add(error.where)
    assert places == {str(path)}


def test_a_far_node_is_found_through_the_overflow_table(tmp_path):
    """Kaldi writes one only in a file of over 4 GB, so this file is put together here."""

    def integer(value):
        return struct.pack("<bi", 4, value)

    start = struct.pack("<ffiii", -99, -1, 1, 2, -3)  # Its child is the second far node.
    end = struct.pack("<ffi", -2, 0, 0)
    bigram = struct.pack("<ffi", -0.25, -0.5, 0)
    pieces = [
        b"\0B<ConstArpaLm> <LmInfo> " + b"".join(map(integer, (1, 2, -1, 3))) + b"</LmInfo> ",
        b"<LmStates> " + struct.pack("<bq", 8, 11) + start + end + bigram + b"</LmStates> ",
        b"<LmUnigram> " + integer(3) + struct.pack("<3q", 0, 1, 6) + b"</LmUnigram> ",
        b"<LmOverflow> " + integer(2) + struct.pack("<2q", 0, 9) + b"</LmOverflow> </ConstArpaLm> ",
    ]
    (tmp_path / "G.carpa").write_bytes(b"".join(pieces))
    assert sentence_cost(ConstArpa(tmp_path / "G.carpa"), []) == 0.25


def test_a_grammar_with_a_negative_cycle_is_refused(tmp_path):
    write_fst(tmp_path / "G.fst", Fst.from_arcs([(0, 1, 5, 0, -1), (1, 0, 5, 0, 0.5)], {0: 0}))
    with pytest.raises(InputError, match="cycle of epsilon arcs"):
        GrammarScorer(tmp_path / "G.fst")
