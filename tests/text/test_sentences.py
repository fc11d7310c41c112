"""Telling plain sentences from transcripts with ids."""

import pytest

from nnetbuild.errors import InputError
from nnetbuild.lm.arpa import arpa_words
from nnetbuild.text.sentences import read_sentences
from tests.support.commands import run_ok


@pytest.mark.parametrize(
    ("text", "has_ids"),
    [
        ("the cat sat\nthe dog ran\n", False),
        ("hello world\n\ngood morning\n", False),
        ("yes\nno\n", False),
        ("1 2 3\n2 3 1\n3 1\n", False),
        ("u1 the cat\nu2 the dog\n", True),
        ("ann-an-b the cat\nbo_x the dog\n", True),
        ("a THE CAT\nb THE DOG\n", True),
    ],
)
def test_the_text_shows_whether_it_has_ids(text, has_ids, tmp_path):
    (tmp_path / "a.txt").write_text(text)
    expected = [line.split()[has_ids:] for line in text.splitlines() if line]
    assert read_sentences(tmp_path / "a.txt") == expected


def test_a_repeated_id_is_still_a_mistake(tmp_path):
    (tmp_path / "a.txt").write_text("u1 a\nu2 b\nu1 c\n")
    with pytest.raises(InputError, match=":3: 'u1' is repeated"):
        read_sentences(tmp_path / "a.txt")


def test_lm_says_what_it_guessed_and_can_be_told(tmp_path):
    (tmp_path / "a.txt").write_text("hello world\ngood morning\n")
    command = "lm", tmp_path / "a.txt", tmp_path / "lm"
    assert "is taken for a word" in run_ok(*command).err
    assert arpa_words(tmp_path / "lm") == {"hello", "world", "good", "morning"}
    run_ok(*command, "--ids")
    assert arpa_words(tmp_path / "lm") == {"world", "morning"}
