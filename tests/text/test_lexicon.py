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
        ("A 0.5 AH\nB 0 B IY\n", ":2: .*cannot have probability 0.0"),
        ("A AH\nB -0.7 B IY\n", ":2: .*cannot have probability -0.7"),
        ("A AH\nB B IY 0.5\n", ":2: '0.5' is no phone"),
        ("A AH\nB 0.5\n", ":2: .*has no phones"),
    ],
)
def test_mistakes(text, message, tmp_path):
    (tmp_path / "lexicon.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_lexicon(tmp_path / "lexicon.txt")


CLEAN = "cat{0}k a t\ndog{0}d o g\ntag{0}t a g\n"


@pytest.mark.parametrize("gap", [" ", "\t"])
@pytest.mark.parametrize(
    ("line", "word", "probability"),
    [
        ("god\t0.99\t0.12\t1.31\t0.87\tg o d", "god", 0.99),
        ("god 1 0 1 1 g o d", "god", 1),
        ("god 0.5 0.1 g o d", "god", 0.5),
        ("god 1 g o d", "god", 1),
        ("god 5e-1\tg o d", "god", 0.5),
        ("god 0,5 g o d", "god", 0.5),
        ("god [GOD] g o d", "god", 1),
        ("god\t[]\t0.5\tg o d", "god", 0.5),
        ("god [my god] g o d", "god", 1),
        ("god (2) g o d", "god", 1),
        ("god (2)\tg o d", "god", 1),
        ("god\t(2) g o d", "god", 1),
        ("god\xa0g o d", "god", 1),
        ("god\xa0g\xa0o\xa0d", "god", 1),
        ("god g o d\t# A comment", "god", 1),
        ("my god\tg o d", "my_god", 1),
        ("my god (2)\t0.5\tg o d", "my_god", 0.5),
        ("my\xa0god g o d", "my\xa0god", 1),
        ("#\tg o d", "#", 1),
        ("# g o d # The key", "#", 1),
        ("# 0.5 g o d", "#", 0.5),
        ("#god g o d", "#god", 1),
    ],
)
def test_only_phones_become_phones(line, word, probability, gap, tmp_path):
    (tmp_path / "clean").write_text(CLEAN.format(" "))
    (tmp_path / "a").write_text(f"# A lexicon of a few words\n#\n{CLEAN.format(gap)}{line}\n")
    added = Pronunciation(word, ("g", "o", "d"), probability)
    assert read_lexicon(tmp_path / "a") == sorted([*read_lexicon(tmp_path / "clean"), added])


@pytest.mark.parametrize(
    ("text", "phones"),
    [
        ("a 1 2 3 4 5\nb 2 1\n", "1 2 3 4 5"),
        ("a 0.5 1 2 3 4\nb 1 2 1\n", "1 2 3 4"),
        ("a 1 x\nb x 1\n", "1 x"),
        ("a 0 x\nb y\n", "0 x"),
        ("a 1.0 3 T\nb 1.0 T\n", "3 T"),
        ("a [noise]\n", "[noise]"),
        ("a x\ty\nb x y\n", "x y"),
        ("a\xa0h x\nb\xa0y x\n", "h x"),
        ("a B\tv B\nb\tB\n", "v B"),
    ],
)
def test_phones_may_look_like_other_fields(text, phones, tmp_path):
    (tmp_path / "a").write_text(text)
    assert read_lexicon(tmp_path / "a")[0].phones == tuple(phones.split())


def test_a_guess_is_reported(tmp_path, caplog):
    (tmp_path / "a").write_text(CLEAN.format("\t") + "my cat\tk a t\n# sh a t\n")
    read_lexicon(tmp_path / "a")
    assert "a:4: 'my cat' has a space" in caplog.text
    assert "a:5: this is read as a comment" in caplog.text
