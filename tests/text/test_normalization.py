"""Text as people write it, made to match a vocabulary."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.errors import InputError
from nnetbuild.io.text import words_of
from nnetbuild.text.normalization import Normalizer
from nnetbuild.text.rules import TextRules
from tests.support.paths import ROOT


def normalizer(vocabulary="", language=None):
    words = vocabulary.split()
    return Normalizer(TextRules.of(words, language), words)


@pytest.mark.parametrize(
    ("vocabulary", "written", "expected"),
    [
        ("HELLO WORLD <unk>", "“Hello,” world… Zorp!", "HELLO WORLD ZORP"),
        ("Polish polish the", "The Polish POLISH Zorp", "the Polish polish Zorp"),
        ("don't 'em dogs' no", "Don\u2019t, 'em. Dogs' 'no' Zorp's", "don't 'em dogs' no zorp's"),
        ("dont", "Don't Zorp's", "dont zorps"),
        ("l' homme", "L\u2019homme", "l' homme"),
        ("well-known well known x email", "Well-known x-well e-mail", "well-known x well email"),
        ("in in. u.s. mr.", "Logged in. The U.S., Mr. X", "logged in the u.s. mr. x"),
        ("a a. b b.", "a. b. zorp", "a. b. zorp"),
        ("4 3d four", "4 3D, 5", "4 3d five"),
        ("strasse fine", "STRAßE \ufb01ne", "strasse fine"),
        ("", "wait—what...and/or -- R&D #", "wait what and or r and d <unk>"),
        ("", "<s> [door slams], <UNK> (laughs) [-] <sil>", "[noise] <unk> [noise]"),
        ("A <UNK> <NOISE> [COUGH]", "[unk] [noise] {cough} [x]", "<UNK> <NOISE> [COUGH] <NOISE>"),
        ("", "He (the king) left. (A bell rings)", "he the king left [noise]"),
        ("", "<i>Ann&apos;s</i>&nbsp;&amp; Bo", "ann's and bo"),
        ("", "(2 seconds of silence)", ""),
        ("苹果 我们", "我们有苹果。OK", "我们 有 苹果 ok"),
        ("", "मेरे पास। Ёж", "मेरे पास ёж"),
    ],
)
def test_words_follow_the_vocabulary(vocabulary, written, expected):
    assert normalizer(vocabulary)(written.split()) == tuple(expected.split())


@pytest.mark.parametrize(
    ("language", "written", "expected"),
    [
        ("en", "1,234 (21st).", "one thousand two hundred thirty four twenty first"),
        ("en", "1984, 1990s", "nineteen eighty four nineteen nineties"),
        ("en", "$1 $3.50 £0.01", "one dollar three dollars fifty cents one penny"),
        ("en", "$1.5 million", "one point five million dollars"),
        ("en", "-2.05% 10-12", "minus two point zero five percent ten twelve"),
        ("en", "007 mp3 1.2.3 3:05", "zero zero seven mp three one two three three oh five"),
        (
            "de",
            "Am 3. Mai 1.000,50 €. Es waren 12.",
            "am dritte mai eintausend euro fünfzig es waren zwölf",
        ),
        (
            "fr",
            "1er 1re 1 200 $ 3,5 %",
            "premier première mille deux cents dollars trois virgule cinq pour cent",
        ),
        ("es-MX", "1.ª 2º", "primera segundo"),
        ("ru", "21 ₽, 5 $", "двадцать один рубль пять долларов"),
        ("tr", "IŞIK İki %5", "\u0131ş\u0131k iki yüzde beş"),
        ("hi", "२५", "पच्चीस"),
        ("zh", "25个", "二 十 五 个"),
        ("haw", "Aloha 12.", "aloha 12"),
    ],
)
def test_numbers_are_spelled_out(language, written, expected):
    assert normalizer("", language)(written.split()) == tuple(expected.split())


def test_each_change_can_be_listed():
    phrases = list(normalizer("a").phrases(["a", "5", "%,", "--"]))
    assert phrases == [("a", ("a",)), ("5 %,", ("five", "percent")), ("--", ())]
    assert [phrase.is_changed for phrase in phrases] == [False, True, True]


texts = st.text("aAbé中1205 ,.'-$%[]<>():\u2019\u0301", max_size=20) | st.text(max_size=10)
UNCASED = normalizer()


@given(texts)
def test_any_text_gives_words_that_need_no_more_changes(text):
    words = UNCASED(words_of(text))
    assert words_of(" ".join(words)) == list(words)
    assert UNCASED(words) == words


@given(texts.map(words_of))
def test_text_that_a_vocabulary_covers_is_left_alone(words):
    assert Normalizer(TextRules.of(words), words)(words) == tuple(words)


def test_stored_rules(tmp_path):
    rules = TextRules.read(ROOT / "tests/fixtures/text_rules_v1.json")
    assert rules == TextRules(language="pt_BR", letter_case="upper", apostrophes=False)
    rules.write(tmp_path / "rules")
    assert TextRules.read(tmp_path / "rules") == rules
    for damaged in ("[", "[]", '{"version": 2}', '{"version": 1, "letter_case": "title"}'):
        (tmp_path / "rules").write_text(damaged)
        with pytest.raises(InputError, match=r"rules(:1)?: "):
            TextRules.read(tmp_path / "rules")
    with pytest.raises(InputError, match="such as en"):
        TextRules.of([], "English")
