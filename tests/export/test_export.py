"""ONNX export. `export_onnx` fails unless ONNX Runtime agrees with the network."""

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nnetbuild
from nnetbuild.data.corpus import read_corpus
from nnetbuild.export import components
from nnetbuild.export.onnx_file import export_onnx
from nnetbuild.export.sliced_network import sliced_network
from nnetbuild.features.ivector.tables import Ivectors
from nnetbuild.features.sources import CorpusFeatures
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.recognize.recognizer import Recognizer
from nnetbuild.search.scoring import score
from nnetbuild.search.settings import ScoreSettings
from nnetbuild.train.averaging import measuring_batch_norm
from tests.support.commands import refused, run, run_ok
from tests.support.components import EXAMPLES, used
from tests.support.conformance import EXPECTED, for_kaldi, further_inputs, make_up_matrices
from tests.support.networks import inputs_for, layer, network, wrapped
from tests.support.paths import ROOT
from tests.support.strategies import convolutional_configs
from tests.support.temporal import temporal_configs


def assert_exports(net, folder, stride=1, frames=9, int8=False):
    """Export the network, and compare the file with it at one more length."""
    export_onnx(net, folder / "net.onnx", stride=stride, int8=int8)
    inputs = {"input": inputs_for(net, frames, 2), **further_inputs(net, 2)}
    with torch.no_grad():
        (expected,) = net.compute(inputs, frame_subsampling_factor=stride).values()
    session = onnxruntime.InferenceSession(folder / "net.onnx")
    feed = {declared.name: inputs[declared.name].numpy() for declared in session.get_inputs()}
    tolerance = (0.5 if int8 else 1e-4) * max(float(expected.abs().max()), 1)
    np.testing.assert_allclose(session.run(None, feed)[0], expected, atol=tolerance, rtol=1e-3)


def with_statistics(net):
    """Give the network batch-norm statistics, and random values where it starts from zeros."""
    with measuring_batch_norm(net):
        for parameter in net.parameters():
            if not parameter.any():
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
        net.compute({"input": inputs_for(net, 23), **further_inputs(net, 3)})
    return net


@pytest.mark.parametrize(("name", "text"), EXAMPLES)
def test_every_component(name, text, tmp_path):
    assert_exports(used(name, text), tmp_path)


@settings(max_examples=30)
@given(temporal_configs(), st.integers(1, 3), st.integers(12, 40))
def test_any_descriptor_and_recurrence(tmp_path_factory, config, stride, frames):
    assert_exports(network(config), tmp_path_factory.getbasetemp(), stride, frames)


@settings(max_examples=settings().max_examples // 2)
@given(convolutional_configs(), st.integers(1, 3))
def test_any_convolutions(tmp_path_factory, config, stride):
    assert_exports(with_statistics(network(config)), tmp_path_factory.getbasetemp(), stride)


@pytest.mark.parametrize("window", ["0:1:1:10000", "-300:1:1:0", "0:3:9:99"])
def test_pooling_on_one_side_of_spliced_frames(window, tmp_path):
    (tmp_path / "net.xconfig").write_text(
        "input dim=3 name=input\n"
        "relu-layer name=frames input=Append(-15,0,15) dim=4\n"
        f"stats-layer name=pool config=mean+stddev({window})\n"
        "output name=output\n"
    )
    net = nnetbuild.load(tmp_path / "net.xconfig")
    assert_exports(net, tmp_path, frames=45)
    with pytest.raises(nnetbuild.InputError, match=r"has nothing to pool .* longer input"):
        net(inputs_for(net, 1))


def test_a_convolution_is_computed_once_for_each_frame(shared):
    sliced = sliced_network(nnetbuild.load(shared / "benchmark-nets/cnn.config").eval())
    assert sliced.graph.dims["conv1 slices"] == 33 * 64
    assert not {"conv1", "pool1", "conv2"} & sliced.graph.sources_of("output")


@pytest.mark.slow
@pytest.mark.parametrize("folder", for_kaldi(), ids=lambda folder: folder.name)
def test_kaldis_networks(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_up_matrices(EXPECTED[folder], tmp_path)
    assert_exports(with_statistics(nnetbuild.load(folder / "final.config")), tmp_path, 3)


@pytest.mark.parametrize(
    "name", ["tdnnf_chain.xconfig", "deepspeech2.xconfig", "tdnn_3dcnn.config"]
)
def test_int8_is_smaller_and_close(name, tmp_path):
    net = nnetbuild.load(ROOT / "conf/an4" / name, variables={"feat_dim": 40, "num_targets": 50})
    assert_exports(with_statistics(net), tmp_path, 3, int8=True)
    assert (tmp_path / "net.onnx").stat().st_size < 3 * net.num_parameters


def test_the_command_names_inputs_and_records_the_context(shared, tmp_path):
    folder = shared / "conformance/models/kaldi-onnx-model1"
    run_ok("export", folder / "final.mdl", tmp_path / "m.onnx", "--frame-subsampling-factor=3")
    features, ivector, expected = (
        np.loadtxt(folder / f"{file}.txt", np.float32)[None]
        for file in ("input", "ivector", "output")
    )
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (output,) = session.run(["output"], {"input": features, "ivector": ivector})
    np.testing.assert_allclose(output, expected, atol=1e-3)
    assert session.get_modelmeta().custom_metadata_map["frame_subsampling_factor"] == "3"


def test_a_wrong_or_impossible_translation_writes_nothing(tmp_path, monkeypatch):
    config = tmp_path / "net.config"
    out = tmp_path / "net.onnx"
    config.write_text(wrapped(2, layer("t", "Tanh", "dim=2", "input"), "t"))
    monkeypatch.setitem(components._CONVERTERS, "Tanh", lambda op, _, rows: op("Relu", rows))
    assert "differs from the network's" in run("export", config, out).err
    monkeypatch.delitem(components._CONVERTERS, "Tanh")
    message = refused("export", config, out)
    assert "net.config:3: node 't': TanhComponent has no ONNX form" in message
    assert not out.exists()


@pytest.mark.slow
def test_int8_costs_little_accuracy(an4, tmp_path):
    model = an4 / "chain/final.mdl"
    corpus = read_corpus(an4 / "test_hires")
    run_ok("export", model, tmp_path / "m.onnx", "--frame-subsampling-factor=3", "--int8")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    recognizer = Recognizer(
        ModelDirectory.find(model),
        GraphDirectory(an4 / "chain/graph"),
        torch.device("cpu"),
        {},
        Ivectors(),
    )
    features = CorpusFeatures(corpus, recognizer.model.pipeline).frames
    hypotheses = {}
    for utterance in corpus.utterances:
        padded = np.pad(features(utterance), ((15, 15), (0, 0)), "edge")[None]
        (output,) = session.run(["output"], {"input": padded})
        hypotheses[utterance.id] = recognizer.spell(recognizer.search(output[0]).words)
    truth = {utterance.id: utterance.words for utterance in corpus.utterances}
    result = score(truth, hypotheses, ScoreSettings(same_words=("O=OH",)))
    assert result.wer <= 5.05 + 0.3
