"""Reading and checking ARPA files."""

import pytest

from nnetbuild.errors import InputError
from nnetbuild.lm.arpa import ArpaReader
from tests.support.language import ARPA


def reader_of(text, folder):
    (folder / "lm.arpa").write_text(text)
    return ArpaReader(folder / "lm.arpa")


def test_a_loose_model_is_made_strict(tmp_path):
    loose = ARPA.replace("-99", "-Inf").replace("2=3", " 2 = 3").replace("A TWO", "A  TWO -1")
    reader = reader_of(loose, tmp_path)
    lines = list(reader.strict_lines())
    assert lines[:3] == ["\\data\\", "ngram 1=7", "ngram 2=3"]
    assert {"-99.0\t<s>\t-0.5", "-0.9\tTOOT", "-0.1\tA TWO"} < set(lines)
    assert reader.unigrams == {"<s>", "</s>", "TO", "TWO", "TOOT", "A", "ABSENT"}


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("ngram 1=7", "ngram", ":3: expected 'ngram 1=COUNT'"),
        ("-0.9 TOOT", "-0.9", ":11: expected a log probability, 1 words"),
        ("-0.9 TOOT", "-0.9 #0", ":11: .*is reserved"),
        ("-0.6 TO -0.2", "-0.6 TO -1e31", ":9: .*out of range"),
        ("\\2-grams:", "\\3-grams:", r":15: expected \\2-grams:"),
        ("\\end\\", "\\3-grams:", r":19: expected \\end\\"),
        ("\\end\\", "", "truncated"),
    ],
)
def test_mistakes(right, wrong, message, tmp_path):
    with pytest.raises(InputError, match=message):
        list(reader_of(ARPA.replace(right, wrong), tmp_path).strict_lines())
