"""Convolutions and pooling over volumes, against direct computations of the same."""

import itertools
import json
import math
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nnetbuild
from nnetbuild.nnet.frames import Piece, join
from tests.support.commands import run_ok
from tests.support.files import write_matrix
from tests.support.networks import inputs_for, layer, network, splice, wrapped


def triples(low, high):
    number = st.integers(low, high)
    return st.tuples(number, number, number)


def options_of(size, extent, step, pad=(), **others):
    """Return a config line's options. An axis that a tuple leaves out gets no option."""
    axes = {"input-{}-dim": size, "filt-{}-dim": extent, "filt-{}-step": step, "pad-{}-dim": pad}
    pairs = [
        (key.format(axis), value)
        for key, values in axes.items()
        for axis, value in zip("xyz", values, strict=False)
    ]
    pairs += [(key.replace("_", "-"), value) for key, value in others.items()]
    return " ".join(f"{key}={value}" for key, value in pairs)


def single(kind, dim, options):
    return network(wrapped(dim, layer("c", kind, options, "input"), "c"))


def direct_convolution(row, weight, bias, size, extent, step, pad, channels, order):
    """Return the output for one row, with a dot product for each patch and filter."""
    x, y, z = size
    volume = row.reshape(channels, x, y, z)
    if order == "yzx":
        volume = row.reshape(channels, x, z, y).swapaxes(2, 3)
    volume = np.pad(volume, [(0, 0)] + [(zeros, zeros) for zeros in pad])
    starts = (
        range(0, n - f + 1, s) for n, f, s in zip(volume.shape[1:], extent, step, strict=True)
    )
    patches = [
        volume[:, i : i + extent[0], j : j + extent[1], k : k + extent[2]].ravel()
        for i, j, k in itertools.product(*starts)
    ]
    return (np.array(patches) @ weight.T + bias).ravel()


@given(
    triples(1, 7),
    triples(1, 5),
    triples(1, 4),
    st.just((0, 0, 0)) | triples(0, 2),
    st.sampled_from([1, 2, 9]),
    st.sampled_from([1, 3, 20]),
    st.sampled_from(["zyx", "yzx"]),
)
def test_equals_numpy(size, extent, step, pad, channels, filters, order):
    extent = [min(f, n + 2 * p) for f, n, p in zip(extent, size, pad, strict=True)]
    options = options_of(
        size,
        extent,
        step,
        pad=pad,
        input_num_filters=channels,
        num_filters=filters,
        input_vectorization_order=order,
    )
    net = single("CuDNN3DConvolution", channels * math.prod(size), options)
    weight, bias = (parameter.detach().numpy() for parameter in net.parameters())
    x = inputs_for(net, 2, 2)
    for row, output in zip(x.flatten(0, 1).numpy(), net(x).flatten(0, 1).detach(), strict=True):
        expected = direct_convolution(row, weight, bias, size, extent, step, pad, channels, order)
        np.testing.assert_allclose(output, expected, atol=1e-4)


@given(triples(1, 7), triples(1, 4), triples(1, 3), st.booleans())
def test_pooling_equals_torch(size, extent, step, with_gradient):
    extent = [min(f, n) for f, n in zip(extent, size, strict=True)]
    options = options_of(size, extent, step).replace("filt", "pool")
    for axis in "xyz":
        options = options.replace(f"pool-{axis}-dim", f"pool-{axis}-size")
    net = single("Maxpooling", math.prod(size), options)
    x = inputs_for(net, requires_grad=with_gradient)
    expected = torch.nn.functional.max_pool3d(x.unflatten(2, size), extent, step).flatten(2)
    assert torch.equal(net(x), expected)


@given(triples(3, 6), triples(1, 3), triples(1, 2), st.sampled_from(["zyx", "yzx"]))
def test_equals_convolution_component(size, extent, step, order):
    common = {"num_filters": 3, "input_vectorization_order": order, "max_change": 0.5}
    results = []
    for kind, options in (
        ("Convolution", options_of(size, extent[:2], step[:2], **common)),
        ("CuDNN3DConvolution", options_of(size, (*extent[:2], size[2]), step, **common)),
    ):
        torch.manual_seed(0)
        net = single(kind, math.prod(size), options)
        x = inputs_for(net, requires_grad=True)
        y = net(x)
        y.square().sum().backward()
        nnetbuild.NaturalGradientSGD(net, lr=0.01).step()
        results.append([y, x.grad, *net.parameters()])
    torch.testing.assert_close(*results)


def test_a_single_filter_has_a_gradient():
    net = single(
        "CuDNN3DConvolution", 40, options_of((5, 4, 2), (3, 3, 2), (1, 1, 1), num_filters=1)
    )
    net.double()(inputs_for(net, dtype=torch.float64)).sum().backward()
    assert net.components["c"].bias.grad.item() == 3 * 4 * 6


def test_dimensions_with_channels_and_strides():
    options = options_of((16, 11, 11), (2, 5, 10), (1, 2, 2), input_num_filters=5, num_filters=10)
    net = single("CuDNN3DConvolution", 9680, options.replace("step", "stride"))
    assert net.outputs == {"output": 600}
    assert net.components["c"].weight.std().item() == pytest.approx(500**-0.5, rel=0.05)


