"""Reading pronunciation lexicons."""

import pytest

from nnetbuild.errors import InputError
from nnetbuild.text.lexicon import Pronunciation, read_lexicon


def test_lexicon_forms(tmp_path):
    (tmp_path / "a").write_text(";;; CMUdict\nB(2)\tB  IY # note\n\nB B IY\ne\u0301 EY\n")
    assert read_lexicon(tmp_path / "a") == [
        Pronunciation("B", ("B", "IY")),
        Pronunciation("é", ("EY",)),
    ]
    (tmp_path / "b").write_text("B 0.5 B IY\nC 1.0 S IY\n")
    assert [entry.probability for entry in read_lexicon(tmp_path / "b")] == [0.5, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (";;; Only a comment\n", "has no words"),
        ("A AH\nB #1\n", ":2: .*is reserved"),
        ("A 0.5 AH\nB 0.0 B IY\n", ":2: .*cannot have probability 0.0"),
    ],
)
def test_mistakes(text, message, tmp_path):
    (tmp_path / "lexicon.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_lexicon(tmp_path / "lexicon.txt")
