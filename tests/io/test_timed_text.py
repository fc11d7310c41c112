"""Writing words with their times."""

import html
import re

from hypothesis import example, given
from hypothesis import strategies as st

from nnetbuild.io.timed_text import Word, subtitle_lines


@given(st.text("<>&{}\\-#;:ilt1", min_size=1))
@example("<unk>")
@example("&lt;")
@example("{\\an8}")
def test_a_word_is_never_markup_in_a_subtitle(word):
    text = list(subtitle_lines([[Word(word, 0, 1)]]))[2]
    assert html.unescape(text) == word
    assert not re.search(r"[<>]|\{\\", text)


def test_plain_words_stay_as_they_are():
    assert list(subtitle_lines([[Word("AT&T's", 0, 1)]]))[2] == "AT&T's"
