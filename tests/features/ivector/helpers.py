"""Running Kaldi's i-vector programs, and comparing with what they give."""

import numpy as np

from nnetbuild.io.atomic import write_lines
from nnetbuild.io.tables import read_table
from tests.support.files import write_matrices

KALDIS_ROUNDING = 1e-5  # It subtracts a prior offset of about 100 in single precision.


def kaldis_ivectors(kaldi, extractor, data, scratch, flags=()):
    """Return what ivector-extract-online2 gives for a data directory, by utterance."""
    splice = scratch / "splice.conf"
    splice.write_text("\n".join((extractor / "splice_opts").read_text().split()))
    kaldi(
        "ivector-extract-online2",
        f"--splice-config={splice}",
        "--cmvn-config=online_cmvn.conf",
        "--lda-matrix=final.mat",
        "--global-cmvn-stats=global_cmvn.stats",
        "--diag-ubm=final.dubm",
        "--ivector-extractor=final.ie",
        *flags,
        f"ark:{data}/spk2utt",
        f"ark:{data}/feats.ark",
        f"ark:{scratch}/kaldi.ark",
        cwd=extractor,
    )
    return dict(read_table(f"ark:{scratch}/kaldi.ark"))


def written_ivectors(folder):
    return dict(read_table(f"scp:{folder}/ivector_online.scp"))


def assert_near(actual, expected):
    """Check the later rows to 1e-2 of their norms, and together to 1e-3.

    The first gets 5e-2, since it magnifies rounding: Kaldi's own moves by 2e-2 with another BLAS.
    """
    assert actual.keys() == expected.keys()
    for key, rows in expected.items():
        assert actual[key].shape == rows.shape
        errors = np.linalg.norm(actual[key] - rows, axis=1) - KALDIS_ROUNDING
        norms = np.linalg.norm(rows, axis=1)
        assert errors[0] <= 5e-2 * norms[0]
        assert (errors[1:] <= 1e-2 * norms[1:]).all()
        assert np.linalg.norm(errors[1:]) <= 1e-3 * np.linalg.norm(norms[1:])


def copy_speakers(an4, folder, chosen, num_utterances=None):
    """Write a data directory with a slice of AN4's ten test speakers."""
    from_an4 = dict(read_table(f"ark:{an4}/test_hires/feats.ark"))
    lines = [line.split() for line in (an4 / "test_hires/spk2utt").read_text().splitlines()]
    speakers = {speaker: keys[:num_utterances] for speaker, *keys in lines[chosen]}
    features = {key: from_an4[key] for keys in speakers.values() for key in keys}
    write_matrices(folder / "feats.ark", features)
    write_lines(folder / "spk2utt", [" ".join([name, *keys]) for name, keys in speakers.items()])
    return folder
