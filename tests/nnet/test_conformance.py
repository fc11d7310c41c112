"""Kaldi's published networks. NNETBUILD_CONFORMANCE=all runs every one of them against Kaldi."""

import json

import numpy as np
import pytest
import torch

import nnetbuild
from nnetbuild.io.tables import read_table
from nnetbuild.io.writer import Writer
from nnetbuild.nnet.files.sources import model_bytes
from nnetbuild.nnet.inference import Evaluator
from nnetbuild.train.averaging import measuring_batch_norm
from tests.support.commands import run_ok
from tests.support.conformance import EXPECTED, for_kaldi, further_inputs, make_up_matrices
from tests.support.files import write_matrices

FACTS = "left_context", "right_context", "num_parameters", "modulus", "inputs", "outputs"


def assert_has_its_facts(folder, scratch):
    expected = EXPECTED[folder]
    make_up_matrices(expected, scratch)
    for path in (folder / "final.config", *folder.glob("network.xconfig")):
        facts = json.loads(run_ok("info", path, "--json").out)
        assert [facts[key] for key in FACTS] == [expected[key] for key in FACTS], path


def test_a_sample_of_the_networks_have_their_facts(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(EXPECTED) >= 199
    for folder in list(EXPECTED)[::20]:
        assert_has_its_facts(folder, tmp_path)


@pytest.mark.slow
def test_every_network_has_its_facts(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(EXPECTED) >= 199
    for folder in EXPECTED:
        assert_has_its_facts(folder, tmp_path)


def smallest_are_quick(folders):
    """Return a test case for each folder. All but the smallest few networks are marked slow."""
    quick = sorted(folders, key=lambda folder: EXPECTED[folder]["num_parameters"])[:3]
    return [
        pytest.param(folder, id=folder.name, marks=() if folder in quick else pytest.mark.slow)
        for folder in folders
    ]


@pytest.mark.parametrize("folder", smallest_are_quick(for_kaldi()))
def test_output_equals_kaldi(folder, kaldi, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_up_matrices(EXPECTED[folder], tmp_path)
    kaldi("nnet3-init", folder / "final.config", "kaldi.raw")
    net = nnetbuild.load("kaldi.raw")
    utterances = torch.randn(4, 23, net.inputs["input"])
    ivectors = further_inputs(net, 4)
    edges = 0, 0, net.left_context, net.right_context
    padded = torch.nn.functional.pad(utterances, edges, "replicate")
    with measuring_batch_norm(net):  # With zero weights or no statistics, anything would agree.
        for parameter in net.parameters():
            if not parameter.any():
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
        net.compute({"input": padded, **ivectors}, list(net.outputs))
    nnetbuild.save(net, "written.raw")
    edits = []
    if "output" not in net.outputs:
        edits.append(f"--edits=rename-node old-name={net.graph.main_output} new-name=output")
    kaldi("nnet3-copy", *edits, "written.raw", "kaldi.raw")
    net = nnetbuild.load("kaldi.raw")

    features = utterances[0].numpy()
    vectors = {name: batch[0].numpy() for name, batch in ivectors.items()}
    write_matrices(tmp_path / "x.ark", {"u": features})
    options = ["--use-gpu=no", "--frames-per-chunk=1000"]
    if vectors:
        write_matrices(tmp_path / "i.ark", {"u": vectors["ivector"]}, Writer.vector)
        options.append("--ivectors=ark:i.ark")
    actual = Evaluator(net, torch.device("cpu"))(features, vectors)
    assert actual.std() > 0.01
    written = model_bytes(net)
    (tmp_path / "written.raw").write_bytes(written)
    is_unchanged = written == (tmp_path / "kaldi.raw").read_bytes()
    for model in ["kaldi.raw"] if is_unchanged else ["kaldi.raw", "written.raw"]:
        kaldi("nnet3-compute", *options, model, "ark:x.ark", "ark:y.ark")
        np.testing.assert_allclose(actual, dict(read_table("ark:y.ark"))["u"], atol=1e-3, rtol=0)
    for model in tmp_path.glob("*.raw"):
        model.unlink()


@pytest.mark.parametrize("name", ["final.mdl", "final.txt"])
def test_the_published_model_gives_its_publishers_vectors(name, shared):
    folder = shared / "conformance/models/kaldi-onnx-model1"
    features, ivector, expected = (
        torch.tensor(np.loadtxt(folder / f"{file}.txt", np.float32))[None]
        for file in ("input", "ivector", "output")
    )
    inputs = {"input": features, "ivector": ivector}
    output = nnetbuild.load(folder / name).eval().compute(inputs, frame_subsampling_factor=3)
    torch.testing.assert_close(output["output"], expected, atol=1e-3, rtol=0)
