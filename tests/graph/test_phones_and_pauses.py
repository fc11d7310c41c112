"""A lang directory's noise phone, shared stress, and estimated probabilities."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.graph.lang import Lang
from nnetbuild.graph.lang_making import prepare_lang
from nnetbuild.graph.pronunciation_counts import PronunciationCounts
from nnetbuild.graph.settings import LangSettings
from nnetbuild.io.text import read_symbols
from nnetbuild.text.lexicon import Pronunciation
from tests.support.commands import refused, run_ok
from tests.support.language import lang_command

STRESSED = "A AH0\nA EY1\nTO T UW1\nTO T AH0\nUP AH1 P\n"


def named(rows, lang):
    names = {number: name for name, number in read_symbols(lang.phones_file).items()}
    return [{names[phone] for phone in row} for row in rows]


def variants(*phones):
    return {f"{phone}_{position}" for phone in phones for position in "BEIS"}


def test_stress_shares_a_root_and_noise_counts_as_silence(tmp_path):
    options = ("--share-stress=true", "--oov=<UNK>", "--oov-phone=SPN")
    run_ok(*lang_command(tmp_path, STRESSED), *options)
    lang = Lang(tmp_path / "lang")
    roots = named(lang.phone_sets(), lang)
    assert roots[:3] == [
        {"SIL"} | variants("SIL"),
        {"SPN"} | variants("SPN"),
        variants("AH0", "AH1"),
    ]
    questions = named(lang.extra_questions(), lang)
    assert variants("AH1", "EY1", "UW1") in questions
    assert {"SIL_S", "SPN_S"} in questions
    assert named(lang.pronunciations()[lang.encode(["UNHEARD"])[0]], lang) == [{"SPN_S"}]
    noise, silence = (read_symbols(lang.phones_file)[name] for name in ("SPN_S", "SIL"))
    assert lang.topology[noise] == lang.topology[silence]


def test_a_noise_phone_that_would_go_unused_is_refused(tmp_path):
    assert "oov_phone needs oov" in refused(*lang_command(tmp_path), "--oov-phone=SPN")
    assert "does not apply" in refused(*lang_command(tmp_path), "--oov=TO", "--oov-phone=SPN")


def cost_of(phones, words, lang):
    """Return the cost of the one path of L that has these phones and words."""
    graph = lang.pronounce(words).arrays()
    ids = read_symbols(lang.phones_file)

    def costs(state, rest):
        if not rest:
            yield float(graph.final_costs[state])
        for arc in graph.arcs[graph.first_arc[state] : graph.first_arc[state + 1]]:
            if not arc["input"] or (rest and arc["input"] == ids[rest[0]]):
                later = costs(arc["target"], rest[1:] if arc["input"] else rest)
                yield from (arc["cost"] + cost for cost in later)

    return min(costs(graph.start, phones.split()))


def test_the_lexicon_weighs_pronunciations_and_pauses_by_their_counts(tmp_path):
    counts = PronunciationCounts()
    for _ in range(7):
        counts.add("TO", ["T", "AH0"], has_pause_after=False)
    counts.add("TO", ["T", "UW1"], has_pause_after=True)
    (tmp_path / "lexicon.txt").write_text(STRESSED)
    prepare_lang(tmp_path / "lexicon.txt", None, tmp_path / "lang", LangSettings(), counts)
    lang = Lang(tmp_path / "lang")

    overall = 2 / 10
    expected = {
        "T_B AH0_E": 1 - 2 * overall / 9,
        "T_B UW1_E SIL": 2 / 8 * (1 + 2 * overall) / 3,
    }
    for phones, probability in expected.items():
        assert math.exp(-cost_of(phones, ["TO"], lang)) == pytest.approx(probability / 2, 1e-5)
    assert math.exp(-cost_of("EY1_S SIL", ["A"], lang)) == pytest.approx(overall / 2, 1e-5)


@given(st.lists(st.tuples(st.sampled_from("AB"), st.sampled_from("xy"), st.booleans())))
def test_estimates_rule_nothing_out(uses):
    counts = PronunciationCounts()
    for word, phone, has_pause in uses:
        counts.add(word, [phone], has_pause_after=has_pause)
    lexicon = [Pronunciation(word, (phone,)) for word in "AB" for phone in "xy"]
    weights = [entry.probability for entry in counts.weighted(lexicon)]
    assert min(weights) > 0
    assert max(weights[:2]) == max(weights[2:]) == 1
    assert all(0 < pause < 1 for pause in counts.pause_probabilities(lexicon))
