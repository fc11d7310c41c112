"""Online i-vectors from an extractor that Kaldi trained."""

import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.features.ivector.estimation import Estimator
from nnetbuild.features.ivector.front_end import FramePairs
from nnetbuild.features.ivector.online import OnlineIvectors
from nnetbuild.features.ivector.options import OnlineIvectorOptions
from nnetbuild.features.ivector.posteriors import pruned_posteriors
from nnetbuild.features.pieces import joined
from nnetbuild.io.tables import read_table
from nnetbuild.io.writer import Writer
from nnetbuild.model_dir.extractor import ExtractorDirectory
from tests.features.ivector.helpers import assert_near, kaldis_ivectors, written_ivectors
from tests.support.commands import run_ok
from tests.support.files import write_matrices

USUAL = OnlineIvectorOptions()


@pytest.fixture(scope="module")
def extractor(kaldis_extractor):
    return ExtractorDirectory(kaldis_extractor).read()


@pytest.fixture(scope="module")
def features(two_speakers):
    return dict(read_table(f"ark:{two_speakers}/feats.ark"))


@pytest.fixture(scope="module")
def frames(features):
    return np.concatenate(list(features.values()))[:700]


def extract(extractor, data, folder, *flags):
    run_ok("ivectors", "--extractor", extractor, "--data", data, "--dir", folder, *flags)
    return written_ivectors(folder)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--max-count=10 --max-remembered-frames=300 --ivector-period=7",
        "--num-gselect=20 --min-post=0 --posterior-scale=0.5 --max-remembered-frames=0",
    ],
)
def test_they_equal_kaldis(flags, kaldi, kaldis_extractor, two_speakers, tmp_path):
    expected = kaldis_ivectors(kaldi, kaldis_extractor, two_speakers, tmp_path, flags.split())
    assert_near(extract(kaldis_extractor, two_speakers, tmp_path, *flags.split()), expected)


def test_an_extractor_of_normalized_features(kaldi, kaldis_extractor, two_speakers, tmp_path):
    folder = shutil.copytree(kaldis_extractor, tmp_path / "extractor")
    (folder / "online_cmvn_iextractor").touch()
    expected = kaldis_ivectors(kaldi, folder, two_speakers, tmp_path, ["--online-cmvn-iextractor"])
    assert_near(extract(folder, two_speakers, tmp_path), expected)


def test_pseudo_speakers(kaldi, kaldis_extractor, two_speakers, features, tmp_path):
    data = shutil.copytree(two_speakers, tmp_path / "data")
    runs = np.split(np.array(list(features)), [1, 3, 5, 6, 8])
    (data / "spk2utt").write_text("".join(f"{keys[0]} {' '.join(keys)}\n" for keys in runs))
    expected = kaldis_ivectors(kaldi, kaldis_extractor, data, tmp_path)
    assert_near(extract(kaldis_extractor, two_speakers, tmp_path, "--utts-per-spk-max=2"), expected)


def test_weights_equal_kaldis(kaldi, kaldis_extractor, two_speakers, extractor, features, tmp_path):
    random = np.random.default_rng(0)
    weights = {key: random.choice([0, 0.001, 0.2, 1], len(rows)) for key, rows in features.items()}
    write_matrices(tmp_path / "weights.ark", weights, Writer.vector)
    flags = [f"--frame-weights-rspecifier=ark:{tmp_path}/weights.ark", "--max-remembered-frames=0"]
    expected = kaldis_ivectors(kaldi, kaldis_extractor, two_speakers, tmp_path, flags)
    actual = {}
    for key, rows in features.items():
        piece = OnlineIvectors(extractor, USUAL)
        first = piece.accept(rows[:25], weights[key][:25])
        actual[key] = joined([first, piece.accept(rows[25:], weights[key][25:]), piece.finish()])
    assert_near(actual, expected)


def test_negative_weights_take_frames_back(extractor, frames):
    for_ubm, for_statistics = FramePairs(extractor.front_end).run(frames).swapaxes(0, 1)
    estimator = Estimator(extractor.subspace)
    for weight in (0.5, -0.5):
        weights = np.full(len(frames), weight)
        estimator.add(for_statistics, pruned_posteriors(extractor.ubm, for_ubm, USUAL, weights))
    for total in estimator.evidence():
        np.testing.assert_allclose(total, 0, atol=1e-9)


@given(
    length=st.sampled_from([1, 3, 11, 90, 700]),
    cuts=st.lists(st.integers(0, 100), max_size=8).map(sorted),
    period=st.sampled_from([3, 10, 1000]),
)
def test_cutting_changes_nothing(extractor, frames, length, cuts, period):
    options = OnlineIvectorOptions(ivector_period=period)
    whole = OnlineIvectors(extractor, options)
    cut = OnlineIvectors(extractor, options)
    rows = joined([*map(cut.accept, np.split(frames[:length], cuts)), cut.finish()])
    assert len(rows) == -(-length // period)
    np.testing.assert_allclose(rows, whole.run(frames[:length]), atol=1e-4)
    expected = whole.speaker_state().evidence.linear
    np.testing.assert_allclose(cut.speaker_state().evidence.linear, expected, atol=1e-8)


def test_a_row_waits_only_for_the_right_context(extractor, frames):
    piece = OnlineIvectors(extractor, USUAL)
    assert [time for time in range(30) if len(piece.accept(frames[time : time + 1]))] == [3, 13, 23]


def test_the_state_does_not_grow(extractor, frames):
    piece = OnlineIvectors(extractor, USUAL)
    sizes = []
    for _ in range(6):
        piece.accept(frames)
        sizes.append(len(pickle.dumps(piece)))
    assert sizes[-1] <= sizes[1] + 100


@pytest.mark.slow
def test_workers_write_the_same(kaldis_extractor, two_speakers, tmp_path):
    extract(kaldis_extractor, two_speakers, tmp_path / "alone")
    extract(kaldis_extractor, two_speakers, tmp_path / "team", "--workers=2")
    alone, team = (tmp_path / name / "ivector_online.ark" for name in ("alone", "team"))
    assert alone.read_bytes() == team.read_bytes()
