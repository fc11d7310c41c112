"""IfDefined, Failover, Round, Switch and recurrence, against Kaldi and against plain loops."""

import copy
import re

import numpy as np
import pytest
import torch
from hypothesis import given, reject
from hypothesis import strategies as st

import nnetbuild
from nnetbuild import InputError
from nnetbuild.io.tables import read_table
from nnetbuild.nnet import inference
from nnetbuild.nnet.inference import Evaluator
from nnetbuild.nnet.plan.lstm_cycle import LstmCycle
from tests.support.commands import run_ok
from tests.support.files import write_matrices
from tests.support.network_checks import assert_runs_on_meta, assert_sharing_changes_nothing
from tests.support.networks import inputs_for, layer, network, wrapped
from tests.support.temporal import temporal_configs


def assert_equals_kaldi(kaldi, folder, net, frames, stride=1, extra=(0, 0)):
    nnetbuild.save(net, folder / "a.raw")
    info = kaldi("nnet3-info", folder / "a.raw")
    context = [int(re.search(rf"{side}-context: (\d+)", info)[1]) for side in ("left", "right")]
    if context[1] > net.right_context + 10:
        reject()  # Kaldi takes a gap that Switch leaves near the left edge for the right edge.
    assert context == [net.left_context, net.right_context]
    features = torch.randn(frames, net.inputs["input"]).numpy()
    write_matrices(folder / "x.ark", {"u": features})
    options = [
        f"--frame-subsampling-factor={stride}",
        "--use-gpu=no",
        "--frames-per-chunk=1000",
        f"--extra-left-context={extra[0]}",
        f"--extra-right-context={extra[1]}",
    ]
    kaldi("nnet3-compute", *options, "a.raw", "ark:x.ark", "ark:y.ark", cwd=folder)
    again = nnetbuild.load(folder / "a.raw")
    actual = Evaluator(again, torch.device("cpu"), stride=stride, extra_context=extra)(features)
    np.testing.assert_allclose(actual, dict(read_table(f"ark:{folder}/y.ark"))["u"], atol=1e-4)


@pytest.mark.slow
@given(
    temporal_configs(),
    st.integers(1, 14),
    st.sampled_from([1, 3]),
    st.sampled_from([(0, 0), (4, 2)]),
)
def test_random_graphs_equal_kaldi(kaldi, tmp_path_factory, config, frames, stride, extra):
    folder = tmp_path_factory.mktemp("temporal")
    assert_equals_kaldi(kaldi, folder, network(config), frames, stride, extra)


