"""Hooks on components, and the values of hidden nodes, whatever the plan rewrites."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils import prune

import nnetbuild
from tests.support.components import EXAMPLES, used
from tests.support.networks import inputs_for, layer, network, wrapped
from tests.support.strategies import convolutional_configs
from tests.support.temporal import temporal_configs

XCONFIG = """
input dim=6 name=input
conv-relu-batchnorm-layer name=cnn height-in=6 height-out=6 time-offsets=-1,0,1 \
height-offsets=-1,0,1 num-filters-out=2
tdnnf-layer name=tdnnf dim=12 bottleneck-dim=3 time-stride=1
fast-lstmp-layer name=lstm cell-dim=4 recurrent-projection-dim=2 delay=-1
output-layer name=output dim=5
"""


@pytest.fixture
def layers(tmp_path):
    (tmp_path / "net.xconfig").write_text(XCONFIG)
    net = nnetbuild.load(tmp_path / "net.xconfig")
    torch.nn.init.normal_(net.components["output.affine"].weight)
    return net


@pytest.mark.parametrize(("name", "text"), EXAMPLES)
def test_a_hook_on_any_component_sees_its_output_and_may_replace_it(name, text):
    net = used(name, text).eval()
    x = inputs_for(net)
    expected = net(x)
    net.components["c"].register_forward_hook(lambda _, __, output: 2 * output)
    torch.testing.assert_close(net(x), 2 * expected)


def test_hooks_fire_in_fused_layers_and_change_no_update(layers):
    hooked = copy.deepcopy(layers)
    x = inputs_for(layers, 5)
    hooked.eval()(x)  # A plan from before the hooks must not be used.
    widths = {}
    for name, component in hooked.components.items():
        component.register_forward_hook(
            lambda _, __, output, name=name: widths.update({name: output.shape[-1]})
        )
    hooked(x)
    assert widths == {name: each.output_dim for name, each in hooked.components.items()}
    for net in (layers, hooked.train()):
        optimizer = nnetbuild.NaturalGradientSGD(net, lr=0.01)
        net(x)[..., 0].sum().backward()
        torch.manual_seed(0)
        optimizer.step()
    torch.testing.assert_close(list(hooked.parameters()), list(layers.parameters()))


def test_torchs_pruning_works_through_its_hook(layers):
    affine = layers.components["lstm.W_all"]
    prune.l1_unstructured(affine, "weight", amount=0.5)
    for _ in range(2):
        layers(inputs_for(layers))[..., 0].sum().backward()
    assert torch.equal(affine.weight_orig.grad != 0, affine.weight_mask != 0)


def assert_node_is_as_an_output_of_it(net, name, folder):
    """Compare with the network that has `output-node` for it and rewrites nothing."""
    nnetbuild.save(net, folder / "net.raw")
    (folder / "probe.config").write_text(f"output-node name=probe input={name}\n")
    probed = nnetbuild.load(folder / "net.raw", folder / "probe.config").train(net.training)
    probed.optimize = False
    extra = net.graph.context(name)
    inputs = {"input": inputs_for(net, 13 + sum(extra))}
    actual = net.compute(inputs, [name, "output"], extra_context=extra)
    expected = probed.compute(inputs, ["probe", "output"], extra_context=extra)
    torch.testing.assert_close(list(actual.values()), list(expected.values()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "name", ["input", "cnn.conv", "tdnnf.relu", "tdnnf.noop", "lstm.W_all", "lstm.c", "lstm.rp"]
)
def test_a_hidden_node_of_fused_layers(name, layers, tmp_path):
    assert_node_is_as_an_output_of_it(layers, name, tmp_path)


@settings(max_examples=25)
@given(temporal_configs() | convolutional_configs(), st.data())
def test_any_hidden_node(tmp_path_factory, config, data):
    net = network(config).eval()
    name = data.draw(st.sampled_from(sorted(net.graph.nodes.keys() - net.outputs.keys())))
    assert_node_is_as_an_output_of_it(net, name, tmp_path_factory.getbasetemp())


def test_mistakes():
    net = network(wrapped(2, layer("late", "Tanh", "dim=2", "Offset(input, 3)"), "input"))
    inputs = {"input": inputs_for(net)}
    with pytest.raises(nnetbuild.InputError, match="did you mean 'late'"):
        net.compute(inputs, ["lat"])
    with pytest.raises(nnetbuild.InputError, match=r"3 on the right.*extra_context"):
        net.compute(inputs, ["late"])
