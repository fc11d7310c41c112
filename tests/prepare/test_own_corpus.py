"""Checking a corpus, estimating its language model, and writing a recipe for it."""

import json
import re
import shutil

import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import read_corpus
from nnetbuild.graph.settings import LangSettings
from nnetbuild.lm.estimation import arpa_lines
from nnetbuild.recipe.settings import read_recipe
from nnetbuild.text.lexicon import read_lexicon
from tests.support.commands import refused, run_ok
from tests.support.paths import DEMO

CORPUS = DEMO / "corpus"


@given(
    st.lists(st.lists(st.sampled_from("abc"), max_size=5), min_size=1, max_size=8),
    st.integers(1, 4),
)
def test_the_language_model_sums_to_one_after_any_history(sentences, order):
    rows = [line.split("\t") for line in arpa_lines(sentences, order, "abcd") if "\t" in line]
    table = {tuple(row[1].split()): [10 ** float(n) for n in (row[0], *row[2:], 0)] for row in rows}

    def probability(ngram):
        if ngram in table:
            return table[ngram][0]
        return table.get(ngram[:-1], [1, 1])[1] * probability(ngram[1:])

    for history in [(), ("d", "a"), *table]:
        total = sum(probability((*history, word)) for word in [*"abcd", "</s>"])
        assert total == pytest.approx(1, abs=1e-4)


def prepare(train, test, work):
    lexicon = CORPUS / "lexicon.txt"
    return "prepare", f"--train={train}", f"--test={test}", f"--lexicon={lexicon}", f"--dir={work}"


@pytest.fixture(scope="module")
def one_speaker(tmp_path_factory):
    """A data directory with one of the demo's test speakers, which is quick to read."""
    folder = tmp_path_factory.mktemp("one_speaker")
    shutil.copy(CORPUS / "test/synth_john.opus", folder)
    for table in ("wav.scp", "segments", "text", "utt2spk"):
        lines = (CORPUS / "test" / table).read_text().splitlines(keepends=True)
        (folder / table).write_text("".join(line for line in lines if "synth_john" in line))
    return folder


def test_all_problems_are_reported_together(one_speaker, tmp_path):
    data = shutil.copytree(CORPUS / "test", tmp_path / "data")
    (data / "synth_zac.opus").unlink()
    first, second, *rest = (data / "text").read_text().splitlines()
    (data / "text").write_text("\n".join([f"{first} ZEBRA", second.split()[0], *rest, rest[0]]))
    message = refused(*prepare(data, one_speaker, tmp_path / "work"))
    for part in ("text:97:", "repeated from line 3", "synth_zac.opus", "ZEBRA", "an empty"):
        assert part in message
    assert len((tmp_path / "work/prepared/problems.txt").read_text().splitlines()) == 15
    assert not (tmp_path / "work/prepared/recipe.yaml").exists()


def rewritten(source, target, change):
    """Copy a data directory, with `change` applied to each transcript."""
    data = shutil.copytree(source, target)
    rows = [line.split(" ", 1) for line in (data / "text").read_text().splitlines()]
    (data / "text").write_text("".join(f"{key} {change(text)}\n" for key, text in rows))
    return data


def as_prose(text):
    return f"\u201c{text.capitalize().replace(' two', ', 2')}.\u201d"


def recipe_in(work):
    return read_recipe(work / "prepared/recipe.yaml", work)


def transcripts(data):
    return {utterance.id: utterance.words for utterance in read_corpus(data).utterances}


def test_prose_gives_what_clean_text_does(one_speaker, tmp_path):
    prose = rewritten(one_speaker, tmp_path / "prose", as_prose)
    clean, raw = tmp_path / "clean", tmp_path / "raw"
    run_ok(*prepare(one_speaker, one_speaker, clean))
    run_ok(*prepare(prose, prose, raw))
    assert recipe_in(clean).data.train == one_speaker
    assert recipe_in(clean).lang == recipe_in(raw).lang == LangSettings()
    assert transcripts(recipe_in(raw).data.train) == transcripts(one_speaker)
    for name in ("lexicon.txt", "lm.arpa", "rules.json", "problems.txt"):
        assert (raw / "prepared" / name).read_text() == (clean / "prepared" / name).read_text()
    assert "\n2\tTWO\t" in (raw / "prepared/changes.tsv").read_text()

    run_ok(*prepare(prose, prose, raw), "--normalize=false")
    assert (recipe_in(raw).data.train, recipe_in(raw).data.text_rules) == (prose, None)


