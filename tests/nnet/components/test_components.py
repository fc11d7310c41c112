"""What every registered component must do. A component joins by listing `examples`."""

import textwrap

import numpy as np
import pytest
import torch

import nnetbuild
from nnetbuild.io.tables import read_table
from nnetbuild.nnet.components import base, dropout
from nnetbuild.nnet.files.sources import model_bytes
from nnetbuild.nnet.inference import Evaluator
from tests.support.components import EXAMPLES, IN_KALDI, config_of, declared, turn_off, used
from tests.support.files import write_matrices
from tests.support.networks import inputs_for, layer, network, wrapped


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
    np.testing.assert_allclose(Evaluator(net, x.device)(x[0].numpy()), expected, atol=2e-5)


@pytest.mark.parametrize(("name", "text"), IN_KALDI)
def test_we_write_kaldis_file_back_byte_for_byte(name, text, kaldi, tmp_path):
    (tmp_path / "net.config").write_text(config_of(name, text))
    kaldi("nnet3-init", "net.config", "a.raw", cwd=tmp_path)
    kaldi("nnet3-copy", "--binary=false", "a.raw", "a.txt", cwd=tmp_path)
    binary = nnetbuild.load(tmp_path / "a.raw")
    text_form = nnetbuild.load(tmp_path / "a.txt")
    assert model_bytes(binary) == (tmp_path / "a.raw").read_bytes()
    torch.testing.assert_close(text_form.state_dict(), binary.state_dict(), rtol=1e-5, atol=1e-6)


def reads_one_frame(example):
    component = declared(*example)
    return not (component.splice() or component.pooling())


@pytest.mark.parametrize(("name", "text"), list(filter(reads_one_frame, EXAMPLES)))
def test_component_is_a_module_on_rows(name, text):
    net = used(name, text).eval()
    x = inputs_for(net)
    torch.testing.assert_close(net.components["c"](x[0]), net(x)[0])


def test_the_example_in_the_base_module_is_a_whole_component(monkeypatch, tmp_path):
    monkeypatch.setattr(base, "COMPONENT_TYPES", dict(base.COMPONENT_TYPES))
    _, _, example_and_rest = base.__doc__.partition("This is a whole component:")
    example, _, _ = example_and_rest.partition("Once its module")
    exec(textwrap.dedent(example), dict(vars(dropout)))  # That module has the imports it needs.

    net = network(wrapped(6, layer("c", "Shift", "dim=6 shift=0.5", "input"), "c"))
    nnetbuild.save(net, tmp_path / "a.raw")
    x = inputs_for(net)
    assert torch.equal(nnetbuild.load(tmp_path / "a.raw")(x), x + 0.5)
