"""The optimizer: against Kaldi's nnet3-train, on bad input, and as a torch optimizer."""

import copy
import gc

import numpy as np
import pytest
import torch

import nnetbuild
from nnetbuild import DivergenceError, NaturalGradientSGD
from nnetbuild.nnet.components.updatable import FisherOptions
from nnetbuild.nnet.recorder import recorder_of
from nnetbuild.optim.fisher import Sample, next_estimates
from nnetbuild.optim.preconditioning import Task, precondition
from tests.support.components import IN_KALDI, config_of, declared, turn_off
from tests.support.networks import inputs_for, layer, network, relative_error, splice, wrapped

CLASSES = 30
FRAMES = 8
BATCH = 16
STEPS = 20


def head(dim, source, options=""):
    """Return the config lines of an output layer, whose last node is `logprob`."""
    sizes = f"input-dim={dim} output-dim={CLASSES} max-change=0.3"
    return layer("final", "NaturalGradientAffine", f"{sizes} {options}", source) + layer(
        "logprob", "LogSoftmax", f"dim={CLASSES}", "final"
    )


TDNN = wrapped(
    12,
    layer(
        "a1",
        "NaturalGradientAffine",
        "input-dim=36 output-dim=130 max-change=0.2 l2-regularize=0.01",
        splice("input", [-1, 0, 1]),
    )
    + layer("tanh1", "Tanh", "dim=130", "a1")
    + layer("norm1", "BatchNorm", "dim=130", "tanh1")
    + layer(
        "a2",
        "NaturalGradientAffine",
        "input-dim=260 output-dim=40 max-change=0.2 learning-rate-factor=0.5 rank-in=10 alpha=2",
        splice("norm1", [-9, 2]),
    )
    + layer("sigmoid", "Sigmoid", "dim=40", "a2")
    + layer("a3", "Affine", "input-dim=40 output-dim=40 max-change=0.2", "sigmoid")
    + layer("pnorm", "Pnorm", "input-dim=40 output-dim=20", "a3")
    + layer("renorm", "Normalize", "dim=20", "pnorm")
    + head(20, "renorm", "param-stddev=0 bias-stddev=0"),
    "logprob",
)
CNN = wrapped(
    12,
    layer(
        "conv1",
        "Convolution",
        "input-x-dim=5 input-y-dim=6 input-z-dim=2 filt-x-dim=2 filt-y-dim=3 filt-x-step=1 "
        "filt-y-step=1 num-filters=8 input-vectorization-order=yzx bias-stddev=0.1 max-change=0.2",
        splice("input", range(-2, 3)),
    )
    + layer(
        "pool",
        "Maxpooling",
        "input-x-dim=4 input-y-dim=4 input-z-dim=8 pool-x-size=1 pool-y-size=2 pool-z-size=1 "
        "pool-x-step=1 pool-y-step=2 pool-z-step=1",
        "conv1",
    )
    + layer("relu", "RectifiedLinear", "dim=64", "pool")
    + layer("norm", "BatchNorm", "dim=64 block-dim=8", "relu")
    + layer(
        "conv2",
        "Convolution",
        "input-x-dim=4 input-y-dim=2 input-z-dim=8 filt-x-dim=2 filt-y-dim=1 filt-x-step=2 "
        "filt-y-step=1 num-filters=6 max-change=0.2 l2-regularize=0.02",
        "norm",
    )
    + layer("tanh", "Tanh", "dim=24", "conv2")
    + head(48, splice("tanh", [0, 3])),
    "logprob",
)
SHARED_COMPONENT = wrapped(
    12,
    layer("a", "NaturalGradientAffine", "input-dim=12 output-dim=10 max-change=0.2", "input")
    + layer("tanh", "Tanh", "dim=12", "input")
    + "component-node name=b component=a input=tanh\n"
    + head(20, "Append(a, Offset(b, 1))"),
    "logprob",
)


def minibatches(net, steps=STEPS):
    """Yield correlated features, and the labels that a linear teacher gives them."""
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(12, 12, generator=generator)
    teacher = torch.randn(12, CLASSES, generator=generator)
    for _ in range(steps):
        x = inputs_for(net, FRAMES, BATCH, generator=generator) @ mixing / 3
        yield x, (x[:, net.left_context :][:, :FRAMES] @ teacher).argmax(2)


