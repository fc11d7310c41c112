"""Online CMVN and splicing: against Kaldi, and however the frames are cut up."""

from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.data.stored_features import cmvn_statistics
from nnetbuild.errors import InputError
from nnetbuild.features.online_cmvn import OnlineCmvn, OnlineCmvnOptions
from nnetbuild.features.pieces import joined
from nnetbuild.features.splicing import Splice, SpliceOptions
from nnetbuild.io.tables import read_table
from tests.support.files import write_matrices, write_matrix

FRAMES = np.random.default_rng(0).normal(3, 2, (60, 3)).astype(np.float32)
CUTS = st.lists(st.integers(0, len(FRAMES)), max_size=8).map(sorted)


def run_in_blocks(piece, frames, cuts):
    return joined([*map(piece.accept, np.split(frames, cuts)), piece.finish()])


@pytest.mark.parametrize(
    "flags",
    [
        "# The defaults.",
        "--norm-vars=true",
        "--cmn-window=50 --speaker-frames=30 --global-frames=10 --norm-vars=true",
        "--speaker-frames=0 --global-frames=0 --skip-dims=0:39",
        "--norm-means=false",
    ],
)
def test_it_equals_kaldis(flags, kaldi, an4, tmp_path):
    features = dict(islice(read_table(f"ark:{an4}/test_hires/feats.ark"), 5))
    global_statistics = cmvn_statistics(features.popitem()[1])
    write_matrices(tmp_path / "feats.ark", features)
    write_matrix(tmp_path / "global", global_statistics)
    (tmp_path / "spk2utt").write_text(f"speaker {' '.join(features)}\n")
    (tmp_path / "conf").write_text(flags.replace(" --", "\n--") + "\n")
    command = "apply-cmvn-online --config=conf --spk2utt=ark:spk2utt global scp:feats.scp ark:out"
    kaldi(*command.split(), cwd=tmp_path)

    options = OnlineCmvnOptions.read(tmp_path / "conf")
    expected = dict(read_table(f"ark:{tmp_path}/out"))
    speaker_statistics = None
    for key, frames in features.items():
        piece = OnlineCmvn(options, global_statistics, speaker_statistics)
        np.testing.assert_allclose(piece.run(frames), expected[key], atol=1e-4)
        speaker_statistics = piece.speaker_statistics


@given(CUTS, st.integers(1, 70), st.booleans())
def test_cutting_changes_no_bit(cuts, window, norm_vars):
    options = OnlineCmvnOptions(cmn_window=window, norm_vars=norm_vars)
    whole = OnlineCmvn(options, cmvn_statistics(FRAMES + 1), cmvn_statistics(FRAMES[:9]))
    cut = OnlineCmvn(options, cmvn_statistics(FRAMES + 1), cmvn_statistics(FRAMES[:9]))
    np.testing.assert_array_equal(run_in_blocks(cut, FRAMES, cuts), whole.run(FRAMES))
    np.testing.assert_allclose(cut.speaker_statistics, whole.speaker_statistics)


@given(CUTS, st.integers(0, 4), st.integers(0, 4), st.sampled_from([1, 2, 60]))
def test_splicing_pads_with_the_edges(cuts, left, right, length):
    neighbours = np.arange(length)[:, None] + np.arange(-left, right + 1)
    expected = FRAMES[np.clip(neighbours, 0, length - 1)].reshape(length, -1)
    piece = Splice(SpliceOptions(left_context=left, right_context=right))
    np.testing.assert_array_equal(run_in_blocks(piece, FRAMES[:length], cuts), expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cmn-windw=3", "conf:1: .*did you mean '--cmn-window'"),
        ("--cmn-window=0", "conf:1: .*at least 1"),
        ("--skip-dims=1,2", "conf: skip-dims must be like"),
        ("--norm-means=false --norm-vars=true", "conf: norm-vars=true needs"),
    ],
)
def test_mistakes_in_the_options(flags, message, tmp_path):
    (tmp_path / "conf").write_text(flags)
    with pytest.raises(InputError, match=message):
        OnlineCmvnOptions.read(tmp_path / "conf")
