"""Silence around a recording changes its words' times, and little else."""

import shutil

import kaldialign
import numpy as np
import pytest
import soundfile

import nnetbuild
from nnetbuild.data.corpus import read_corpus

pytestmark = pytest.mark.xdist_group("published")
RATE = 16000


@pytest.fixture(scope="module", params=["speaker's mean", "online CMVN", "no CMVN"])
def transcriber(request, an4, published, tmp_path_factory):
    if request.param != "speaker's mean":
        is_online = request.param == "online CMVN"
        return nnetbuild.Transcriber(published.v2_static if is_online else published.v1)
    folder = tmp_path_factory.mktemp("model")
    shutil.copytree(an4 / "chain", folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    shutil.copy(an4 / "lang/phones.txt", folder)
    shutil.copy(an4 / "conf/mfcc_hires.conf", folder / "mfcc.conf")
    return nnetbuild.Transcriber(folder, device="cpu")


def errors_in(words, utterance):
    return kaldialign.edit_distance(utterance.words, [word.word for word in words])["total"]


def test_zeros_and_noise_leave_the_words_alone(transcriber, an4_test):
    extra_errors = 0
    for utterance in read_corpus(an4_test).utterances[::20]:
        samples = soundfile.read(utterance.audio.source)[0]
        plain = transcriber(samples, RATE)
        padded = transcriber(np.pad(samples, 2 * RATE), RATE)
        assert [word.word for word in padded] == [word.word for word in plain]
        assert [word.start - 2 for word in padded] == pytest.approx([word.start for word in plain])

        noise = np.random.default_rng(0).normal(0, samples[:1600].std(), 5 * RATE)
        noisy = transcriber(np.concatenate([noise, samples, noise]), RATE)
        assert noisy[-1].start - 5 == pytest.approx(plain[-1].start, abs=0.15)
        extra_errors += errors_in(noisy, utterance) - errors_in(plain, utterance)
    assert extra_errors <= 1  # Of 54 words.


def test_silence_alone_has_no_words(transcriber):
    assert transcriber(np.zeros(3 * RATE), RATE) == []
    assert transcriber(np.random.default_rng(0).normal(0, 0.01, 3 * RATE), RATE) == []