def test_no_utterance_is_lost_to_a_word(one_speaker, tmp_path):
    data = rewritten(one_speaker, tmp_path / "data", "{} tine [cough] \u0436".format)
    (tmp_path / "more.txt").write_text("Fine, 9!\n")
    run_ok(*prepare(data, one_speaker, tmp_path), "--text", tmp_path / "more.txt")
    assert [entry.word for entry in read_lexicon(tmp_path / "prepared/learned.txt")] == [
        "FINE",
        "TINE",
    ]
    assert recipe_in(tmp_path).lang == LangSettings(oov="<unk>", oov_phone="SPN")
    lm = (tmp_path / "prepared/lm.arpa").read_text()
    assert "FINE NINE" in lm
    assert "[" not in lm
    other_script = rewritten(one_speaker, tmp_path / "other", lambda _: "\u0436")
    assert "most words cannot be" in refused(*prepare(other_script, one_speaker, tmp_path))


def test_a_lexicon_follows_the_language_model_and_shares_its_stress(one_speaker, tmp_path):
    lexicon = (CORPUS / "lexicon.txt").read_text().replace(" AY ", " AY1 ") + "x AY0\n<unk> GBG\n"
    (tmp_path / "lexicon").write_text(re.sub(r"(?m)^\S+", lambda word: word[0].lower(), lexicon))
    data = rewritten(one_speaker, tmp_path / "data", "{} x [noise]".format)
    given = f"--lexicon={tmp_path}/lexicon", f"--lm={CORPUS}/lm.arpa"
    run_ok(*prepare(data, one_speaker, tmp_path), *given)
    assert recipe_in(tmp_path).lang == LangSettings(oov="<UNK>", oov_phone="GBG", share_stress=True)
    assert "NINE 1 N AY1 N" in (tmp_path / "prepared/lexicon.txt").read_text()


def test_recordings_and_transcripts_are_enough(one_speaker, tmp_path):
    data = rewritten(one_speaker, tmp_path / "data", as_prose)
    keys = list(transcripts(data))
    (data / "utt2spk").write_text("".join(f"{key} s{n % 4}\n" for n, key in enumerate(keys)))
    run_ok("prepare", "--train", data, "--dir", tmp_path)
    files = recipe_in(tmp_path).data
    train, test = (read_corpus(part).utterances for part in (files.train, files.test))
    assert sorted(utterance.id for utterance in train + test) == keys
    [speaker] = {utterance.speaker for utterance in test}
    assert speaker not in {utterance.speaker for utterance in train}
    assert "two 1 t w o\n" in files.lexicon.read_text()
    assert "a new voice" in run_ok("prepare", "--train", one_speaker, "--dir", tmp_path).err


def test_telephone_speech_gets_telephone_features(one_speaker, tmp_path):
    with (tmp_path / "a $b.jsonl").open("w") as manifest:
        for utterance in read_corpus(one_speaker).utterances:
            samples, rate = AudioReader().read(utterance.audio)
            name = f"{utterance.id}.wav"
            soundfile.write(tmp_path / name, soxr.resample(samples / 2**15, rate, 8000), 8000)
            line = {"audio_filepath": name, "text": " ".join(utterance.words)}
            print(json.dumps(line), file=manifest)
    run_ok(*prepare(manifest.name, one_speaker, tmp_path))
    recipe = read_recipe(tmp_path / "prepared/recipe.yaml", tmp_path)
    assert recipe.features.sample_frequency == 8000
    assert recipe.data.train == tmp_path / "a $b.jsonl"
