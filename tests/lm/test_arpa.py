"""Reading and checking ARPA files, line by line and in compiled code."""

import subprocess
import sys

import pytest

from nnetbuild.errors import InputError
from nnetbuild.graph.grammar import strict_lines
from nnetbuild.lm.arpa import arpa_words
from nnetbuild.lm.arpa_table import ArpaTable
from tests.support.language import ARPA


def read_table(path):
    return ArpaTable(path, {"A": 1, "TO": 2, "TOOT": 3, "TWO": 4}, None)


def test_a_loose_model_is_made_strict(tmp_path):
    loose = ARPA.replace("-99", "-Inf").replace("2=3", " 2 = 3").replace("A TWO", "A  TWO -1")
    (tmp_path / "lm").write_text(loose)
    unigrams = set()
    lines = list(strict_lines(tmp_path / "lm", unigrams))
    assert lines[:3] == ["\\data\\", "ngram 1=7", "ngram 2=3"]
    assert {"-99.0\t<s>\t-0.5", "-0.9\tTOOT", "-0.1\tA TWO"} < set(lines)
    assert unigrams == {"<s>", "</s>", "TO", "TWO", "TOOT", "A", "ABSENT"}
    assert arpa_words(tmp_path / "lm") == {"TO", "TWO", "TOOT", "A", "ABSENT"}


@pytest.mark.parametrize("read", [arpa_words, read_table])
@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("\\data\\", "", "lm: this is not an ARPA model"),
        ("ngram 1=7", "ngram", "lm:3: expected 'ngram 1=COUNT'"),
        ("ngram 1=7\nngram 2=3", "", "lm:5: expected 'ngram 1=COUNT'"),
        ("ngram 2=3", "ngram 2=2", "lm:15: there are 3 2-grams, but the header says 2"),
        ("-0.9 TOOT", "-0.9", "lm:11: expected a log probability, 1 words"),
        ("-0.1 A TWO", "-0.1 A", "lm:17: expected a log probability, 2 words"),
        ("-0.1 A TWO", "-0.1 A TWO -1 -1", "lm:17: expected a log probability, 2 words"),
        ("-0.9 TOOT", "-0.9 #0", "lm:11: '#0' is reserved"),
        ("-0.1 A TWO", "-0.1 A <eps>", "lm:17: '<eps>' is reserved"),
        ("-0.6 TO -0.2", "-0.6 TO -1e31", "lm:9: .*out of range"),
        ("-0.9", "-1e99", "lm:11: .*out of range"),
        *(
            ("-0.9", number, "lm:11: a log probability must be a number")
            for number in ("nan", "inf", "-", "-1e", "-0,9", "-1e999999", "-1.2.3")
        ),
        ("TOOT", "TÔT", "lm:11: this is not UTF-8 text"),
        ("TOOT", "T\0T", "lm:11: this is not text"),
        ("\\2-grams:", "\\3-grams:", r"lm:15: expected \\2-grams:"),
        ("\\end\\", "\\3-grams:", r"lm:19: expected \\end\\"),
        ("\\end\\", "", "lm: the model is truncated"),
    ],
)
def test_a_mistake_is_located(read, right, wrong, message, tmp_path, monkeypatch):
    monkeypatch.setattr("nnetbuild.io.text._BLOCK_CHARACTERS", 30)
    (tmp_path / "lm").write_text(ARPA.replace(right, wrong), encoding="latin-1")
    with pytest.raises(InputError, match=message):
        read(tmp_path / "lm")


def test_making_a_grammar_does_not_wait_for_the_compiler():
    code = "import sys, nnetbuild.graph.grammar; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_count_that_is_too_high_is_a_warning(tmp_path, caplog):
    (tmp_path / "lm").write_text(ARPA.replace("ngram 2=3", "ngram 2=5"))
    assert "TOOT" in arpa_words(tmp_path / "lm")
    assert "lm:15: there are 3 2-grams, but the header says 5" in caplog.text


@pytest.mark.parametrize("word", ["10\xa0000", "\u3000", "A\u202f!", "A\x85"])
@pytest.mark.parametrize("line", ["-0.9 {}", "-0.9\t{}\t-0.1"])
def test_an_odd_space_is_part_of_its_word(word, line, tmp_path):
    (tmp_path / "lm").write_text(ARPA.replace("-0.9 TOOT", line.format(word)))
    assert arpa_words(tmp_path / "lm") == {"TO", "TWO", "A", "ABSENT", word}
    assert ArpaTable(tmp_path / "lm", {"A": 1, word: 2}, None).has_word(2)
