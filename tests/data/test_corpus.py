import json
import re
import shutil

import numpy as np
import pytest
import soundfile
import soxr

from nnetbuild import InputError
from nnetbuild.data.corpus import read_corpus
from nnetbuild.features.options import CmvnOptions, FeatureOptions
from nnetbuild.features.pipeline import FeaturePipeline
from nnetbuild.features.sources import CorpusFeatures
from nnetbuild.hmm.cepstra import with_deltas
from nnetbuild.io.tables import read_table
from tests.support.commands import refused, run_ok

SAMPLES = (3000 * np.random.default_rng(0).normal(size=16000)).astype(np.int16)


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    soundfile.write(folder / "a.wav", SAMPLES, 16000)
    (folder / "wav.scp").write_text(f"a {folder}/a.wav\n")
    (folder / "text").write_text("a HELLO\n")
    return folder


def features_of(data, *options):
    out = data.parent / "features"
    run_ok("features", "--data", data, "--dir", out, *options)
    return dict(read_table(f"scp:{out}/feats.scp"))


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
    ours = features_of(data, f"--{kind}-config", data / "given.conf")["a"]
    recorded = f"--config={data.parent}/features/conf/{kind}.conf"
    kaldi(f"compute-{kind}-feats", recorded, "scp:wav.scp", "ark:k.ark", cwd=data)
    np.testing.assert_allclose(ours, dict(read_table(f"ark:{data}/k.ark"))["a"], atol=5e-3)


def test_normalization_and_deltas_equal_kaldi(data, kaldi):
    features_of(data)
    folder = data.parent / "features"
    tables = "--utt2spk=ark:utt2spk", "scp:cmvn.scp", "scp:feats.scp", "ark:n.ark"
    kaldi("apply-cmvn", "--norm-vars=true", *tables, cwd=folder)
    kaldi("add-deltas", "ark:n.ark", "ark:d.ark", cwd=folder)
    expected = dict(read_table(f"ark:{folder}/d.ark"))["a"]
    for _ in ("with cmvn.scp", "without"):
        corpus = read_corpus(folder)
        ours = CorpusFeatures(corpus, FeaturePipeline(cmvn=CmvnOptions(norm_vars=True))).frames(
            corpus.utterances[0]
        )
        np.testing.assert_allclose(with_deltas(ours), expected, atol=1e-4)
        (folder / "cmvn.scp").unlink(missing_ok=True)


def test_other_forms_of_the_same_audio_give_the_same_features(data):
    expected = features_of(data)["a"]
    soundfile.write(data / "with space.flac", np.stack([SAMPLES] * 2, axis=1), 16000)
    for entry in ("a.wav", "with space.flac", f"cat {data}/a.wav |"):
        (data / "wav.scp").write_text(f"\r\na\t{entry} \r\n", encoding="utf-16")
        assert np.array_equal(features_of(data)["a"], expected)

    manifest = data / "manifest.jsonl"
    manifest.write_text(json.dumps({"audio_filepath": "a.wav", "duration": 1, "text": "HI"}))
    run_ok("features", "--data", manifest, "--dir", data.parent / "m")
    assert np.array_equal(dict(read_table(f"scp:{data.parent}/m/feats.scp"))["a"], expected)

    soundfile.write(data / "48k.wav", soxr.resample(SAMPLES, 16000, 48000), 48000)
    (data / "wav.scp").write_text("a 48k.wav\n")
    np.testing.assert_allclose(features_of(data)["a"][:, :38], expected[:, :38], atol=0.1)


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


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("wav.scp", "a missing.wav", "wav.scp:1: utterance 'a': missing.wav: cannot be read"),
        ("wav.scp", "a text", "wav.scp:1: utterance 'a': .* not readable audio"),
        ("wav.scp", "a a.wav\na a.wav", "wav.scp:2: 'a' is repeated from line 1"),
        ("wav.scp", "a exit 4 |", "wav.scp:1: .*exit status 4"),
        ("utt2spk", "b s", "wav.scp:1: utterance 'a' has no speaker"),
        ("segments", "u a 0.5 9", "segments:1: utterance 'u': .*past the end"),
        ("segments", "u b 0 1", "segments:1: .*'b' is not in wav.scp"),
        ("segments", "u a 0,1 1", "segments:1: .*must be a number"),
    ],
)
def test_mistakes_name_their_line_and_leave_nothing(name, text, message, data):
    (data / name).write_text(text)
    assert re.search(message, refused("features", "--data", data, "--dir", data.parent / "out"))
    assert not list(data.parent.glob("out/*"))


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


def test_a_command_in_a_manifest_is_never_run(data):
    (data / "m.jsonl").write_text(json.dumps({"audio_filepath": f"touch {data}/ran |"}))
    assert "cannot be read" in refused(
        "features", "--data", data / "m.jsonl", "--dir", data / "out"
    )
    assert not (data / "ran").exists()


def test_impossible_feature_options_are_refused(data):
    for flags, message in (("--num-mel-bins=300", "too many"), ("--num-bins=3", "did you mean")):
        (data / "f.conf").write_text(flags)
        options = "--dir", data / "out", "--fbank-config", data / "f.conf"
        assert message in refused("features", "--data", data, *options)
    with pytest.raises(InputError, match="mfcc features only"):
        FeatureOptions(num_ceps=13)