def train(net, optimizer, batches):
    """Take a step of cross-entropy training for each minibatch, and return the last loss."""
    for x, labels in batches:
        optimizer.zero_grad()
        loss = -net(x).gather(2, labels[..., None]).sum()
        loss.backward()
        optimizer.step()
    return loss.item()


def write_examples(path, net, batches):
    """Write the minibatches as an archive of Kaldi's examples, in text form."""

    def indexes(times):
        entries = " ".join(f"<I1> {n} {t} 0" for n in range(BATCH) for t in times)
        return f"<I1V> {BATCH * len(times)} {entries}"

    with path.open("w") as file:
        for number, (x, labels) in enumerate(batches):
            rows = "\n".join(" ".join(row) for row in x.flatten(0, 1).numpy().astype(str))
            targets = " ".join(
                f"dim={CLASSES} [ {label} 1 ]" for label in labels.flatten().tolist()
            )
            times = range(-net.left_context, FRAMES + net.right_context)
            file.write(
                f"batch{number} <Nnet3Eg> <NumIo> 2 <NnetIo> input {indexes(times)} [\n{rows} ]\n"
                f"</NnetIo> <NnetIo> output {indexes(range(FRAMES))} rows={BATCH * FRAMES} "
                f"{targets}\n</NnetIo> </Nnet3Eg>\n"
            )


def trained_by_kaldi(start, kaldi, folder, *options):
    """Return the state dict that nnet3-train reaches from the network `start`."""
    nnetbuild.save(start, folder / "0.raw")
    write_examples(folder / "egs.txt", start, minibatches(start))
    kaldi("nnet3-copy", "--learning-rate=0.02", "0.raw", "start.raw", cwd=folder)
    flags = ["--use-gpu=no", "--max-param-change=0.33", *options]
    kaldi("nnet3-train", *flags, "start.raw", "ark:egs.txt", "end.raw", cwd=folder)
    return nnetbuild.load(folder / "end.raw").state_dict()


def assert_moved_alike(start, net, expected, tolerance=1e-3):
    for name, before in start.named_parameters():
        moved = net.get_parameter(name).detach() - before.detach()
        assert relative_error(moved, expected[name] - before.detach()) < tolerance, name


def sandwich(name, text):
    """The component between two trained layers, so that its input derivative matters too."""
    component = declared(name, text)
    width = component.input_dim or component.output_dim
    below = layer("below", "Affine", f"input-dim=12 output-dim={width} max-change=0.2", "input")
    source = "below"
    if "use-dropout=true" in text:  # Kaldi gives the masks no derivative.
        below = below.replace(f"output-dim={width}", f"output-dim={width - 3}")
        below += layer("masks", "FixedAffine", "input-dim=12 output-dim=3", "input")
        below += layer("gates", "Sigmoid", "dim=3", "masks")
        source = "Append(below, gates)"
        width -= 3
    body = below + layer("c", name.removesuffix("Component"), text, source)
    above = head(component.output_dim + width, "Append(c, below)")
    # These rows have low rank, and a Fisher estimate of more than that is rounding noise.
    return wrapped(12, body + above.replace("NaturalGradient", ""), "logprob")


def assert_trains_as_in_kaldi(start, kaldi, folder, tolerance=1e-3):
    expected = trained_by_kaldi(start, kaldi, folder)
    net = copy.deepcopy(start)
    train(net, NaturalGradientSGD(net, lr=0.02, max_param_change=0.33), minibatches(net))
    assert_moved_alike(start, net, expected, tolerance)


@pytest.mark.parametrize(
    ("name", "text"), [example for example in IN_KALDI if list(declared(*example).parameters())]
)
def test_every_trained_component_equals_nnet3_train(name, text, kaldi, tmp_path):
    start = network(sandwich(name, text))
    turn_off(start, "self_repair_scale", "orthonormal_constraint")  # Kaldi's are random.
    assert_trains_as_in_kaldi(start, kaldi, tmp_path)


