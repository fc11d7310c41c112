"""Rewriting 3D convolutions for released Kaldi."""

import os

import numpy as np
import pytest
import torch

import nnetbuild
from nnetbuild.errors import InputError
from nnetbuild.io.tables import read_table
from nnetbuild.nnet.edit.for_kaldi import for_kaldi
from tests.support.commands import run_ok
from tests.support.files import write_matrices
from tests.support.networks import layer, network, splice, wrapped


def random_convolution(random):
    """Two nodes share the component."""
    is_3d = random.random() < 0.8
    channels = random.integers(1, 4) if is_3d else 1
    size = random.integers(1, 6, 3)
    pad = random.choice([0, 0, 1, 2], 3)
    if not is_3d:
        pad[:] = 0
    options = (
        f"num-filters={random.integers(1, 4)} input-num-filters={channels}"
        if is_3d
        else "num-filters=2"
    )
    options += f" input-vectorization-order={random.choice(['zyx', 'yzx'])}"
    for axis, length, margin in zip("xyz", size, pad, strict=True):
        options += f" input-{axis}-dim={length} filt-{axis}-step={random.integers(1, 4)}"
        options += f" filt-{axis}-dim={random.integers(1, length + 2 * margin + 1)}"
        options += f" pad-{axis}-dim={margin}" if is_3d else ""
    offsets = np.arange(size[0])
    kind = "CuDNN3DConvolution" if is_3d else "Convolution"
    body = layer("conv", kind, options, splice("input", offsets - 1))
    body += f"component-node name=again component=conv input={splice('input', -2 * offsets)}\n"
    return wrapped(channels * size[1] * size[2], body, "Append(conv, again)")


@pytest.mark.parametrize("seed", range(int(os.environ.get("NNETBUILD_EXAMPLES", 25))))
def test_kaldi_computes_the_same_from_the_rewrite(seed, kaldi, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(seed)
    net = network(random_convolution(random))
    nnetbuild.save(net, "3d.raw")
    write_matrices(tmp_path / "in.ark", {"u": random.normal(size=(7, net.inputs["input"]))})
    run_ok("copy", "3d.raw", "2d.raw", "--for-kaldi")
    run_ok("compute", "3d.raw", "ark:in.ark", "ark:3d.ark")
    run_ok("compute", "2d.raw", "ark:in.ark", "ark:2d.ark")
    kaldi("nnet3-compute", "--use-gpu=no", "2d.raw", "ark:in.ark", "ark:kaldi.ark")
    expected, *others = (dict(read_table(f"ark:{n}.ark"))["u"] for n in ("3d", "2d", "kaldi"))
    for output in others:
        np.testing.assert_allclose(output, expected, atol=1e-4)


def test_other_networks_are_unchanged():
    net = network(wrapped(3, layer("a", "Affine", "input-dim=3 output-dim=2", "input"), "a"))
    same = for_kaldi(net, "net")
    assert same.graph.nodes == net.graph.nodes
    assert torch.equal(same.components["a"].weight, net.components["a"].weight)


def test_a_layer_without_an_equivalent_is_named():
    options = (
        "input-x-dim=1 input-y-dim=1 input-z-dim=20000 filt-x-dim=1 filt-y-dim=1 filt-z-dim=1 "
        "filt-x-step=1 filt-y-step=1 num-filters=1"
    )
    net = network(wrapped(20000, layer("deep", "Convolution", options, "input"), "deep"))
    with pytest.raises(InputError, match="component 'deep' has no equivalent"):
        for_kaldi(net, "net")
