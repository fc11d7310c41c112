"""Decoding and transcribing with 8-bit products."""

import json

import kaldialign
import pytest

import nnetbuild
from nnetbuild.data.corpus import read_corpus
from tests.support.commands import refused, run_ok
from tests.support.paths import DEMO

pytestmark = pytest.mark.xdist_group("demo")


def test_kaldis_chain_model_loses_at_most_a_fifth_of_a_point(an4, tmp_path):
    paths = f"--model={an4}/chain", f"--data={an4}/test_hires", f"--dir={tmp_path}"
    run_ok("decode", *paths, "--int8", "--same-words=O=OH", "--threads=2")
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["int8"]
    assert results["wer"] <= 5.05 + 0.2


def test_a_recording_gets_nearly_the_same_words_and_no_stream(demo_work):
    audio = read_corpus(DEMO / "corpus/test").utterances[0].audio.source
    plain, rounded = (
        run_ok("transcribe", demo_work, audio, f"--int8={flag}").out.split()
        for flag in ("false", "true")
    )
    assert kaldialign.edit_distance(plain, rounded)["total"] < 0.02 * len(plain)
    assert "stream" in refused("transcribe", demo_work, audio, "--int8", "--stream")


def test_a_published_model_with_ivectors(published, an4_sample):
    transcriber = nnetbuild.Transcriber(published.v2_static, int8=True)
    utterance = read_corpus(an4_sample).utterances[1]
    words = [word.word for word in transcriber(utterance.audio.source)]
    assert kaldialign.edit_distance(utterance.words, words)["total"] <= 1
    with pytest.raises(nnetbuild.InputError, match="int8 is for whole recordings"):
        transcriber.stream()
