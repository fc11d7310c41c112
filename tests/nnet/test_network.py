"""The network as a torch module: its arguments, and copying and pickling it."""

import copy
import pickle
import pickletools
import re

import pytest
import torch

from nnetbuild import InputError
from nnetbuild.nnet import network as network_module
from tests.support.networks import inputs_for, layer, network, wrapped

TWO_INPUTS = """
input-node name=ivector dim=3
input-node name=input dim=2
output-node name=output input=Append(Offset(input, -1), ReplaceIndex(ivector, t, 0))
output-node name=output-xent input=input
"""


@pytest.mark.parametrize("shape", [(4, 3), (4, 1, 3)])
def test_further_inputs_and_outputs_go_by_name(shape):
    net = network(TWO_INPUTS)
    x = torch.randn(4, 6, 2)
    ivector = torch.randn(shape)
    y = net(x, ivector=ivector)
    assert torch.equal(y[:, :, 2:], ivector.view(4, 1, 3).expand(4, 5, 3))
    assert torch.equal(net(input=x, ivector=ivector), y)
    assert torch.equal(net.compute({"input": x}, ["output-xent"])["output-xent"], x[:, 1:])


@pytest.mark.parametrize(
    ("shape", "further", "message"),
    [
        ((4, 6, 2), {}, "'ivector', of dimension 3, is missing"),
        ((4, 6, 2), {"ivectr": (4, 3)}, "did you mean 'ivector'"),
        ((4, 6, 2), {"ivector": (4, 5)}, "must be (4, 3)"),
        ((4, 6, 5), {"ivector": (4, 3)}, "must be (batch, frames, 2)"),
        ((4, 1, 2), {"ivector": (4, 3)}, "needs 1 + 1 + 0"),
    ],
)
def test_wrong_inputs_are_explained(shape, further, message):
    further_inputs = {name: torch.zeros(size) for name, size in further.items()}
    with pytest.raises(InputError, match=re.escape(message)):
        network(TWO_INPUTS)(torch.zeros(shape), **further_inputs)


def test_a_network_can_be_pickled_and_used_under_autocast():
    net = network(wrapped(4, layer("a.b", "Affine", "input-dim=4 output-dim=2", "input"), "a.b"))
    x = inputs_for(net)
    y = net(x)
    assert torch.equal(pickle.loads(pickle.dumps(net))(x), y)
    with torch.autocast("cpu"):
        lowered = net(x.bfloat16())
    lowered.sum().backward()
    torch.testing.assert_close(lowered.float(), y, atol=0.05, rtol=0.05)


RECURRENT = """
input name=input dim=3
relu-batchnorm-layer name=a dim=4 input=Append(-1,0,1)
fast-lstmp-layer name=b cell-dim=4 delay=-1
output name=output
"""


def test_a_pickle_holds_no_graph_and_no_plans():
    net = network(RECURRENT).eval()
    net(inputs_for(net))
    operations = pickletools.genops(pickle.dumps(net, protocol=2))
    classes = {argument for opcode, argument, _ in operations if opcode.name == "GLOBAL"}
    modules = {name.split()[0] for name in classes if name.startswith("nnetbuild.nnet.")}
    assert {module for module in modules if ".components." not in module} == {
        "nnetbuild.nnet.network",
        "nnetbuild.nnet.graph.nodes",
    }


def test_a_copy_of_a_copy_gives_the_same_output_and_shares_no_weights():
    net = network(RECURRENT).eval()
    x = inputs_for(net)
    y = net(x)
    copied = copy.deepcopy(copy.deepcopy(net))
    for parameter in net.parameters():
        parameter.detach().zero_()
    assert torch.equal(copied(x), y)


class Watcher:
    def __init__(self, net):
        self.net = net

    def __call__(self, module, inputs, output):
        pass


def test_a_component_can_be_copied_with_a_hook_that_holds_its_network():
    net = network(RECURRENT).eval()
    component = net.components["a.affine"]
    handle = component.register_forward_hook(Watcher(net))
    copied_net = copy.deepcopy(component)._forward_hooks[handle.id].net
    x = inputs_for(net)
    assert torch.equal(copied_net(x), net(x))


def test_a_pickle_of_a_newer_version_asks_for_an_upgrade(monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(network_module, "PICKLE_VERSION", network_module.PICKLE_VERSION + 1)
        data = pickle.dumps(network(RECURRENT))
    with pytest.raises(InputError, match="upgrade"):
        pickle.loads(data)