@pytest.mark.parametrize("norm_based", [True, False])
def test_clipping_equals_nnet3_train(norm_based, kaldi, tmp_path):
    text = f"dim=8 norm-based-clipping={norm_based} clipping-threshold=0.1 self-repair-scale=0"
    assert_trains_as_in_kaldi(network(sandwich("ClipGradientComponent", text)), kaldi, tmp_path)


@pytest.mark.parametrize("delay", [-3, 1])
def test_a_truncated_recurrence_equals_nnet3_train(delay, kaldi, tmp_path):
    source = f"Append(input, IfDefined(Offset(cut, {delay})))"
    limits = "clipping-threshold=0.2 zeroing-threshold=0.1 zeroing-interval=4 scale=0.9"
    body = (
        layer("a", "NaturalGradientAffine", "input-dim=22 output-dim=10 max-change=0.2", source)
        + layer("tanh", "Tanh", "dim=10", "a")
        + layer(
            "cut", "BackpropTruncation", f"dim=10 {limits} recurrence-interval={abs(delay)}", "tanh"
        )
    )
    assert_trains_as_in_kaldi(
        network(wrapped(12, body + head(10, "tanh"), "logprob")), kaldi, tmp_path
    )


def test_a_wide_lstm_is_close_to_nnet3_train(kaldi, tmp_path):
    # Three rows feed an estimate of rank 20, so rounding matters: Kaldi's own update moves by
    # about 1% when the starting weights change by 1e-7.
    start = network(sandwich("LstmNonlinearityComponent", "cell-dim=24 self-repair-scale=0"))
    assert_trains_as_in_kaldi(start, kaldi, tmp_path, tolerance=0.05)