@pytest.mark.slow
@given(temporal_configs(), st.integers(1, 5))
def test_gradients_of_random_graphs(config, frames):
    net = network(config).double()
    names = [name for name, _ in net.named_parameters()]

    def forward(x, *parameters):
        return torch.func.functional_call(net, dict(zip(names, parameters, strict=True)), (x,))

    x = inputs_for(net, frames, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(forward, (x, *net.parameters()), fast_mode=True)


@given(temporal_configs(), st.integers(1, 7), st.sampled_from([1, 3]))
def test_hoisting_changes_nothing(config, frames, stride):
    assert_sharing_changes_nothing(config, frames, stride, training=True)


def test_the_x_index_equals_kaldi(kaldi, tmp_path):
    body = layer("blocks", "Distribute", "input-dim=6 output-dim=2", "Offset(input, -1)")
    body += layer("a", "Affine", "input-dim=2 output-dim=3", "blocks")
    last = "Append(Sum(a, ReplaceIndex(a, x, 2)), ReplaceIndex(Offset(blocks, 2, -1), x, 2))"
    assert_equals_kaldi(kaldi, tmp_path, network(wrapped(6, body, last)), 5)
    with pytest.raises(InputError, match="'input' at x = 1"):
        network(wrapped(6, body, "Offset(a, 0, 3)"))


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("periods", [(1, 1), (3, 9)])
def test_statistics_equal_kaldi(periods, stride, kaldi, tmp_path):
    short, long = periods
    options = f"input-dim=2 input-period={short} output-period={long}"
    body = layer("sums", "StatisticsExtraction", options, "Offset(input, 1)")
    options = f"input-dim=5 input-period={long} left-context={2 * long} right-context={long}"
    options += " output-stddevs=true num-log-count-features=1 variance-floor=0.01"
    body += layer("pool", "StatisticsPooling", options, "sums")
    net = network(wrapped(2, body, f"Append(Offset(input, -2), Round(pool, {long}))"))
    assert_equals_kaldi(kaldi, tmp_path, net, 50, stride)


def running_sum(delay):
    source = f"Sum(input, IfDefined(Offset(total, {delay})))"
    return wrapped(1, layer("total", "NoOp", "dim=1", source), "total")


@pytest.mark.parametrize(("delay", "expected"), [(-1, [1, 3, 6, 10]), (2, [4, 6, 3, 4])])
def test_a_running_sum_in_either_direction(delay, expected):
    x = torch.arange(1.0, 5).view(1, 4, 1)
    assert network(running_sum(delay))(x).flatten().tolist() == expected
    assert_runs_on_meta(running_sum(delay))


def test_a_recurrence_advances_by_its_delay():
    net = network(running_sum(-3))
    calls = []
    net.components["total"].register_forward_hook(lambda _, __, y: calls.append(len(y)))
    net(torch.ones(2, 11, 1))
    assert calls == [3, 3, 3, 2]


def test_failover_gives_a_recurrence_its_start():
    body = layer("held", "NoOp", "dim=1", "Sum(input, Failover(Offset(held, -1), Const(10, 1)))")
    assert network(wrapped(1, body, "held"))(torch.ones(1, 3, 1)).flatten().tolist() == [11, 12, 13]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("IfDefined(Offset(a, -1))", "never starts"),
        ("Sum(input, IfDefined(Offset(a, -1)), IfDefined(Offset(a, 1)))", "depends on itself"),
        ("Sum(input, IfDefined(a))", "depend on itself"),
    ],
)
def test_impossible_recurrences(source, message):
    with pytest.raises(InputError, match=rf"net\.config:3: .*{message}"):
        network(wrapped(1, layer("a", "NoOp", "dim=1", source), "a"))(torch.ones(1, 4, 1))


@given(
    kind=st.sampled_from(["fast-lstm-layer", "fast-lstmp-layer", "fast-lstmp-batchnorm-layer"]),
    delay=st.sampled_from([-1, -3, 3, -6]),
    stride=st.sampled_from([1, 3]),
    dropout=st.booleans(),
    decay=st.booleans(),
    frames=st.integers(13, 25),
)
def test_a_fused_lstm_equals_its_components(kind, delay, stride, dropout, decay, frames):
    options = "lstm-nonlinearity-options='self-repair-scale=0' zeroing-interval=4 "
    options += "zeroing-threshold=2 clipping-threshold=3"
    if decay:
        options += " decay-time=10"
    if "lstmp" in kind:
        options += " recurrent-projection-dim=2 non-recurrent-projection-dim=3"
        if dropout:
            options += " dropout-proportion=0.3"
    fused = network(
        f"input name=input dim=3\n{kind} name=lstm cell-dim=6 delay={delay} {options}\n"
        "output name=output input=Append(0, 3)\n"
    ).double()
    x = inputs_for(fused, frames, dtype=torch.float64)
    results = []
    plain = copy.deepcopy(fused)
    plain.optimize = False
    for net in (fused, plain):
        optimizer = nnetbuild.NaturalGradientSGD(net, lr=0.01)
        torch.manual_seed(0)
        leaf = x.clone().requires_grad_()
        y = net.compute({"input": leaf}, frame_subsampling_factor=stride)["output"]
        (5 * y * torch.randn_like(y)).sum().backward()
        optimizer.step()
        results.append([y, leaf.grad, *net.parameters()])
    torch.testing.assert_close(*results)
    operations = fused.plan(("output",), frames, stride).operations
    is_fused = any(isinstance(operation, LstmCycle) for operation in operations)
    assert is_fused or (stride, delay) == (3, -1)


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize(
    ("body", "causal"),
    [
        ("relu-layer name=a dim=5 input=Append(-2,0,1)", True),
        (
            "fast-lstmp-layer name=a cell-dim=8 delay=-3 input=Append(-1,0,2)\n"
            "relu-layer name=b dim=5 input=Append(-3,0,3)\n"
            "gru-layer name=c cell-dim=4 delay=-1\n"
            "affine-layer name=d dim=3 input=Append(Offset(c,5), IfDefined(Offset(input,-7)))",
            True,
        ),
        ("fast-lstm-layer name=a cell-dim=4 delay=3", False),
        ("relu-layer name=a dim=5 input=Append(input, IfDefined(Offset(input,4)))", False),
    ],
)
def test_pieces_and_batches_change_no_output(body, causal, stride, monkeypatch):
    net = network(f"input name=input dim=3\n{body}\noutput name=output\n")
    random = np.random.default_rng(0)
    cpu = torch.device("cpu")
    features = [random.normal(size=(n, 3)).astype(np.float32) for n in (700, 20, 22, 0, 20, 1, 19)]
    monkeypatch.setattr(inference, "_PIECE_FRAMES", 1000)
    expected = list(map(Evaluator(net, cpu, stride=stride, extra_context=(2, 0)), features))
    for name in ("_PIECE_FRAMES", "_RECURRENT_FRAMES"):
        monkeypatch.setattr(inference, name, 100)
    shapes = []
    run = net.run

    def run_and_note_shape(inputs, **options):
        shapes.append(inputs["input"].shape)
        return run(inputs, **options)

    net.run = run_and_note_shape
    evaluate = Evaluator(net, cpu, stride=stride, extra_context=(2, 0))
    for index, output in evaluate.many((n, rows, {}) for n, rows in enumerate(features)):
        np.testing.assert_allclose(output, expected[index], atol=1e-5)
    assert (max(shape[1] for shape in shapes) < 400) == causal
    assert max(shape[0] for shape in shapes) == (4 if causal else 2)


