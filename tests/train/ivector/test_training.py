"""Training an extractor, and using it."""

import json
import re

import numpy as np
import pytest

from nnetbuild.data.corpus import read_corpus
from nnetbuild.features.ivector.online import OnlineIvectors
from nnetbuild.features.ivector.options import OnlineIvectorOptions
from nnetbuild.features.sources import PlainFeatures
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.tables import read_table
from nnetbuild.model_dir.extractor import ExtractorDirectory
from nnetbuild.train.ivector.subset import read_subset
from tests.features.ivector.helpers import (
    assert_near,
    copy_speakers,
    kaldis_ivectors,
    written_ivectors,
)
from tests.support.commands import refused, run_ok
from tests.support.files import write_matrices
from tests.support.ivectors import train_with_kaldi
from tests.support.paths import DEMO


@pytest.fixture(scope="module")
def data(an4, tmp_path_factory):
    return copy_speakers(an4, tmp_path_factory.mktemp("data"), slice(None), 2)


def train(data, folder, *flags):
    return run_ok("ivector-extractor", "--data", data, "--dir", folder, "--threads=1", *flags)


def test_kaldi_gives_the_same_with_it(kaldi, data, tmp_path):
    folder = tmp_path / "extractor"
    log = train(data, folder, "--num-gauss=8", "--ivector-dim=6").err
    scores = [float(score) for score in re.findall(r"round \d+: log likelihood (\S+)", log)]
    assert len(scores) == 10
    assert scores == sorted(scores)
    run_ok("ivectors", "--extractor", folder, "--data", data, "--dir", tmp_path)
    assert_near(written_ivectors(tmp_path), kaldis_ivectors(kaldi, folder, data, tmp_path))

    (tmp_path / "net.config").write_text(
        "input-node name=input dim=40\ninput-node name=ivector dim=6\n"
        "output-node name=output input=Append(input, ReplaceIndex(ivector, t, 0))\n"
    )
    tables = [f"ark:{data}/feats.ark", f"ark:{tmp_path}/out.ark"]
    run_ok("compute", tmp_path / "net.config", *tables, "--online-ivector-dir", tmp_path)
    outputs = dict(read_table(tables[1]))
    for key, rows in written_ivectors(tmp_path).items():
        assert (outputs[key][0, 40:] == rows).all(1).any()


def test_the_seed_decides(data, tmp_path):
    ids = []
    for name, seed in [("first", 1), ("same", 1), ("different", 2)]:
        train(data, tmp_path / name, f"--seed={seed}", "--num-iters=1", "--max-frames=1500")
        ids.append((tmp_path / name / "final.ie.id").read_text())
    assert ids[0] == ids[1] != ids[2]
    assert "another extractor" in refused(
        "ivector-extractor", "--data", data, "--dir", tmp_path / "first"
    )


def test_audio_gives_what_its_features_give(tmp_path):
    audio = tmp_path / "audio.jsonl"
    recording = str(DEMO / "corpus/test/synth_john.opus")
    lines = [{"audio_filepath": recording, "offset": start, "duration": 2} for start in (0, 2)]
    write_lines(audio, map(json.dumps, lines))
    train(audio, tmp_path / "extractor", "--num-iters=1")
    run_ok("features", "--data", audio, "--dir", tmp_path / "features")
    archives = []
    for corpus in (audio, tmp_path / "features"):
        run_ok(
            "ivectors", "--extractor", tmp_path / "extractor", "--data", corpus, "--dir", tmp_path
        )
        archives.append((tmp_path / "ivector_online.ark").read_bytes())
    assert archives[0] == archives[1]


def test_long_recordings_share_the_subset(tmp_path):
    write_matrices(tmp_path / "feats.ark", {name: np.ones((9000, 1)) for name in "abc"})
    random = np.random.default_rng(0)
    segments = read_subset(read_corpus(tmp_path), PlainFeatures(None), 9000, random)
    assert [segment.speaker for segment in segments] == list("aabbcc")
    assert {len(segment.features) for segment in segments} == {1500}


@pytest.mark.parametrize(
    ("features", "message"),
    [(np.ones((99, 2)), "there are 99 frames to train on"), (np.ones((500, 2)), "never change")],
)
def test_data_with_nothing_to_learn(features, message, tmp_path):
    write_matrices(tmp_path / "feats.ark", {"utterance": features})
    assert message in refused("ivector-extractor", "--data", tmp_path, "--dir", tmp_path / "out")


def pair_error(folder, data):
    """Return how often two speakers' utterances are more alike than one speaker's."""
    extractor = ExtractorDirectory(folder).read()
    features = dict(read_table(f"ark:{data}/feats.ark"))
    options = OnlineIvectorOptions()
    vectors = np.array([OnlineIvectors(extractor, options).run(x)[-1] for x in features.values()])
    vectors -= vectors.mean(0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    speakers = np.array([key.split("-")[0] for key in features])
    pairs = np.triu_indices(len(speakers), 1)
    cosines = (vectors @ vectors.T)[pairs]
    is_same = (speakers[:, None] == speakers)[pairs]
    return (cosines[~is_same][:, None] > cosines[is_same]).mean()


@pytest.mark.slow
def test_it_tells_new_speakers_apart_as_well_as_kaldis(kaldi, an4, an4_sample, tmp_path):
    data = tmp_path / "data"
    config = an4 / "conf/mfcc_hires.conf"
    run_ok("features", "--data", an4_sample, "--dir", data, "--mfcc-config", config)
    train(data, tmp_path / "trained", "--num-gauss=32", "--ivector-dim=20", "--num-iters=5")
    train_with_kaldi(kaldi, data, tmp_path, num_gaussians=32, ivector_dim=20, num_rounds=5)
    error = pair_error(tmp_path / "trained", an4 / "test_hires")
    assert error < min(pair_error(tmp_path, an4 / "test_hires") + 0.01, 0.1)
