"""Torch modules that users register as components."""

import copy
import pickle

import pytest
import torch

import nnetbuild
from nnetbuild import InputError
from nnetbuild.nnet.components.base import COMPONENT_TYPES
from tests.support.networks import inputs_for, layer, network, wrapped
from tests.support.paths import FIXTURES


class SwishComponent(torch.nn.Module):
    def __init__(self, dim: int, beta: float = 1.0):
        super().__init__()
        if beta <= 0:
            raise ValueError("beta must be positive")
        self.input_dim = self.output_dim = dim
        self.beta = torch.nn.Parameter(torch.full((dim,), beta))
        self.gain = torch.nn.Parameter(torch.tensor(1.0))

    def forward(self, rows):
        return self.gain * rows * (self.beta * rows).sigmoid()


@pytest.fixture(autouse=True)
def registered():
    nnetbuild.register_component(SwishComponent)
    yield
    del COMPONENT_TYPES["SwishComponent"]


def swish(options):
    return network(wrapped(2, layer("c", "Swish", options, "input"), "c"))


@pytest.mark.parametrize("binary", [True, False])
def test_it_trains_under_max_change_and_is_saved(binary, tmp_path):
    net = swish("dim=2 beta=2 max-change=0.1")
    x = inputs_for(net)
    before = torch.nn.utils.parameters_to_vector(net.parameters())
    net(x).sum().backward()
    nnetbuild.NaturalGradientSGD(net, lr=10).step()
    change = torch.nn.utils.parameters_to_vector(net.parameters()) - before
    assert change.norm().item() == pytest.approx(0.1, rel=1e-4)
    nnetbuild.save(net, tmp_path / "a.raw", binary=binary)
    assert torch.equal(nnetbuild.load(tmp_path / "a.raw")(x), net(x))


def test_it_can_be_pickled_and_copied():
    net = swish("dim=2 beta=2 max-change=0.1")
    x = inputs_for(net)
    for copied in (pickle.loads(pickle.dumps(net)), copy.deepcopy(net)):
        assert torch.equal(copied(x), net(x))
        assert copied.components["c"].options == net.components["c"].options


def test_a_stored_pickle_loads_where_nothing_is_registered(monkeypatch):
    monkeypatch.delitem(COMPONENT_TYPES, "SwishComponent")
    net = torch.load(FIXTURES / "pickles_v2/custom_component.pt", weights_only=False)
    monkeypatch.undo()
    torch.testing.assert_close(net(torch.ones(1, 1, 2)), torch.full((1, 1, 2), 2.0).sigmoid())


def test_version_1_of_its_format_is_read():
    output = nnetbuild.load(FIXTURES / "custom_component_v1.raw")(torch.ones(1, 1, 2))
    torch.testing.assert_close(output.flatten(), 3 * torch.tensor([0.5, 2]).sigmoid())


@pytest.mark.parametrize(
    ("options", "message"),
    [("dim=2 bta=1", "did you mean 'beta'"), ("beta=1", "dim="), ("dim=2 beta=-1", "positive")],
)
def test_mistakes_name_the_line(options, message):
    with pytest.raises(InputError, match=rf"net\.config:2: .*{message}"):
        swish(options)


def test_unusable_classes_are_refused():
    with pytest.raises(InputError, match="built-in"):
        nnetbuild.register_component(type("TanhComponent", (torch.nn.Tanh,), {}))
    with pytest.raises(InputError, match="annotate"):
        nnetbuild.register_component(torch.nn.Conv1d)
