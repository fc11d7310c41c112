"""Writing and reading a lang directory."""

import pickle
import re

import pytest

from nnetbuild.graph.lang import Lang
from tests.support.commands import refused, run_ok
from tests.support.language import ARPA, LEXICON, lang_command


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lexicon": LEXICON + "ODD\n"}, "lexicon.txt:6: .*no phones"),
        ({"lexicon": LEXICON.lower()}, "letter case"),
        ({"arpa": ARPA[:-20]}, "lm.arpa.*(truncated|expected)"),
        ({"arpa": ARPA.replace("-0.9", "-0,9")}, "lm.arpa:11: .*must be a number"),
        ({"arpa": ARPA.replace("2=3", "2=2")}, "lm.arpa:15: there are 3 2-grams"),
        ({"arpa": LEXICON}, "not an ARPA model"),
    ],
)
def test_mistakes(changes, message, tmp_path):
    assert re.search(message, refused(*lang_command(tmp_path, **changes)))
    assert not (tmp_path / "lang").exists()


def test_a_second_run_leaves_no_grammar_or_oov_of_the_first(tmp_path):
    folder = tmp_path / "lang"
    run_ok(*lang_command(tmp_path), "--oov=UNK")
    lang = Lang(folder)
    assert lang.encode(["ABSENT"]) == [lang.words["UNK"]]
    run_ok("lang", "--lexicon", tmp_path / "lexicon.txt", "--dir", folder)
    assert not any((folder / name).exists() for name in ("G.fst", "oov.txt", "oov.int"))


def test_a_lang_can_be_pickled_after_it_has_pronounced(tmp_path):
    (tmp_path / "lexicon.txt").write_text(LEXICON)
    run_ok("lang", "--lexicon", tmp_path / "lexicon.txt", "--dir", tmp_path)
    lang = Lang(tmp_path)
    expected = lang.pronounce(["A", "TWO"]).arrays().to_bytes()
    restored = pickle.loads(pickle.dumps(lang))
    assert restored.pronounce(["A", "TWO"]).arrays().to_bytes() == expected
