"""Pitch, resampling and skipped dimensions, compared with Kaldi's programs."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from nnetbuild import InputError
from nnetbuild.data.stored_features import cmvn_statistics
from nnetbuild.features.options import CmvnOptions, FeatureOptions, OptionsWithPitch
from nnetbuild.features.pieces import joined
from nnetbuild.features.pipeline import FeaturePipeline
from nnetbuild.features.pitch.features import PitchFeatures
from nnetbuild.features.pitch.options import PitchOptions
from nnetbuild.features.recorded import record_options
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.tables import read_table, write_table
from tests.support.published import recordings_in


@pytest.fixture(scope="module")
def speech(an4_test):
    """Eight seconds, so that the pitch tracker gets past judging its first 500 frames again."""
    paths = list(recordings_in(an4_test).values())[::30]
    return np.concatenate([soundfile.read(path, dtype="int16")[0] for path in paths])[:128_123]


def kaldi_computes(kaldi, program, flags, samples, rate, folder):
    soundfile.write(folder / "u.wav", samples, rate)
    write_lines(folder / "wav.scp", ["u u.wav"])
    write_lines(folder / "conf", flags)
    kaldi(program, "--config=conf", "scp:wav.scp", "ark:out", cwd=folder)
    return dict(read_table(f"ark:{folder}/out"))["u"]


@pytest.mark.parametrize(
    ("flags", "length"),
    [
        ("", None),
        ("", 30_000),
        ("--add-raw-log-pitch=true --normalization-right-context=10 --delay=5", None),
        ("--nccf-ballast-online=true --max-frames-latency=20 --min-f0=60", None),
        ("--normalization-right-context=0 --snip-edges=false", 30_000),
    ],
)
def test_pitch_is_that_of_kaldis_first_pass(kaldi, speech, tmp_path, flags, length):
    online = "--frames-per-chunk=20 --simulate-first-pass-online=true --delta-pitch-noise-stddev=0"
    program, samples = "compute-and-process-kaldi-pitch-feats", speech[:length]
    theirs = kaldi_computes(kaldi, program, f"{online} {flags}".split(), samples, 16000, tmp_path)
    ours = PitchFeatures(PitchOptions.read(tmp_path / "conf")).run(samples.astype(np.float32))
    assert ours.shape == theirs.shape
    # Rounding can choose the next candidate pitch, which is 0.5% away.
    np.testing.assert_allclose(ours, theirs, atol=0.1)
    assert np.mean(abs(ours - theirs) < 0.011) > 0.97


@settings(max_examples=15)
@given(
    length=st.integers(0, 20_000),
    cuts=st.lists(st.integers(0, 20_000), max_size=8),
    level=st.sampled_from([0, 3000]),
    right_context=st.sampled_from([0, 75]),
    snip_edges=st.booleans(),
)
def test_cutting_the_samples_changes_no_pitch(length, cuts, level, right_context, snip_edges):
    pitch = PitchOptions(normalization_right_context=right_context, snip_edges=snip_edges)
    options = OptionsWithPitch.of(FeatureOptions(snip_edges=snip_edges), pitch)
    samples = level * np.sin(np.arange(length, dtype=np.float32) ** 1.1 / 40)
    whole = FeaturePipeline(options=options).for_samples(16000).run(samples)
    piece = FeaturePipeline(options=options).for_samples(16000)
    blocks = [piece.accept(block) for block in np.split(samples, sorted(cuts))]
    np.testing.assert_array_equal(joined([*blocks, piece.finish()]), whole)
    assert np.isfinite(whole).all()


@pytest.mark.parametrize("rate", [8000, 11025, 44100])
def test_a_conf_for_kaldi_gets_its_resampling(kaldi, speech, tmp_path, rate):
    flags = ["--dither=0", "--allow-upsample=true", "--allow-downsample=true", "--vtln-low=60"]
    samples = speech[:30_000]
    theirs = kaldi_computes(kaldi, "compute-mfcc-feats", flags, samples, rate, tmp_path)
    options = FeatureOptions.read(tmp_path / "conf", "mfcc")
    ours = FeaturePipeline(options=options).for_samples(rate).run(samples.astype(np.float32))
    np.testing.assert_allclose(ours, theirs, atol=0.02)


@pytest.mark.parametrize("resampler", [None, "kaldi"])
def test_a_model_remembers_its_resampler(tmp_path, resampler):
    options = replace(FeatureOptions(), resampler=resampler)
    record_options(options, tmp_path)
    assert FeatureOptions.read(tmp_path / "fbank.conf", "fbank") == options


def test_an_option_that_would_change_the_features_is_refused(tmp_path):
    write_lines(tmp_path / "conf", ["--vtln-warp=1.0", "--subtract-mean=true"])
    with pytest.raises(InputError, match="conf:2: --subtract-mean"):
        FeatureOptions.read(tmp_path / "conf", "mfcc")


def test_skipped_dimensions_are_not_normalized(kaldi, tmp_path):
    frames = np.random.default_rng(0).normal(3, 2, (50, 5)).astype(np.float32)
    with write_table(f"ark:{tmp_path}/feats") as write:
        write("u", frames)
    kaldi("compute-cmvn-stats", "ark:feats", "ark:cmvn", cwd=tmp_path)
    flags = "--norm-vars=true", "--skip-dims=1:4"
    kaldi("apply-cmvn", *flags, "ark:cmvn", "ark:feats", "ark:out", cwd=tmp_path)
    pipeline = FeaturePipeline(cmvn=CmvnOptions(norm_vars=True, skip_dims="1:4"))
    ours = pipeline.for_features(cmvn_statistics(frames)).run(frames)
    np.testing.assert_allclose(ours, dict(read_table(f"ark:{tmp_path}/out"))["u"], atol=1e-5)
