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
from nnetbuild.lm.estimation import arpa_lines
from nnetbuild.recipe.settings import read_recipe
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
    for part in (
        "text:97:",
        "repeated from line 3",
        "synth_zac.opus",
        "'ZEBRA'",
        "an empty transcript",
    ):
        assert part in message
    assert len((tmp_path / "work/prepared/problems.txt").read_text().splitlines()) == 15
    assert not (tmp_path / "work/prepared/recipe.yaml").exists()


@pytest.mark.parametrize(
    ("change", "causes"),
    [
        (str.lower, {"letter case"}),
        ("{}.".format, {"punctuation"}),
        (lambda line: f"{line.lower()}?", {"letter case", "punctuation"}),
    ],
)
def test_the_cause_of_many_unknown_words_is_named(change, causes, one_speaker, tmp_path):
    data = shutil.copytree(one_speaker, tmp_path / "data")
    (data / "text").write_text(
        "".join(f"{change(line)}\n" for line in (data / "text").read_text().splitlines())
    )
    message = refused(*prepare(data, one_speaker, tmp_path / "work")).splitlines()[-1]
    assert set(re.findall("letter case|punctuation", message)) == causes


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
