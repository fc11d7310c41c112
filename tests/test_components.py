"""What every registered component must do. A component joins by listing `examples`."""

import numpy as np
import pytest
import torch

import nnetbuild
from helpers import inputs_for, layer, network, wrapped, write_matrices
from nnetbuild.config.lines import parse_line
from nnetbuild.config.options import parse_options
from nnetbuild.io.tables import read_table
from nnetbuild.nnet.components.base import COMPONENT_TYPES
from nnetbuild.nnet.files import model_bytes

EXAMPLES = [(name, text) for name, cls in COMPONENT_TYPES.items() for text in cls.examples]
IN_KALDI = [example for example in EXAMPLES if not example[0].startswith("CuDNN")]


def declared(name, text):
    cls = COMPONENT_TYPES[name]
    return cls(parse_options(cls.options_type, parse_line(f"c {text}", None).values, None))


def turn_off(net, *names):
    for module in net.modules():
        for name in names:
            if hasattr(getattr(module, "options", None), name):
                setattr(module.options, name, 0.0)


def config_of(name, text):
    dim = declared(name, text).input_dim
    return wrapped(dim, layer("c", name.removesuffix("Component"), text, "input"), "c")


def used(name, text):
    """A network of the component alone, with real statistics."""
    net = network(config_of(name, text))
    net(2 * inputs_for(net, 50) + 1)
    return net


@pytest.mark.parametrize(("name", "text"), EXAMPLES)
@pytest.mark.parametrize("training", [True, False])
def test_gradient(name, text, training):
    net = used(name, text).double().train(training)
    turn_off(net, "self_repair_scale")  # It is added to the true gradient.
    names = [key for key, _ in net.named_parameters()]

    def forward(x, *parameters):
        torch.manual_seed(1)
        return torch.func.functional_call(net, dict(zip(names, parameters, strict=True)), (x,))

    x = inputs_for(net, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(forward, (x, *net.parameters()), fast_mode=True)


@pytest.mark.parametrize(("name", "text"), EXAMPLES)
@pytest.mark.parametrize("binary", [True, False])
def test_file_round_trip(name, text, binary, tmp_path):
    net = used(name, text).eval()
    nnetbuild.save(net, tmp_path / "a.raw", binary=binary)
    again = nnetbuild.load(tmp_path / "a.raw").eval()
    x = inputs_for(net)
    assert torch.equal(again(x), net(x))
    assert model_bytes(again) == model_bytes(net)


@pytest.mark.parametrize(("name", "text"), IN_KALDI)
@pytest.mark.parametrize("binary", [True, False])
def test_kaldi_computes_the_same_from_our_file(name, text, binary, kaldi, tmp_path):
    net = used(name, text).eval()
    nnetbuild.save(net, tmp_path / "a.raw", binary=binary)
    x = inputs_for(net, 7, 1)
    write_matrices(tmp_path / "x.ark", {"u": x[0]})
    kaldi("nnet3-compute", "--use-gpu=no", "a.raw", "ark:x.ark", "ark:y.ark", cwd=tmp_path)
    expected = dict(read_table(f"ark:{tmp_path}/y.ark"))["u"]
    np.testing.assert_allclose(net(x)[0].detach(), expected, atol=2e-5)


@pytest.mark.parametrize(("name", "text"), IN_KALDI)
def test_we_write_kaldis_file_back_byte_for_byte(name, text, kaldi, tmp_path):
    (tmp_path / "net.config").write_text(config_of(name, text))
    kaldi("nnet3-init", "net.config", "a.raw", cwd=tmp_path)
    kaldi("nnet3-copy", "--binary=false", "a.raw", "a.txt", cwd=tmp_path)
    binary, text_form = (nnetbuild.load(tmp_path / file) for file in ("a.raw", "a.txt"))
    assert model_bytes(binary) == (tmp_path / "a.raw").read_bytes()
    torch.testing.assert_close(text_form.state_dict(), binary.state_dict(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("name", "text"), EXAMPLES)
def test_component_is_a_module_on_rows(name, text):
    net = used(name, text).eval()
    x = inputs_for(net)
    torch.testing.assert_close(net.components["c"](x[0]), net(x)[0])


def test_dropout_keeps_values_unscaled_in_training():
    net = network(
        wrapped(100, layer("c", "Dropout", "dim=100 dropout-proportion=0.3", "input"), "c")
    )
    y = net(torch.ones(1, 200, 100))
    assert set(y.unique().tolist()) == {0, 1}
    assert y.mean() == pytest.approx(0.7, abs=0.02)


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
