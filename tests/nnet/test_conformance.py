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


def test_every_network_has_its_facts(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(EXPECTED) >= 199
    for folder, expected in EXPECTED.items():
        make_up_matrices(expected, tmp_path)
        for path in (folder / "final.config", *folder.glob("network.xconfig")):
            facts = json.loads(run_ok("info", path, "--json").out)
            assert [facts[key] for key in FACTS] == [expected[key] for key in FACTS], path


@pytest.mark.parametrize("folder", for_kaldi(), ids=lambda folder: folder.name)
def test_output_equals_kaldi(folder, kaldi, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_up_matrices(EXPECTED[folder], tmp_path)
    kaldi("nnet3-init", folder / "final.config", "kaldi.raw")
    net = nnetbuild.load("kaldi.raw")
    utterances, ivectors = torch.randn(4, 23, net.inputs["input"]), further_inputs(net, 4)
    edges = 0, 0, net.left_context, net.right_context
    padded = torch.nn.functional.pad(utterances, edges, "replicate")
    with measuring_batch_norm(net):  # With zero weights or no statistics, anything would agree.
        for parameter in net.parameters():
            if not parameter.any():
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
        net.compute({"input": padded, **ivectors}, list(net.outputs))
    nnetbuild.save(net, "ours.raw")
    renaming = f"--edits=rename-node old-name={net.graph.main_output} new-name=output"
    kaldi("nnet3-copy", *[renaming] * ("output" not in net.outputs), "ours.raw", "kaldi.raw")
    net = nnetbuild.load("kaldi.raw")

    features, vectors = utterances[0].numpy(), {k: v[0].numpy() for k, v in ivectors.items()}
    write_matrices(tmp_path / "x.ark", {"u": features})
    options = ["--use-gpu=no", "--frames-per-chunk=1000"]
    if vectors:
        write_matrices(tmp_path / "i.ark", {"u": vectors["ivector"]}, Writer.vector)
        options.append("--ivectors=ark:i.ark")
    actual = Evaluator(net, torch.device("cpu"))(features, vectors)
    assert actual.std() > 0.01
    (tmp_path / "ours.raw").write_bytes(written := model_bytes(net))
    is_unchanged = written == (tmp_path / "kaldi.raw").read_bytes()
    for model in ["kaldi.raw"] if is_unchanged else ["kaldi.raw", "ours.raw"]:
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
