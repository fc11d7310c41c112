"""The pipeline gives the same frames however its input is cut up."""

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild import InputError
from nnetbuild.data.corpus import read_corpus
from nnetbuild.data.stored_features import cmvn_statistics
from nnetbuild.features.feature_types import FEATURE_TYPES, FeatureType
from nnetbuild.features.options import NO_CMVN, CmvnOptions, FeatureOptions
from nnetbuild.features.pieces import NOTHING, joined
from nnetbuild.features.pipeline import FeaturePipeline
from nnetbuild.features.sources import CorpusFeatures
from tests.support.commands import run_ok

OPTIONS = st.builds(
    FeatureOptions,
    type=st.sampled_from(["fbank", "mfcc"]),
    sample_frequency=st.sampled_from([8000.0, 16000.0]),
    dither=st.sampled_from([0.0, 1.0]),
    snip_edges=st.booleans(),
    resampler=st.sampled_from([None, "kaldi"]),
    frame_shift=st.sampled_from([10.0, 30.0]),
)
CMVN = st.sampled_from([NO_CMVN, CmvnOptions(), CmvnOptions(norm_vars=True)])


def noise(length):
    return np.random.default_rng(length).integers(-9999, 9999, length).astype(np.float32)


def in_blocks(piece, values, cuts):
    """Each block is overwritten once it has been given, as a microphone's buffer is."""
    outputs = []
    for block in np.split(values.copy(), sorted(cuts)):
        outputs.append(piece.accept(block).copy())
        block[:] = np.nan
    return joined([*outputs, piece.finish()])


@given(
    options=OPTIONS,
    cmvn=CMVN,
    knows_speaker=st.booleans(),
    rate=st.sampled_from([8000, 16000, 44100]),
    speed=st.sampled_from([1.0, 0.9]),
    length=st.integers(0, 12000),
    cuts=st.lists(st.integers(0, 12000), max_size=12),
)
def test_cutting_the_samples_changes_no_frame(
    options, cmvn, knows_speaker, rate, speed, length, cuts
):
    pipeline = FeaturePipeline(options=options, cmvn=cmvn)
    statistics = cmvn_statistics(noise(5 * options.dim).reshape(5, -1)) if knows_speaker else None

    def start():
        return pipeline.for_samples(rate, utterance_id="u", speed=speed, statistics=statistics)

    samples = noise(length)
    np.testing.assert_array_equal(in_blocks(start(), samples, cuts), start().run(samples))
    np.testing.assert_array_equal(samples, noise(length))


def test_a_frame_is_given_as_soon_as_its_samples_are():
    piece = FeaturePipeline(options=FeatureOptions()).for_samples(16000)
    counts = [len(piece.accept(noise(size))) for size in (399, 1, 159, 1, 320)]
    assert counts == [0, 1, 0, 1, 2]
    assert len(piece.finish()) == 0


def test_an_utterances_own_mean_waits_for_its_end():
    piece = FeaturePipeline(options=FeatureOptions(), cmvn=CmvnOptions()).for_samples(16000)
    assert len(piece.accept(noise(8000))) == 0
    frames = piece.finish()
    assert frames.shape == (48, 23)
    np.testing.assert_allclose(frames.mean(0), 0, atol=1e-5)


def test_stored_features_give_the_frames_of_the_audio(tmp_path):
    samples = noise(9000)
    soundfile.write(tmp_path / "u.wav", samples.astype(np.int16), 8000)
    (tmp_path / "wav.scp").write_text("u u.wav\n")
    run_ok("features", "--data", tmp_path, "--dir", tmp_path / "features")

    corpus = read_corpus(tmp_path / "features")
    pipeline = FeaturePipeline(options=FeatureOptions(num_mel_bins=40), cmvn=CmvnOptions())
    stored = CorpusFeatures(corpus, pipeline).frames(corpus.utterances[0])
    np.testing.assert_array_equal(stored, pipeline.for_samples(8000, utterance_id="u").run(samples))


def test_resampling_can_be_turned_off():
    pipeline = FeaturePipeline(options=FeatureOptions(allow_upsample=False))
    assert len(pipeline.for_samples(44100).run(noise(44100))) == 98
    with pytest.raises(InputError, match="at 8000 Hz, and resampling to 16000 is turned off"):
        pipeline.for_samples(8000)


class Peaks(FeatureType):
    """The largest of each hundred samples."""

    plural = "peaks"

    def __init__(self, options):
        self.waiting = NOTHING

    @staticmethod
    def dim(options):
        return 1

    @staticmethod
    def check(options):
        pass

    def accept(self, block):
        samples = np.concatenate([self.waiting, block])
        complete, self.waiting = np.split(samples, [len(samples) // 100 * 100])
        return complete.reshape(-1, 100).max(axis=1, keepdims=True)


def test_a_new_type_of_feature_is_one_class(tmp_path, monkeypatch):
    monkeypatch.setitem(FEATURE_TYPES, "peaks", Peaks)
    samples = noise(1000)
    soundfile.write(tmp_path / "u.wav", samples.astype(np.int16), 16000)
    (tmp_path / "wav.scp").write_text("u u.wav\n")
    (tmp_path / "my.conf").write_text("--dither=0\n")
    out = tmp_path / "features"
    run_ok("features", "--data", tmp_path, "--dir", out, "--peaks-config", tmp_path / "my.conf")

    corpus = read_corpus(out)
    frames = CorpusFeatures(corpus, FeaturePipeline()).frames(corpus.utterances[0])
    np.testing.assert_array_equal(frames[:, 0], samples.reshape(10, 100).max(axis=1))
    assert (out / "conf/peaks.conf").exists()