def test_matrix_gives_the_filters(tmp_path):
    matrix = np.arange(10.0).reshape(2, 5)
    write_matrix(tmp_path / "filters.mat", matrix)
    options = options_of((2, 2, 1), (2, 2, 1), (1, 1, 1), matrix=tmp_path / "filters.mat")
    y = single("CuDNN3DConvolution", 4, options)(torch.ones(1, 1, 4))
    assert y.flatten().tolist() == matrix.sum(1).tolist()


@pytest.mark.parametrize(("depth", "has_tags"), [(4, False), (2, True)])
def test_z_tags_are_written_only_where_needed(depth, has_tags, tmp_path):
    net = single("Convolution", 16, options_of((2, 2, 4), (2, 2, depth), (1, 1, 1), num_filters=2))
    nnetbuild.save(net, tmp_path / "a.txt", binary=False)
    assert ("<FiltZDim>" in (tmp_path / "a.txt").read_text()) == has_tags
    assert nnetbuild.load(tmp_path / "a.txt").outputs == net.outputs


def test_natural_gradient_survives_a_file_that_kaldi_reads(kaldi, tmp_path):
    options = options_of((2, 4, 1), (2, 2), (1, 1), num_filters=4, use_natural_gradient="true")
    nnetbuild.save(single("Convolution", 8, options + " rank-in=2"), tmp_path / "a.raw")
    assert "ConvolutionComponent" in kaldi("nnet3-info", tmp_path / "a.raw")
    assert nnetbuild.load(tmp_path / "a.raw").components["c"].natural_gradient().input.rank == 2


@pytest.fixture
def switchboard(shared, tmp_path):
    folder = shutil.copytree(shared / "conformance/legacy/swbd-tdnn_3dcnn", tmp_path / "swbd")
    folder.chmod(0o755)
    expected = json.loads((folder / "expected.json").read_text())
    random = np.random.default_rng(0)
    for name, shape in expected["matrices"].items():
        write_matrix(folder / name, random.normal(size=shape) / 6 + (len(shape) == 1))
    return folder, expected


def test_switchboard_has_its_facts(switchboard):
    folder, expected = switchboard
    facts = json.loads(run_ok("info", folder / "final.config", "--json").out)
    for key in ("left_context", "right_context", "num_parameters", "modulus", "inputs", "outputs"):
        assert facts[key] == expected[key]
    nodes = {node.get("component"): node for node in facts["nodes"]}
    for name, known in expected["convolutions"].items():
        node = nodes[name]
        assert list(node["shape"].values()) == [*known["output_xyz"], known["num_filters"]]
        assert node["num_parameters"] == known["num_parameters"]
    layered = nnetbuild.load(*(folder / name for name in expected["sequence"]))
    assert layered.num_parameters == expected["num_parameters"]


def test_switchboard_trains(switchboard):
    net = nnetbuild.load(switchboard[0] / "final.config")
    optimizer = nnetbuild.NaturalGradientSGD(net, lr=0.002)
    x = inputs_for(net, 2, 2)
    ivector = torch.randn(2, 100)
    labels = torch.randint(3456, (2, 2, 1))
    first_filters = net.components["L0_conv"].weight.detach().clone()
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        loss = -net(x, ivector=ivector).gather(2, labels).sum()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 1
    assert not torch.equal(net.components["L0_conv"].weight, first_filters)


@pytest.mark.parametrize("x_step", [1, 2])
def test_few_filters_that_stride_along_z(x_step):
    options = (
        "input-x-dim=5 input-y-dim=6 input-z-dim=40 filt-x-dim=2 filt-y-dim=3 filt-z-dim=12 "
        f"filt-x-step={x_step} filt-y-step=2 filt-z-step=12 num-filters=2"
    )
    body = layer("c", "CuDNN3DConvolution", options, splice("input", range(0, 10, 2)))
    net = network(wrapped(240, body, "c"))
    x = torch.randn(2, 12, 240)
    conv = net.components["c"]
    windows = x.unfold(1, 9, 1)[..., ::2].transpose(2, 3).reshape(-1, 1, 5, 6, 40)
    filters = conv.weight.view(2, 1, 2, 3, 12)
    expected = torch.nn.functional.conv3d(windows, filters, conv.bias, (x_step, 2, 12))
    for optimize in (True, False):
        net.optimize = optimize
        torch.testing.assert_close(net(x), expected.movedim(1, 4).reshape(2, 4, -1))


@given(
    spacing=st.integers(1, 3),
    stride=st.integers(1, 3),
    heights=st.sets(st.integers(-2, 2), min_size=1).filter(lambda set: min(set) <= 0 <= max(set)),
    subsampling=st.integers(1, 2),
    height_out=st.integers(1, 3),
)
def test_filters_moved_along_time_equal_filters_on_splices(
    spacing, stride, heights, subsampling, height_out
):
    options = (
        f"num-filters-in=2 num-filters-out=3 height-in=5 height-out={height_out} "
        f"height-subsample-out={subsampling} time-offsets={-spacing},0,{spacing} "
        f"height-offsets={','.join(map(str, sorted(heights)))}"
    )
    net = network(wrapped(10, layer("c", "TimeHeightConvolution", options, "input"), "c"))
    conv = net.components["c"]
    source = torch.randn(16, 2, 10, requires_grad=True)
    starts = range(1, 1 + 3 * spacing, spacing)
    pieces = [Piece(source, slice(start, start + 7, stride)) for start in starts]
    results = []
    for output in (conv.forward_pieces(pieces), conv(join(pieces))):
        gradients = torch.autograd.grad(output.square().sum(), [source, conv.weight, conv.bias])
        results.append((output, *gradients))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
