"""Kaldi's published networks. NNETBUILD_CONFORMANCE=all runs every one of them against Kaldi."""

import json
import os

import numpy as np
import pytest
import torch

import nnetbuild
from helpers import ROOT, inputs_for, run_ok, write_matrices, write_matrix
from nnetbuild.io.tables import read_table
from nnetbuild.io.writer import Writer
from nnetbuild.nnet.files import model_bytes
from nnetbuild.nnet.inference import Evaluator

FACTS = "left_context", "right_context", "num_parameters", "modulus", "inputs", "outputs"
EXPECTED = {
    path.parent: json.loads(path.read_text())
    for kind in ("xconfig", "legacy")
    for path in sorted(ROOT.parent.glob(f"shared/conformance/{kind}/*/expected.json"))
}


def for_kaldi():
    """Unless all are asked for, the smallest networks that between them have every type."""
    runnable = [folder for folder, facts in EXPECTED.items() if "stock_kaldi_error" not in facts]
    if os.environ.get("NNETBUILD_CONFORMANCE") == "all":
        return runnable
    chosen, covered = [], set()
    for folder in sorted(runnable, key=lambda folder: EXPECTED[folder]["num_parameters"]):
        if not covered.issuperset(EXPECTED[folder]["component_types"]):
            covered.update(EXPECTED[folder]["component_types"])
            chosen.append(folder)
    return chosen


def make_up_matrices(facts, folder):
    random = np.random.default_rng(0)
    for name, shape in facts["matrices"].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        noise = random.standard_normal(shape, np.float32) / shape[-1] ** 0.5
        write_matrix(folder / name, noise + (len(shape) == 1))


def test_every_network_has_its_facts(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(EXPECTED) >= 199
    for folder, expected in EXPECTED.items():
        make_up_matrices(expected, tmp_path)
        facts = json.loads(run_ok("info", folder / "final.config", "--json").out)
        assert [facts[key] for key in FACTS] == [expected[key] for key in FACTS], folder


def further_inputs(net, batch):
    return {name: torch.randn(batch, dim) for name, dim in net.inputs.items() if name != "input"}


@pytest.mark.parametrize("folder", for_kaldi(), ids=lambda folder: folder.name)
def test_output_equals_kaldi(folder, kaldi, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_up_matrices(EXPECTED[folder], tmp_path)
    kaldi("nnet3-init", folder / "final.config", "kaldi.raw")
    net = nnetbuild.load("kaldi.raw")
    with torch.no_grad():  # Zero weights, or batch norm without statistics, would prove nothing.
        for parameter in net.parameters():
            if not parameter.any():
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
        net.compute({"input": inputs_for(net, 12, 3), **further_inputs(net, 3)}, list(net.outputs))
    nnetbuild.save(net, "ours.raw")
    kaldi("nnet3-copy", "ours.raw", "kaldi.raw")
    net = nnetbuild.load("kaldi.raw")

    features, vectors = torch.randn(23, net.inputs["input"]).numpy(), further_inputs(net, 1)
    write_matrices(tmp_path / "x.ark", {"u": features})
    options = ["--use-gpu=no", "--frames-per-chunk=1000"]
    if vectors:
        write_matrices(tmp_path / "i.ark", {"u": vectors["ivector"][0]}, Writer.vector)
        options.append("--ivectors=ark:i.ark")
    actual = Evaluator(net, torch.device("cpu"))(features, {k: v[0] for k, v in vectors.items()})
    assert actual.std() > 0.01
    nnetbuild.save(net, "ours.raw")
    is_unchanged = model_bytes(net) == (tmp_path / "kaldi.raw").read_bytes()
    for model in ["kaldi.raw"] if is_unchanged else ["kaldi.raw", "ours.raw"]:
        kaldi("nnet3-compute", *options, model, "ark:x.ark", "ark:y.ark")
        np.testing.assert_allclose(actual, dict(read_table("ark:y.ark"))["u"], atol=1e-3, rtol=0)
    for model in tmp_path.glob("*.raw"):
        model.unlink()
