"""Recognising only a list of phrases."""

import pytest

from nnetbuild import Transcriber
from nnetbuild.errors import InputError
from tests.support.commands import run_ok
from tests.support.published import recordings_in

DATE = "JANUARY SEVENTH NINETEEN SIXTY SEVEN"
DATE_ID, DIGITS_ID, NAME_ID = "miry-cen8-b", "mjwl-cen7-b", "fvap-cen1-b"


@pytest.fixture(scope="module")
def audio(an4_test):
    return recordings_in(an4_test)


def said(words):
    return " ".join(word.word for word in words)


@pytest.mark.parametrize("kind", ["v2_lookahead", "v2_rescore"])
def test_phrases_are_recognised_and_the_rest_is_unknown(published, audio, kind):
    phrases = [
        DATE.capitalize() + ".",
        "JANUARY SEVENTH NINETEEN FIFTY",
        "EIGHT SIX TWO",
        "P [unk] L L",
    ]
    transcriber = Transcriber(getattr(published, kind), grammar=phrases)
    assert said(transcriber(audio[DATE_ID])) == DATE
    assert said(transcriber(audio[NAME_ID])) == "P [unk] L L"
    assert said(transcriber(audio["mjgm-cen2-b"])) == "[unk]"

    words = transcriber(audio[DIGITS_ID])
    assert said(words) == "EIGHT SIX TWO [unk]"
    plain = Transcriber(getattr(published, kind))(audio[DIGITS_ID])
    assert (words[-1].start, words[-1].end) == pytest.approx(
        (plain[3].start, plain[-1].end), abs=0.1
    )


def test_the_command_reads_a_file_as_people_save_it(published, audio, tmp_path):
    grammar = tmp_path / "phrases.txt"
    grammar.write_text(f"{DATE.lower()}\r\n\r\n[unk]\r\n", encoding="utf-8-sig")
    result = run_ok("transcribe", published.v2_lookahead, audio[DATE_ID], "--grammar", grammar)
    assert result.out.strip() == DATE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("YES\nNO THANKS\n", r"phrases\.txt:2: .*'THANKS'"),
        ("\n[unk]\n", r"phrases\.txt: there is no phrase"),
    ],
)
def test_a_mistaken_grammar_is_named(published, tmp_path, text, message):
    (tmp_path / "phrases.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        Transcriber(published.v2_lookahead, grammar=tmp_path / "phrases.txt")
