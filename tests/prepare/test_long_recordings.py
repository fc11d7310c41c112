"""`prepare` on a corpus of which some recordings are long."""

import numpy as np
import pytest
import soundfile

from nnetbuild.data.audio import FULL_SCALE, AudioReader
from nnetbuild.data.corpus import read_corpus
from nnetbuild.recipe.settings import read_recipe
from tests.support.commands import run_ok, stages_in
from tests.support.paths import DEMO

CORPUS = DEMO / "corpus"


def write_corpus(folder, num_short):
    """Write some of the demo's utterances as files, and 50 more as one, with a sentence missing."""
    folder.mkdir()
    reader = AudioReader()
    utterances = read_corpus(CORPUS / "train").utterances

    def write(name, said, transcribed):
        parts, rates = zip(*(reader.read(each.audio) for each in said), strict=True)
        soundfile.write(folder / f"{name}.wav", np.concatenate(parts) / FULL_SCALE, rates[0])
        sentences = (" ".join(each.words).capitalize() + "." for each in transcribed)
        (folder / f"{name}.txt").write_text("\n".join(sentences))

    transcribed = utterances[:20] + utterances[21:50]
    write("long", utterances[:50], transcribed)
    for each in utterances[50::2][:num_short]:
        write(each.id, [each], [each])
    return sum(len(each.words) for each in transcribed)


def command(data, work):
    known = f"--test={CORPUS}/test", f"--lexicon={CORPUS}/lexicon.txt"
    return "prepare", f"--train={data}", *known, f"--dir={work}"


def training_data(work):
    return read_corpus(read_recipe(work / "prepared/recipe.yaml", work).data.train).utterances


@pytest.mark.slow
@pytest.mark.xdist_group("demo")
@pytest.mark.parametrize("has_model", [True, False])
def test_a_long_recording_is_cut_once(has_model, request, tmp_path):
    num_short = 2 if has_model else 45
    num_words = write_corpus(tmp_path / "data", num_short)
    model = ["--model", request.getfixturevalue("demo_work")] if has_model else []
    assert "data" in stages_in(run_ok(*command(tmp_path / "data", tmp_path), *model).err)
    utterances = training_data(tmp_path)
    pieces = [each for each in utterances if each.id.startswith("long-")]
    assert len(utterances) - len(pieces) == num_short
    assert 0.85 * num_words <= sum(len(each.words) for each in pieces) <= num_words
    assert not stages_in(run_ok(*command(tmp_path / "data", tmp_path), *model).err)


def test_with_nothing_to_start_from_it_stays_whole(tmp_path):
    write_corpus(tmp_path / "data", 2)
    assert "are trained on whole: long" in run_ok(*command(tmp_path / "data", tmp_path)).err
    assert len(training_data(tmp_path)) == 3
