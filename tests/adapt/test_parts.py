"""The pieces of adapting: what is held out, and what training may change."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nnetbuild
from nnetbuild.adapt.fine_tuning import moved_toward
from nnetbuild.adapt.leaks import without_transcripts
from nnetbuild.adapt.outcome import Outcome
from nnetbuild.adapt.trainable import made_trainable
from nnetbuild.errors import InputError
from nnetbuild.nnet.files.sources import model_bytes
from nnetbuild.search.scoring import score
from nnetbuild.search.settings import ScoreSettings
from tests.support.paths import ROOT

SENTENCES = st.lists(st.lists(st.sampled_from("abc"), min_size=1, max_size=7).map(tuple))


@settings(max_examples=25)
@given(SENTENCES, SENTENCES, SENTENCES)
def test_no_secret_transcript_stays_in_the_text(text, held_out, trained_on):
    kept = without_transcripts([*text, *held_out, *trained_on], held_out, trained_on)
    assert set(trained_on) <= set(kept)
    known = ["".join(sentence) for sentence in trained_on]
    for sentence in set(held_out) & set(kept):
        assert any("".join(sentence[:4]) in line for line in known)


def test_a_line_that_holds_part_of_a_transcript_is_withheld():
    text = [tuple(line.split()) for line in ("she said go to the door now", "go to bed")]
    assert without_transcripts(text, [("go", "to", "the", "door", "please")], []) == text[1:]


def test_only_weights_come_back_from_training(an4):
    path = an4 / "chain/final.mdl"
    original = nnetbuild.load(path).eval()
    trainable = made_trainable(nnetbuild.load(path))
    frames = torch.randn(1, 120, 40)
    torch.testing.assert_close(trainable.eval()(frames), original(frames))
    assert model_bytes(moved_toward(path, trainable, 1)) == model_bytes(original)

    with torch.no_grad():
        for parameter in trainable.parameters():
            parameter += 1
    moved = moved_toward(path, trainable, 0.25)
    for new, old in zip(moved.parameters(), original.parameters(), strict=True):
        torch.testing.assert_close(new, old + 0.25)


def test_a_graph_that_does_harm_is_reported_so():
    said = {"u": ["a", "b"]}
    good, bad = (score(said, {"u": words}, ScoreSettings()) for words in (["a", "b"], ["a"]))
    assert "WORSE" in "".join(Outcome(inputs="", before=good, after=bad).lines())
    assert "WORSE" not in "".join(Outcome(inputs="", before=bad, after=good).lines())


def test_the_first_version_of_the_record_is_read_and_a_later_one_refused(tmp_path):
    stored = ROOT / "tests/adapt/adaptation-1.json"
    outcome = Outcome.read(stored)
    assert outcome.after.errors < outcome.before.errors
    outcome.write(tmp_path / "again.json")
    assert Outcome.read(tmp_path / "again.json") == outcome
    later = tmp_path / "later.json"
    later.write_text(stored.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(InputError, match="upgrade"):
        Outcome.read(later)
