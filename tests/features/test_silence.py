"""Leaving out digital silence and steady noise, and finding loud speech."""

from itertools import groupby, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.features.digital_silence import Gap, SilenceGate
from nnetbuild.features.speech import is_near_speech, without_long_silences

RATE = 8000


def is_kept(parts):
    """Return for each sample whether it was passed on."""
    flags = [[False] * p.num_samples if isinstance(p, Gap) else [True] * len(p) for p in parts]
    return np.array([flag for some in flags for flag in some], bool)


@given(
    st.lists(st.tuples(st.integers(-2, 2), st.integers(1, 14)), max_size=12),
    st.lists(st.integers(0, 170)),
)
def test_the_gate_drops_just_the_long_runs_however_they_are_cut(runs, cuts):
    samples = np.array([value for value, length in runs for _ in range(length)], np.float32)
    repeats = groupby(np.diff(samples, prepend=0) == 0)
    lengths = [(is_repeat, len(list(run))) for is_repeat, run in repeats]
    expected = [not is_repeat or n < 10 for is_repeat, n in lengths for _ in range(n)]

    gate = SilenceGate(sample_rate=40)
    pieces = [samples[start:end] for start, end in pairwise(sorted([0, *cuts, 170]))]
    parts = [part for piece in pieces for part in gate.accept(piece)] + gate.finish()
    assert is_kept(parts).tolist() == expected
    passed = [sample for part in parts if not isinstance(part, Gap) for sample in part]
    assert passed == samples[expected].tolist()


def noise(seconds, level):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE)).astype(np.float32)


def syllables(seconds, level):
    """A voice of 125 Hz that sounds for half of every 0.4 s."""
    times = np.arange(round(seconds * RATE)) / RATE
    voice = sum(np.sin(2 * np.pi * 125 * harmonic * times) for harmonic in range(2, 6)) / np.sqrt(2)
    return (level * voice * (times % 0.4 < 0.2)).astype(np.float32)


@pytest.mark.parametrize("level", [3, 3000])
def test_steady_noise_goes_and_speech_as_loud_as_it_stays(level):
    samples = noise(12, level)
    samples[5 * RATE : 7 * RATE] += syllables(2, level)
    kept = is_kept(without_long_silences(samples, RATE))
    assert kept[round(4.8 * RATE) : 7 * RATE].all()
    assert kept.sum() < 3.5 * RATE


def test_a_quiet_speaker_after_a_loud_one_stays_and_so_does_a_short_pause():
    voices = np.concatenate([syllables(3, 9000), np.zeros(round(0.9 * RATE)), syllables(3, 30)])
    assert is_kept(without_long_silences(voices + noise(6.9, 5), RATE)).all()


def test_a_faint_sound_does_not_count_as_speech_for_a_mean():
    samples = np.concatenate([syllables(3, 50), syllables(2, 3000)]) + noise(5, 5)
    assert is_near_speech(samples, RATE, np.array([0, 2, 3, 4.9])).tolist() == [0, 0, 1, 1]


@given(st.integers(0, 3 * RATE), st.sampled_from([1000, 8000, 11025, 96000]))
def test_every_sample_is_accounted_for(length, rate):
    samples = noise(3, 10)[:length]
    assert len(is_kept(without_long_silences(samples, rate))) == length
    assert is_near_speech(samples, rate, np.zeros(1)).all()