def test_lstm_self_repair_equals_nnet3_train(kaldi, tmp_path):
    # Every unit is below these thresholds, however the averages are kept.
    text = (
        "cell-dim=4 self-repair-scale=0.05 sigmoid-self-repair-threshold=0.25 "
        "tanh-self-repair-threshold=1"
    )
    assert_trains_as_in_kaldi(network(sandwich("LstmNonlinearityComponent", text)), kaldi, tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("LstmNonlinearityComponent", "cell-dim=6 self-repair-scale=0"),
        ("GruNonlinearityComponent", "cell-dim=6 self-repair-scale=0"),
        ("ScaleAndOffsetComponent", "dim=6"),
        ("LinearComponent", "input-dim=6 output-dim=5"),
    ],
)
def test_a_call_for_each_frame_equals_one_call(name, text):
    whole = network(config_of(name, text))
    stepwise = copy.deepcopy(whole)
    optimizers = [NaturalGradientSGD(net, lr=0.001) for net in (whole, stepwise)]
    for _ in range(3):
        x = inputs_for(whole, 20, 8)
        whole(x).sin().sum().backward()
        sum(stepwise.components["c"](frame).sin().sum() for frame in x.unbind(1)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(stepwise.state_dict(), whole.state_dict(), atol=1e-4, rtol=1e-4)


def test_a_composite_scales_the_rates_of_its_parts():
    text = "num-components=1 component1='type=PerElementScaleComponent dim=1'"
    net = network(config_of("CompositeComponent", f"{text} learning-rate-factor=0.5"))
    net(torch.ones(1, 1, 1)).sum().backward()
    NaturalGradientSGD(net, lr=0.5).step()
    assert net.components["c"].component1.weight.item() == 0.75


@pytest.mark.parametrize(
    ("config", "momentum", "kind"),
    [
        (TDNN, 0, "Convolution"),
        (TDNN, 0.5, "Convolution"),
        (CNN, 0, "Convolution"),
        (CNN, 0, "CuDNN3DConvolution"),
        (SHARED_COMPONENT, 0, "Convolution"),
    ],
    ids=["tdnn", "momentum", "cnn", "3d", "shared"],
)
def test_twenty_steps_equal_nnet3_train(config, momentum, kind, kaldi, tmp_path):
    start = network(config)
    expected = trained_by_kaldi(start, kaldi, tmp_path, f"--momentum={momentum}")

    if kind != "Convolution":
        config = config.replace("=ConvolutionComponent", f"={kind}Component filt-z-step=1")
        for depth in (2, 8):
            config = config.replace(f"z-dim={depth} filt", f"z-dim={depth} filt-z-dim={depth} filt")
    net = network(config)
    net.load_state_dict(start.state_dict())
    optimizer = NaturalGradientSGD(net, lr=0.02, max_param_change=0.33, momentum=momentum)
    train(net, optimizer, minibatches(net))

    assert optimizer.global_max_change_count > 0
    assert sum(optimizer.max_change_counts.values()) > 0
    assert_moved_alike(start, net, expected)
    for name, buffer in net.named_buffers():
        if "norm" in name:
            assert relative_error(buffer, expected[name]) < 1e-3, name


def test_preconditioning_keeps_the_norm_and_damps_the_strong_direction():
    rows = torch.randn(500, 10) * torch.tensor([30.0] + [1.0] * 9)
    sample = Sample(FisherOptions(rank=3, alpha=0.1), {}, [[rows[:, :4], rows[:, 4:]]])
    result = rows.clone()
    result *= precondition([Task(result[None], [sample])])[0]
    assert result.norm().item() == pytest.approx(rows.norm().item(), rel=1e-3)
    assert result[:, 0].std() < result[:, 1].std()


@pytest.mark.parametrize("dim", [1, 2, 50])
@pytest.mark.parametrize("scale", [0, 1e-12, 1, 1e12])
@pytest.mark.parametrize("count", [1, 200])
def test_estimates_stay_sound_on_degenerate_rows(dim, scale, count):
    estimate = {}
    for _ in range(15):
        rows = scale * torch.randn(count, 1) * torch.ones(dim)
        sample = Sample(FisherOptions(rank=20, alpha=4), estimate, [[rows]])
        factors, observations = precondition([Task(rows[None].clone(), [sample])])
        assert factors.isfinite()
        (estimate,) = next_estimates(observations)
    basis = estimate["basis"]
    torch.testing.assert_close(basis @ basis.T, torch.eye(len(basis)), atol=1e-4, rtol=0)


def test_natural_gradient_speeds_up_an_ill_conditioned_convolution():
    options = (
        "input-x-dim=3 input-y-dim=8 input-z-dim=1 filt-x-dim=2 filt-y-dim=4 filt-x-step=1 "
        "filt-y-step=1 num-filters=8 use-natural-gradient=true alpha-in=0.1"
    )
    config = wrapped(8, layer("c", "Convolution", options, splice("input", [0, 1, 2])), "c")
    teacher = network(config)
    start = network(config)
    x = inputs_for(start, 20, 8) + 10 * torch.randn(8, 1, 1)
    distances = {}
    for enabled in (True, False):
        net = copy.deepcopy(start)
        optimizer = NaturalGradientSGD(net, 1, max_param_change=0.1, natural_gradient=enabled)
        for _ in range(60):
            optimizer.zero_grad()
            (net(x) - teacher(x).detach()).square().sum().backward()
            optimizer.step()
        distances[enabled] = (net.components["c"].weight - teacher.components["c"].weight).norm()
    assert distances[True] < 0.5 * distances[False]


def test_the_interface_example():
    net = network(TDNN)
    reference = copy.deepcopy(net)
    train(reference, NaturalGradientSGD(reference, lr=0.002), minibatches(net, 1))
    ((x, labels),) = minibatches(net, 1)
    loss = -net(x).gather(2, labels[..., None]).sum()
    optimizer = NaturalGradientSGD(net, lr=0.002, max_param_change=2.0)  # After the forward pass.
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    torch.testing.assert_close(net.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_accumulating_equals_one_large_minibatch():
    net = network(SHARED_COMPONENT.replace("max-change=0.2", "l2-regularize=0.1"))
    whole = copy.deepcopy(net)
    train(whole, NaturalGradientSGD(whole, lr=0.01), minibatches(net, 3))
    optimizer = NaturalGradientSGD(net, lr=0.01)
    for x, labels in minibatches(net, 3):
        net(x).sum().backward()
        net.zero_grad()  # Must forget the rows too.
        for part in (slice(0, 5), slice(5, None)):
            (-net(x[part]).gather(2, labels[part, :, None]).sum()).backward()
        optimizer.step()
    torch.testing.assert_close(net.state_dict(), whole.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("at_step", [0, 3])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_minibatch_leaves_no_trace(at_step, poison):
    net = network(CNN.replace("num-filters=8", "num-filters=8 use-natural-gradient=true"))
    clean = copy.deepcopy(net)
    batches = list(minibatches(net, 6))
    train(clean, NaturalGradientSGD(clean, lr=0.01), batches)
    x, labels = batches[0]
    batches.insert(at_step, (x * poison, labels))
    optimizer = NaturalGradientSGD(net, lr=0.01)
    train(net, optimizer, batches)
    assert optimizer.skipped_steps == 1
    torch.testing.assert_close(net.state_dict(), clean.state_dict(), rtol=0, atol=0)


def test_persistent_bad_updates_name_the_component():
    net = network(TDNN)
    batches = [(x * np.nan, labels) for x, labels in minibatches(net, 10)]
    with pytest.raises(DivergenceError, match=r"went wrong is 'a1'.*learning rate"):
        train(net, NaturalGradientSGD(net), batches)


def test_state_dict_restores_exactly():
    net = network(TDNN)
    batches = list(minibatches(net, 8))
    optimizer = NaturalGradientSGD(net, lr=0.01, momentum=0.5)
    train(net, optimizer, batches[:4])
    resumed = copy.deepcopy(net)
    second = NaturalGradientSGD(resumed)
    second.load_state_dict(optimizer.state_dict())
    assert train(net, optimizer, batches[4:]) == train(resumed, second, batches[4:])
    assert second.steps == 8


def test_other_optimizers_work_and_nothing_is_recorded_for_them():
    net = network(CNN)
    NaturalGradientSGD(net)
    gc.collect()
    assert recorder_of(net) is None
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    first = train(net, optimizer, minibatches(net, 1))
    assert train(net, optimizer, minibatches(net)) < 0.8 * first


def test_an_idle_optimizer_does_not_collect_rows():
    net = network(TDNN)
    idle = NaturalGradientSGD(net)
    train(net, torch.optim.Adam(net.parameters()), minibatches(net, 5))
    assert {len(rows) for rows in recorder_of(net).rows.values()} == {1}
    assert idle.steps == 0


def test_a_network_and_its_optimizer_can_be_copied():
    net = network(TDNN)
    batches = list(minibatches(net, 4))
    optimizer = NaturalGradientSGD(net, lr=0.01)
    train(net, optimizer, batches[:2])
    net_copy, optimizer_copy = copy.deepcopy((net, optimizer))
    assert train(net_copy, optimizer_copy, batches[2:]) == train(net, optimizer, batches[2:])


def test_frozen_and_foreign_parameters():
    net = network(SHARED_COMPONENT)
    net.components["a"].requires_grad_(False)
    model = torch.nn.Sequential(torch.nn.Linear(12, 12), net)
    before = copy.deepcopy(model.state_dict())
    optimizer = NaturalGradientSGD(model, lr=0.01)
    train(model, optimizer, minibatches(net, 2))
    moved = {name for name, value in model.state_dict().items() if not value.equal(before[name])}
    assert moved == {"0.weight", "0.bias", "1.components.final.weight", "1.components.final.bias"}


@pytest.mark.parametrize("constraint", [1.0, -1.0])
def test_orthonormal_constraint(constraint):
    options = f"input-dim=12 output-dim=5 orthonormal-constraint={constraint}"
    net = network(wrapped(12, layer("a", "Affine", options, "input") + head(5, "a"), "logprob"))
    train(net, NaturalGradientSGD(net, lr=1e-7), minibatches(net, 100))
    singular = torch.linalg.svdvals(net.components["a"].weight.detach())
    assert singular.max() / singular.min() < 1.001
    assert constraint < 0 or singular.mean().item() == pytest.approx(1, abs=1e-3)