@pytest.mark.parametrize("mode", ["ark", "ark,t"])
def test_a_long_recording_is_written_as_it_is_computed(mode, tmp_path, monkeypatch):
    body = layer("a", "Tanh", "dim=2", "Sum(Offset(input, 1), IfDefined(Offset(a, -3)))")
    (tmp_path / "net.config").write_text(wrapped(2, body, "a"))
    inputs = {key: torch.randn(n, 2).numpy() for key, n in {"a": 9, "b": 700, "c": 5}.items()}
    write_matrices(tmp_path / "x", inputs)
    monkeypatch.setattr(inference, "_RECURRENT_FRAMES", 64)
    monkeypatch.setattr(inference, "_LONGEST_HELD", 100)
    run_ok(
        "compute",
        tmp_path / "net.config",
        f"ark:{tmp_path}/x",
        f"{mode}:{tmp_path}/y",
        "--apply-exp",
    )
    net = nnetbuild.load(tmp_path / "net.config")
    outputs = dict(read_table(f"ark:{tmp_path}/y"))
    assert list(outputs) == list(inputs)
    for key, rows in inputs.items():
        padded = np.pad(rows, ((net.left_context, net.right_context), (0, 0)), "edge")
        np.testing.assert_allclose(
            outputs[key], net(torch.tensor(padded)[None])[0].exp().detach(), atol=1e-5
        )


@pytest.mark.parametrize("kind", ["fast-lstm-layer", "fast-lstmp-layer dropout-proportion=0.3"])
def test_an_lstms_compiled_loops_equal_torchs_operations(kind, monkeypatch):
    """Unlike the components, both repair by the averages of the whole minibatch."""
    repair = "self-repair-scale=0.1 sigmoid-self-repair-threshold=0.25 tanh-self-repair-threshold=1"
    options = f"lstm-nonlinearity-options='{repair}' decay-time=10 clipping-threshold=3"
    net = network(
        f"input name=input dim=3\n{kind} name=lstm cell-dim=20 delay=-3 {options}\n"
        "output name=output\n"
    ).double()
    x = inputs_for(net, 14, dtype=torch.float64)

    def results_of(net):
        torch.manual_seed(0)
        y = net(x)
        (y * torch.randn_like(y)).sum().backward()
        return net.state_dict(), [parameter.grad for parameter in net.parameters()]

    in_loops = results_of(copy.deepcopy(net))
    monkeypatch.setattr("nnetbuild.bypass.conditions.MOST_THREADS", 0)
    torch.testing.assert_close(in_loops, results_of(net))
