"""Aligning and scoring transcripts as people write them, with Kaldi's models of AN4."""

import json
import shutil
from dataclasses import replace

import pytest

from nnetbuild.data.corpus import read_corpus
from nnetbuild.data.formats.selection import write_selection
from nnetbuild.text.rules import TextRules
from tests.support.commands import refused, run_ok

UTTERANCE = "mdms2-cen8-b"
CLEAN, PROSE = "MARCH SEVEN NINETEEN SIXTY SEVEN", "March 7, 1967."


def saying(text, an4, folder):
    """Return one utterance of AN4 as a corpus, with another transcript."""
    corpus = read_corpus(an4 / "test_hires")
    [utterance] = (item for item in corpus.utterances if item.id == UTTERANCE)
    write_selection(folder, corpus.path, [replace(utterance, words=tuple(text.split()))])
    return folder


def test_align_normalizes_and_pronounces(an4, tmp_path):
    def aligned(text, *flags):
        data = saying(text, an4, tmp_path / "data")
        model = f"--model={an4}/chain/final.mdl", f"--lang={an4}/lang"
        run_ok("align", *model, f"--data={data}", f"--dir={tmp_path}/out", "--ctm", *flags)
        return [(tmp_path / "out" / name).read_text() for name in ("words.ctm", "phones.ctm")]

    words, phones = aligned(CLEAN)
    assert aligned(PROSE) == [words, phones]
    misspelled = CLEAN.replace("NINETEEN", "NINETÉEN")
    new_words, new_phones = aligned(misspelled)
    assert new_words == words.replace("NINETEEN", "NINETÉEN")
    assert new_phones.split()[4::5] == phones.split()[4::5]
    assert (tmp_path / "out/learned.txt").read_text() == "NINETÉEN 1 N AY N T IY N\n"
    assert aligned(misspelled, "--g2p=false")[1] != phones
    assert not (tmp_path / "out/learned.txt").exists()
    assert "," in aligned(PROSE, "--normalize=false")[0]


@pytest.fixture
def model(an4, tmp_path):
    folder = shutil.copytree(an4 / "chain", tmp_path / "model", copy_function=shutil.copyfile)
    TextRules(letter_case="upper").write(folder / "text_rules.json")
    return folder


def test_references_follow_the_models_stored_rules(model, an4, tmp_path):
    data = saying(f"{PROSE} [cough] <unk>", an4, tmp_path / "data")

    def errors(directory, *flags):
        files = f"--model={directory}/final.mdl", f"--graph={directory}/graph", f"--data={data}"
        run_ok("decode", *files, f"--dir={tmp_path}/out", *flags)
        return json.loads((tmp_path / "out/results.json").read_text())["errors"]

    assert errors(model) == errors(an4 / "chain", "--normalize") == 0
    assert errors(model, "--normalize=false") == errors(an4 / "chain") > 3
    texts = data / "text", tmp_path / "out/text"
    assert run_ok("score", *texts, "--model", model).out.startswith("%WER 0.00")
    assert run_ok("score", *texts, "--language=en").out.startswith("%WER 0.00")
    assert not run_ok("score", *texts).out.startswith("%WER 0.00")
    assert "does not apply" in refused("score", *texts, "--language=en", "--normalize=false")


def test_a_language_models_text_follows_them_too(model, tmp_path):
    (tmp_path / "notes").write_text("Go, 21st. [noise]\nGo!\n")
    run_ok("lm", tmp_path / "notes", tmp_path / "arpa", "--model", model, "--order=4")
    assert "GO TWENTY FIRST </s>" in (tmp_path / "arpa").read_text()
