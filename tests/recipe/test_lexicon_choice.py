"""Recipes whose lexicon lacks words, or that have none."""

import pytest

from nnetbuild.graph.lang import Lang
from nnetbuild.text.lexicon import read_lexicon
from tests.support.commands import refused, run_ok, stages_in
from tests.support.files import copy_part
from tests.support.paths import DEMO


@pytest.fixture
def data(tmp_path):
    folder = copy_part(DEMO / "corpus/test", tmp_path / "data", slice(1))
    say(folder, "NINE TINE B4")
    return folder


def say(data, words):
    (data / "text").write_text(f"{(data / 'text').read_text().split()[0]} {words}\n")


def until_lang(data, *settings):
    settings = [f"data.train={data}", "perturb.speeds=1", *settings]
    flags = [f"--dir={data.parent}/work", "--stop-stage=lang", *(f"--set={s}" for s in settings)]
    return "run", DEMO / "recipe.yaml", *flags


def phones_in(data):
    return {word: phones for word, phones, _ in read_lexicon(data.parent / "work/lang/lexicon.txt")}


def test_missing_training_words_are_learned(data):
    command = until_lang(data, "learn_pronunciations=true")
    assert "1 training words cannot be pronounced: B4" in run_ok(*command).err
    assert phones_in(data)["TINE"] == ("T", *phones_in(data)["NINE"][1:])
    assert stages_in(run_ok(*command).err) == []
    say(data, "FINE")
    assert "lang" in stages_in(run_ok(*command).err)
    assert Lang(data.parent / "work/lang").words.keys() & {"FINE", "TINE"} == {"FINE"}


def test_without_a_lexicon_the_units_are_the_letters_that_were_heard(data):
    say(data, "TONE TINE")
    run_ok(*until_lang(data, "data.lexicon=null"))
    assert phones_in(data) == {word: (*word.lower(),) for word in ("NINE", "ONE", "TINE", "TONE")}
    refused(*until_lang(data, "data.lexicon=null", "learn_pronunciations=true"))


def test_ctc_needs_no_lexicon(data):
    (data.parent / "ctc.yaml").write_text(
        f"net: {DEMO}/net.config\ntrain: {{objective: ctc}}\n"
        f"data: {{train: data, test: data, lm: {DEMO}/corpus/lm.arpa}}\n"
    )
    run_ok("run", data.parent / "ctc.yaml", f"--dir={data.parent}/work", "--stop-stage=lang")
    assert {"B4", "ZERO"} <= Lang(data.parent / "work/lang").words.keys()
