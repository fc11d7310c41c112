"""The tuned path against the plain one, against Kaldi, and against the definitions."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nnetbuild
from nnetbuild.io.tables import read_table
from nnetbuild.nnet.inference import Evaluator
from nnetbuild.nnet.plan.fused_layer import FusedLayer
from nnetbuild.nnet.plan.lowering import Action
from tests.support.files import write_matrices
from tests.support.network_checks import assert_sharing_changes_nothing
from tests.support.networks import inputs_for, layer, network, splice, wrapped
from tests.support.strategies import convolutional_configs, descriptors

CPU = torch.device("cpu")


@pytest.mark.parametrize("effort", [1, pytest.param(5, marks=pytest.mark.slow)])
def test_sharing_changes_no_output_gradient_or_statistic(effort):
    @settings(max_examples=effort * settings().max_examples)
    @given(
        config=convolutional_configs(),
        frames=st.integers(1, 9),
        stride=st.sampled_from([1, 1, 2, 3, 5]),
        training=st.booleans(),
    )
    def check(config, frames, stride, training):
        assert_sharing_changes_nothing(config, frames, stride, training)

    check()


@st.composite
def rectified_layers(draw):
    dropout = draw(st.sampled_from(["", "dropout-proportion=0", "continuous=true", "block-dim=2"]))
    body = (
        layer("first", "Affine", "input-dim=4 output-dim=6", "input")
        + layer("affine", "Tdnn", "input-dim=6 output-dim=6 time-offsets=-1,1", "first")
        + layer("relu", "RectifiedLinear", "dim=6 self-repair-scale=0.1", "affine")
        + layer(
            "norm",
            "BatchNorm",
            f"dim=6 block-dim={draw(st.sampled_from([2, 6]))} target-rms=2",
            "relu",
        )
    )
    last = "norm"
    if dropout:
        body += layer("drop", "GeneralDropout", f"dim=6 {dropout}", last)
        last = "drop"
    bypasses = ["", "first", "Scale(0.66, Offset(first, 2))", "Round(first, 2)", "affine", "relu"]
    if bypass := draw(st.sampled_from([*bypasses, "ReplaceIndex(first, t, 0)"])):
        body += layer("sum", "NoOp", "dim=6", f"Sum({bypass}, {last})")
        last = "sum"
    return wrapped(4, body, last), bypass != "relu"


@given(rectified_layers(), st.integers(1, 40), st.sampled_from([1, 2, 3]), st.booleans())
def test_a_fused_layer_changes_nothing(drawn, frames, stride, training):
    config, is_fusable = drawn
    net = assert_sharing_changes_nothing(config, frames, stride, training)
    operations = net.plan(("output",), frames, stride).operations
    assert not is_fusable or [type(operation) for operation in operations[2:-1]] == [FusedLayer]


def test_a_hook_on_a_member_of_a_fused_layer_is_called():
    body = layer("relu", "RectifiedLinear", "dim=4", "input")
    body += layer("norm", "BatchNorm", "dim=4", "relu")
    net = network(wrapped(4, body, "norm"))
    seen = []
    net.components["relu"].register_forward_hook(lambda _, __, output: seen.append(output))
    x = inputs_for(net)
    net.train()(x)
    torch.testing.assert_close(seen, [x.relu().transpose(0, 1)])


def test_channels_are_shared_too():
    body = layer("other", "Tanh", "dim=4", "input") + layer(
        "conv",
        "CuDNN3DConvolution",
        "input-x-dim=4 input-y-dim=2 input-z-dim=2 filt-x-dim=2 filt-y-dim=2 filt-z-dim=1 "
        "filt-x-step=1 filt-y-step=1 filt-z-step=1 input-num-filters=2 num-filters=3 pad-y-dim=1",
        f"Append({splice('input', range(4))}, {splice('other', range(-1, 3))})",
    )
    net = assert_sharing_changes_nothing(wrapped(4, body, "conv"), 5, 1, training=True)
    assert net.plan(("output",), 5, 1).operations[1].instruction.action is Action.SWEEP


@pytest.mark.slow
@given(convolutional_configs(for_kaldi=True), st.integers(1, 12), st.sampled_from([1, 3]))
def test_random_networks_equal_kaldi(kaldi, tmp_path_factory, config, frames, stride):
    folder = tmp_path_factory.mktemp("random")
    net = network(config)
    net(inputs_for(net, 20))
    nnetbuild.save(net, folder / "a.raw")
    features = torch.randn(frames, net.inputs["input"]).numpy()
    write_matrices(folder / "x.ark", {"u": features})
    options = "--use-gpu=no", f"--frame-subsampling-factor={stride}"
    kaldi("nnet3-compute", *options, "a.raw", "ark:x.ark", "ark:y.ark", cwd=folder)
    expected = dict(read_table(f"ark:{folder}/y.ark"))["u"]
    actual = Evaluator(net, CPU, stride=stride)(features)
    np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=1e-3)
    info = kaldi("nnet3-info", folder / "a.raw")
    assert f"left-context: {net.left_context}\nright-context: {net.right_context}\n" in info
    assert f"num-parameters: {net.num_parameters}\n" in info


@given(st.lists(descriptors(["input", "other"]), min_size=1, max_size=3), st.integers(-2, 2))
def test_descriptors_mean_what_they_say(parts, shift):
    text = f"Offset(Append(Offset(input, -20), {', '.join(parts)}, Offset(input, 20)), {shift})"
    net = network(wrapped(2, layer("other", "Tanh", "dim=2", "input"), text))
    x = inputs_for(net, 4, 1)

    def frame(t):
        return x[0, net.left_context + t]

    meaning = {
        "input": frame,
        "other": lambda t: frame(t).tanh(),
        "t": None,
        "Append": lambda *inner: lambda t: torch.cat([part(t) for part in inner]),
        "Sum": lambda *inner: lambda t: sum(part(t) for part in inner),
        "Offset": lambda inner, offset: lambda t: inner(t + offset),
        "Scale": lambda factor, inner: lambda t: factor * inner(t),
        "Const": lambda value, dim: lambda t: torch.full((dim,), value),
        "ReplaceIndex": lambda inner, _, value: lambda t: inner(value),
    }
    expected = torch.stack([eval(text, meaning)(t) for t in range(4)])
    torch.testing.assert_close(net(x)[0], expected)
    written = str(net.graph.nodes["output"].input)
    torch.testing.assert_close(torch.stack([eval(written, meaning)(t) for t in range(4)]), expected)


def test_benchmark_cnn_never_makes_a_window(shared):
    net = nnetbuild.load(shared / "benchmark-nets/cnn.config")
    for training in (True, False):
        plan = net.train(training).plan(("output",), 100, 1)
        actions = {
            op.instruction.node.name: (op.instruction.action, len(op.frames))
            for op in plan.operations
        }
        assert actions["conv1"] == actions["pool1"] == (Action.SWEEP, 107)
        assert actions["conv2"] == (Action.SWEEP, 105)
        assert actions["relu2"] == (Action.SHARED, 105)


def test_only_needed_frames_are_computed():
    body = layer("a", "Tanh", "dim=1", "input") + layer("unused", "Tanh", "dim=1", "input")
    plan = network(wrapped(1, body, splice("a", [-7, 2]))).plan(("output",), 4, 3)
    assert {op.instruction.node.name: list(op.frames) for op in plan.operations} == {
        "a": [-7, -4, 2, 5],
        "output": [0, 3],
    }


@pytest.mark.parametrize("stride", [1, 3])
def test_wide_splices_read_in_place(stride):
    body = layer("c", "Affine", "input-dim=390 output-dim=4", splice("input", [-2, 0, 1]))
    net = network(wrapped(130, body, "c"))
    x = inputs_for(net, 7, requires_grad=True)
    weight, bias = net.parameters()
    spliced = torch.cat([x[:, :-3], x[:, 2:-1], x[:, 3:]], dim=2)[:, ::stride]
    results = [
        [y, *torch.autograd.grad(y.square().sum(), [x, weight, bias])]
        for y in (
            net.compute({"input": x}, frame_subsampling_factor=stride)["output"],
            spliced @ weight.T + bias,
        )
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("extra", ["input", "ReplaceIndex(input, t, 0)"])
def test_long_utterances_equal_one_piece(stride, extra):
    net = network(wrapped(2, "", f"Append(Offset(input, -3), Offset(input, 2), {extra})"))
    features = torch.randn(2000, 2).numpy()
    padded = torch.tensor(np.pad(features, [(3, 2), (0, 0)], "edge"))
    assert np.array_equal(
        Evaluator(net, CPU, stride=stride)(features), net(padded[None])[0, ::stride]
    )
