"""The `features` command, with Kaldi as the judge."""

import shutil

import numpy as np
import pytest

from nnetbuild import InputError
from nnetbuild.data.corpus import read_corpus
from nnetbuild.features.options import CmvnOptions, FeatureOptions
from nnetbuild.features.pipeline import FeaturePipeline
from nnetbuild.features.sources import CorpusFeatures
from nnetbuild.hmm.cepstra import with_deltas
from nnetbuild.io.tables import read_table
from tests.support.commands import refused
from tests.support.shards import features_of, one_recording


@pytest.fixture
def data(tmp_path):
    return one_recording(tmp_path / "data")


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("fbank", "--num-mel-bins=40 --high-freq=-400"),
        ("fbank", "--use-energy=true --snip-edges=false --window-type=hamming --frame-shift=12"),
        ("mfcc", ""),
        ("mfcc", "--use-energy=false --num-mel-bins=40 --num-ceps=40 --low-freq=40"),
    ],
)
def test_features_equal_kaldi(kind, flags, data, kaldi):
    (data / "given.conf").write_text(f"# comment\n--dither=0 {flags}\n")
    features = features_of(data, f"--{kind}-config", data / "given.conf")["a"]
    recorded = f"--config={data.parent}/features/conf/{kind}.conf"
    kaldi(f"compute-{kind}-feats", recorded, "scp:wav.scp", "ark:k.ark", cwd=data)
    np.testing.assert_allclose(features, dict(read_table(f"ark:{data}/k.ark"))["a"], atol=5e-3)


def test_normalization_and_deltas_equal_kaldi(data, kaldi):
    features_of(data)
    folder = data.parent / "features"
    tables = "--utt2spk=ark:utt2spk", "scp:cmvn.scp", "scp:feats.scp", "ark:n.ark"
    kaldi("apply-cmvn", "--norm-vars=true", *tables, cwd=folder)
    kaldi("add-deltas", "ark:n.ark", "ark:d.ark", cwd=folder)
    expected = dict(read_table(f"ark:{folder}/d.ark"))["a"]
    for _ in ("with cmvn.scp", "without"):
        corpus = read_corpus(folder)
        features = CorpusFeatures(corpus, FeaturePipeline(cmvn=CmvnOptions(norm_vars=True)))
        normalized = features.frames(corpus.utterances[0])
        np.testing.assert_allclose(with_deltas(normalized), expected, atol=1e-4)
        (folder / "cmvn.scp").unlink(missing_ok=True)


def test_perturbation(data):
    plain = features_of(data)["a"]
    copies = features_of(data, "--speeds=0.9,1,1.1", "--volume")
    assert {key: len(value) for key, value in copies.items()} == {
        "a": 98,
        "sp0.9-a": 109,
        "sp1.1-a": 89,
    }
    gain = copies["a"] - plain
    assert gain.std() < 0.05 < abs(gain.mean())
    assert (data.parent / "features/text").read_text().count("HELLO") == 3


def test_compressed_features_are_a_third_the_size_and_kaldi_reads_them(data, kaldi):
    archive = data.parent / "features/feats.ark"
    plain, plain_size = features_of(data)["a"], archive.stat().st_size
    compressed = features_of(data, "--compress=true")["a"]
    assert archive.stat().st_size < plain_size / 3
    assert abs(compressed - plain).max() < np.ptp(plain) / 100
    kaldi("copy-feats", f"ark:{archive}", f"ark:{data}/expanded")
    np.testing.assert_allclose(dict(read_table(f"ark:{data}/expanded"))["a"], compressed, atol=1e-4)


def test_another_data_directory_is_never_overwritten(data):
    other = data.parent / "other"
    other.mkdir()
    (other / "text").write_text("mine\n")
    assert "another data directory" in refused("features", "--data", data, "--dir", other)
    assert (other / "text").read_text() == "mine\n"


def test_a_copy_of_our_features_reads_its_own_archive(data):
    before = features_of(data)["a"]
    shutil.copytree(data.parent / "features", data.parent / "copy")
    features_of(data, "--volume")
    assert np.array_equal(dict(read_table(f"scp:{data.parent}/copy/feats.scp"))["a"], before)


def test_impossible_feature_options_are_refused(data):
    for flags, message in (("--num-mel-bins=300", "too many"), ("--num-bins=3", "did you mean")):
        (data / "f.conf").write_text(flags)
        options = "--dir", data / "out", "--fbank-config", data / "f.conf"
        assert message in refused("features", "--data", data, *options)
    with pytest.raises(InputError, match="mfcc features only"):
        FeatureOptions(num_ceps=13)
