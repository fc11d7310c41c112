"""Writing and reading a lang directory."""

import pickle
import re
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.data.corpus import read_transcripts
from nnetbuild.graph.lang import Lang, phones_differ
from nnetbuild.graph.lexicon import disambiguated, with_positions
from nnetbuild.text.lexicon import Pronunciation, read_lexicon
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


def an4_lexicon(an4, path, words=None):
    """Write the lexicon of Kaldi's lang directory, or some words of it."""
    rows = map(str.split, (an4 / "lang/phones/align_lexicon.txt").read_text().splitlines())
    path.write_text(
        "".join(
            f"{word} {' '.join(phone[:-2] for phone in phones)}\n"
            for word, _, *phones in rows
            if word != "<eps>" and (words is None or word in words)
        )
    )
    return path


def test_the_phones_folder_is_kaldis(an4, tmp_path):
    lexicon = an4_lexicon(an4, tmp_path / "lexicon.txt")
    run_ok("lang", "--lexicon", lexicon, "--dir", tmp_path, "--oov=<UNK>")
    for kaldis in (an4 / "lang/phones").iterdir():
        ours, theirs = (
            sorted(map(str.split, path.read_text().splitlines()))
            for path in (tmp_path / "phones" / kaldis.name, kaldis)
        )
        if kaldis.stem == "disambig":  # Kaldi has one more, for silence.
            assert theirs[0][0].startswith(ours[0][0])
        else:
            assert ours == theirs, kaldis.name


@pytest.mark.parametrize("has_positions", [True, False])
def test_a_smaller_lexicon_works_with_a_trained_model(has_positions, an4, tmp_path):
    said = read_transcripts(an4 / "test_hires/text")
    keys = ["fcaw-an406-b", "fcaw-an407-b"]
    lexicon = an4_lexicon(an4, tmp_path / "lexicon.txt", {*said[keys[0]], *said[keys[1]]})
    table = an4 / "lang/phones.txt"
    if not has_positions:  # The same model, as if each variant were a phone in its own right.
        entries = map(with_positions, read_lexicon(lexicon))
        lines = [f"{word} {' '.join(phones).replace('_', '-')}\n" for word, phones, _ in entries]
        lexicon.write_text("".join(lines))
        table = tmp_path / "plain.txt"
        table.write_text((an4 / "lang/phones.txt").read_text().replace("_", "-"))
    data, lang, graph = tmp_path / "data", tmp_path / "lang", tmp_path / "graph"
    data.mkdir()
    features = dict(map(str.split, (an4 / "test_hires/feats.scp").read_text().splitlines()))
    (data / "feats.scp").write_text("".join(f"{key} {an4}/{features[key]}\n" for key in keys))
    (data / "text").write_text("".join(f"{key} {' '.join(said[key])}\n" for key in keys))
    run_ok("lm", data / "text", tmp_path / "lm.arpa")
    make_lang = "lang", "--lexicon", lexicon, "--lm", tmp_path / "lm.arpa", "--dir", lang
    make_graph = "graph", "--model", an4 / "chain", "--lang", lang, "--dir", graph

    run_ok(*make_lang)
    assert "--phone-symbol-table" in refused(*make_graph)
    run_ok(*make_lang, "--phone-symbol-table", table)
    assert not phones_differ(table, lang / "phones.txt")
    assert (lang / "phones/word_boundary.int").exists() == has_positions
    run_ok(*make_graph)
    run_ok("decode", "--model", an4 / "chain", "--graph", graph, "--data", data, "--dir", tmp_path)
    assert read_transcripts(tmp_path / "text") == {key: said[key] for key in keys}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("<eps> 0\nsil 1\nT 2\n", "no phone 'SIL' for silence; name one, such as 'sil'"),
        ("<eps> 0\nSIL 1\nT 2\nUW 3\nAH 4\n", "the word 'A' needs the phone 'EY'"),
    ],
)
def test_a_phone_table_must_cover_the_lexicon(table, message, tmp_path):
    (tmp_path / "phones.txt").write_text(table)
    assert message in refused(
        *lang_command(tmp_path), f"--phone-symbol-table={tmp_path}/phones.txt"
    )
    assert not (tmp_path / "lang").exists()


@given(st.lists(st.lists(st.sampled_from(["SIL", "a", "b"]), min_size=1, max_size=3), max_size=6))
def test_disambiguated_words_and_pauses_are_told_apart_by_their_phones(spellings):
    lexicon = [Pronunciation(str(n), tuple(phones)) for n, phones in enumerate([["a"], *spellings])]
    marked = disambiguated(lexicon, "SIL")
    words_by_phones = {}
    for length in (0, 1, 2):
        for entries in product(marked, repeat=length):
            for first_pause, *pauses in product([(), ("SIL",)], repeat=length + 1):
                parts = (entry.phones + pause for entry, pause in zip(entries, pauses, strict=True))
                phones = sum(parts, first_pause)
                assert words_by_phones.setdefault(phones, entries) == entries
