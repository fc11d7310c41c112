"""What is recovered from Kaldi's own graphs of AN4, and words that are added to it."""

import shutil

import numpy as np
import pytest

from nnetbuild.errors import InputError
from nnetbuild.graph.lang import Lang
from nnetbuild.hmm.context import windows_of
from nnetbuild.io.text import read_symbols
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.model_dir.graph_recovery import recover
from nnetbuild.text.lexicon import Pronunciation

NAMES, BOUNDARIES = "phones.txt", "phones/word_boundary.int"


def recovered_from(root):
    directory = ModelDirectory.find(root)
    return recover(directory, GraphDirectory(directory.files.graph), directory.read_transitions())


def bare_copy(an4, folder, model="chain", lang_files=()):
    """A model with its graph, and only these files of its lang directory."""
    (folder / "graph/phones").mkdir(parents=True)
    for name in ("final.mdl", "graph/HCLG.fst", "graph/words.txt"):
        shutil.copyfile(an4 / model / name, folder / name)
    for name in lang_files:
        shutil.copyfile(an4 / "lang" / name, folder / "graph" / name)
    return folder


def assert_recovered(recovered, an4, model):
    lang = Lang(an4 / "lang")
    truth = lang.pronunciations()
    assert len(recovered.pronunciations) >= 99
    for word, ways in recovered.pronunciations.items():
        assert ways == sorted(map(tuple, truth[lang.words[word]]))
    assert [recovered.silence] == lang.silence

    directory = ModelDirectory.find(an4 / model)
    hmms = directory.read_hmms(directory.read_transitions())
    assert recovered.hmms.tree.width == hmms.tree.width
    ways = [way for ways in recovered.pronunciations.values() for way in ways]
    ways += [(*way, recovered.silence) for way in ways]
    chosen = np.random.default_rng(0).integers(len(ways), size=3000)
    phones = [phone for choice in chosen for phone in ways[choice]]
    for window in set(windows_of(phones, hmms.tree.width, hmms.tree.centre)):
        assert recovered.hmms.first_ids(window) == hmms.first_ids(window)


@pytest.mark.parametrize("model", ["chain", "tri"])
def test_kaldis_graph_gives_back_its_lexicon_and_tree(model, an4, tmp_path):
    assert_recovered(recovered_from(bare_copy(an4, tmp_path, model)), an4, model)


def test_another_models_graph_is_refused(an4, tmp_path):
    bare_copy(an4, tmp_path)
    shutil.copyfile(an4 / "tri/graph/HCLG.fst", tmp_path / "graph/HCLG.fst")
    with pytest.raises(InputError, match=r"HCLG\.fst"):
        recovered_from(tmp_path)


@pytest.mark.parametrize(
    ("lang_files", "fields"),
    [
        ([NAMES], "T UW T"),
        ([NAMES, BOUNDARIES], "T_B UW_I T_E"),
        ([NAMES], "t uw1 t"),
        ([BOUNDARIES], "110 118 110"),
        ([], "110 118 110"),
    ],
)
def test_a_new_word_gets_the_phones_for_its_positions(lang_files, fields, an4, tmp_path):
    recovered = recovered_from(bare_copy(an4, tmp_path, lang_files=lang_files))
    added = recovered.with_words([Pronunciation("TOOT", tuple(fields.split()))])
    ids = read_symbols(an4 / "lang/phones.txt")
    assert added.pronunciations["TOOT"] == [(ids["T_B"], ids["UW_I"], ids["T_E"])]
    assert "TOOT" not in recovered.pronunciations


@pytest.mark.parametrize("lang_files", [[NAMES], [BOUNDARIES], []])
def test_a_new_word_can_sound_like_others_or_be_guessed(lang_files, an4, tmp_path):
    recovered = recovered_from(bare_copy(an4, tmp_path, lang_files=lang_files))
    entries = [Pronunciation("GOTO", ("GO", "TWO")), Pronunciation("GO", ("NO",))]
    added = recovered.with_words([*entries, *recovered.guessed(["NINE", "FINE"])]).pronunciations
    ids = read_symbols(an4 / "lang/phones.txt")
    assert added["GOTO"] == [(ids["G_B"], ids["OW_I"], ids["T_I"], ids["UW_E"])]
    assert added["GO"] == [(ids["G_B"], ids["OW_E"]), (ids["N_B"], ids["OW_E"])]
    assert added["FINE"] == [(ids["F_B"], ids["AY_I"], ids["N_E"])]


@pytest.mark.parametrize(
    ("lang_files", "message"),
    [([NAMES], "the phone 'ZH', which the model lacks.* AA, AE"), ([], r"no phones\.txt")],
)
def test_a_phone_that_the_model_lacks_is_refused(lang_files, message, an4, tmp_path):
    recovered = recovered_from(bare_copy(an4, tmp_path, lang_files=lang_files))
    with pytest.raises(InputError, match=f"'BEIGE' .*{message}"):
        recovered.with_words([Pronunciation("BEIGE", ("B", "EY", "ZH"))])
