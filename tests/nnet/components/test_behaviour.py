"""What particular components do in training: masks, clipping, statistics and self-repair."""

import pytest
import torch

from nnetbuild.nnet.files.sources import model_bytes
from tests.support.components import config_of, used
from tests.support.networks import inputs_for, layer, network, wrapped


def alone(kind, text):
    """Return a network of one component."""
    return network(config_of(f"{kind}Component", text))


@pytest.mark.parametrize("options", ["", "block-dim=2 target-rms=0.5", "add-log-stddev=true"])
@pytest.mark.parametrize(("source", "dim"), [("input", 4), ("Append(Offset(input, -1), input)", 8)])
def test_renorm_without_gradients_is_the_same_and_spares_its_input(options, source, dim):
    net = network(
        "input-node name=input dim=4\n"
        + layer("renorm", "Normalize", f"dim={dim} {options}", source)
        + "output-node name=output input=Append(renorm, input)\n"
    )
    x = torch.randn(2, 6, 4)
    x[0, :2] = 0
    expected = net(x.clone().requires_grad_())
    with torch.no_grad():
        assert torch.equal(net(x), expected)


def test_dropout_keeps_values_unscaled_in_training():
    net = network(
        wrapped(100, layer("c", "Dropout", "dim=100 dropout-proportion=0.3", "input"), "c")
    )
    y = net(torch.ones(1, 200, 100))
    assert set(y.unique().tolist()) == {0, 1}
    assert y.mean() == pytest.approx(0.7, abs=0.02)


def test_general_dropout_shares_its_mask_across_time_and_blocks():
    y = alone("GeneralDropout", "dim=40 block-dim=20 time-period=3")(torch.ones(50, 6, 40))
    assert set(y.unique().tolist()) == {0, 2}
    assert torch.equal(y[..., :20], y[..., 20:])
    assert torch.equal(y[:, 0], y[:, 2])
    assert not torch.equal(y[:, 2], y[:, 3])


@pytest.mark.parametrize(
    ("kind", "options", "kept"),
    [
        ("GeneralDropout", "dim=40 specaugment-max-proportion=0.5 specaugment-max-regions=3", 0.75),
        ("GeneralDropout", "dim=40 continuous=true", 1),
        ("SpecAugmentTimeMask", "dim=40 zeroed-proportion=0.2 time-mask-max-frames=20", 0.8),
        ("DropoutMask", "output-dim=40 dropout-proportion=0.3", 0.7),
    ],
)
def test_masks_keep_their_share(kind, options, kept):
    y = alone(kind, options)(torch.ones(400, 200, 40))
    assert y.mean().item() == pytest.approx(kept, abs=0.03)
    assert y.std() > 0.3


def test_a_dropout_mask_never_drops_both_gates():
    assert alone("DropoutMask", "output-dim=3")(torch.ones(10, 100, 3))[..., :2].sum(2).min() == 1


def test_no_op_scales_the_derivative():
    net = network(wrapped(2, layer("c", "NoOp", "dim=2 backprop-scale=0.25", "input"), "c"))
    x = inputs_for(net, requires_grad=True)
    net(x).sum().backward()
    assert torch.equal(net(x), x)
    assert torch.equal(x.grad, torch.full_like(x, 0.25))


def test_batch_norm_ignores_a_minibatch_that_is_not_finite():
    net = used("BatchNormComponent", "dim=6")
    before = model_bytes(net)
    net(inputs_for(net) * torch.inf)
    assert model_bytes(net) == before


def test_batch_norm_in_test_mode_stays_frozen():
    net = used("BatchNormComponent", "dim=6 test-mode=true")
    assert net.components["c"].count == 0


@pytest.mark.parametrize("kind", ["RectifiedLinear", "Sigmoid", "Tanh"])
def test_self_repair_leads_saturated_units_back(kind):
    net = network(wrapped(3, layer("c", kind, "dim=3 self-repair-scale=0.01", "input"), "c"))
    x = (inputs_for(net, 50) / 2 + torch.tensor([-20.0, 0, 20])).requires_grad_()
    (net(x) * 0).sum().backward()
    torch.testing.assert_close(x.grad, 0.01 * torch.tensor([-1, 0, 1]).expand_as(x))


@pytest.mark.parametrize(
    ("kind", "dim", "column"),
    [("LstmNonlinearity", 15, 6), ("GruNonlinearity", 12, 6), ("OutputGruNonlinearity", 9, 3)],
)
def test_self_repair_leads_saturated_cells_back(kind, dim, column):
    net = alone(kind, "cell-dim=3 param-stddev=0 self-repair-scale=0.01")
    x = torch.zeros(2, 5, dim)
    x[..., column : column + 3] = torch.tensor([-20.0, 0, 20])
    (net(x.requires_grad_()) * 0).sum().backward()
    torch.testing.assert_close(x.grad, x.detach() / 20 * 0.01)
    x.grad = None
    (net.eval()(x) * 0).sum().backward()
    assert not x.grad.any()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("clipping-threshold=1", [[1, -1], [0.3, 0.4]]),
        ("clipping-threshold=1 norm-based-clipping=true", [[0.6, -0.8], [0.3, 0.4]]),
        ("clipping-threshold=0", [[0.0, 0], [0, 0]]),
    ],
)
def test_clipping(options, expected):
    x = torch.randn(1, 2, 2, requires_grad=True)
    alone("ClipGradient", f"dim=2 {options}")(x).backward(torch.tensor([[[3, -4], [0.3, 0.4]]]))
    torch.testing.assert_close(x.grad[0], torch.tensor(expected))


@pytest.mark.parametrize(("value", "expected"), [(5.0, [0.5**0.5] * 2), (0.5, [1.0, 0])])
def test_frequent_clipping_leads_large_inputs_down(value, expected):
    options = "dim=2 clipping-threshold=1 norm-based-clipping=true self-repair-target=1"
    net = alone("ClipGradient", options)
    for _ in range(2):
        x = torch.tensor([[[0, value]]], requires_grad=True)
        net(x).backward(torch.tensor([[[9.0, 0]]]))
    torch.testing.assert_close(x.grad.flatten(), torch.tensor(expected))
    assert net.components["c"].to_record()["clipped"] == 2


def test_scales_are_kept_from_zero_but_still_learn():
    net = alone("ScaleAndOffset", "dim=3")
    weight = net.components["c"].weight
    weight.data = torch.tensor([0, -1e-6, 2])
    y = net(torch.ones(1, 1, 3))
    y.sum().backward()
    torch.testing.assert_close(y.flatten(), torch.tensor([1e-4, -1e-4, 2]), atol=0, rtol=1e-5)
    assert weight.grad.tolist() == [1, 1, 1]
