"""Networks on other devices than the CPU. The meta device stands in for a GPU."""

import copy

import pytest
import torch
from hypothesis import given

import nnetbuild
from tests.support.commands import refused, run_ok
from tests.support.components import EXAMPLES, config_of
from tests.support.network_checks import assert_runs_on_meta
from tests.support.networks import TOY_CONFIG, inputs_for, network
from tests.support.paths import DEMO
from tests.support.strategies import convolutional_configs
from tests.support.toy_task import ToyTask


@pytest.mark.parametrize(("name", "text"), EXAMPLES)
def test_components_run_on_meta(name, text):
    assert_runs_on_meta(config_of(name, text))


@given(convolutional_configs())
def test_random_networks_run_on_meta(config):
    assert_runs_on_meta(config)


@pytest.mark.parametrize("command", ["train", "demo", "compute", "decode"])
def test_a_missing_gpu_is_named(command, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    task = ToyTask(tmp_path, utterances=2)
    arguments = {
        "train": task.command(),
        "demo": ["demo", "--dir", task.dir],
        "compute": ["compute", task.net, "ark:-", "ark:-"],
        "decode": ["decode", "--model=m", "--graph=g", "--data=d", "--dir", task.dir],
    }
    assert "no CUDA GPU is available" in refused(*arguments[command], "--device", "cuda")
    assert not task.dir.exists()


def test_the_host_reads_one_tensor_in_a_step_and_only_once_the_weights_have_moved(monkeypatch):
    """Steps that update the Fisher estimates also wait for their eigenvalues."""
    config = TOY_CONFIG.replace("use-natural-gradient=true", "")
    net = network(config.replace("$feat_dim", "8").replace("$num_targets", "8"))
    optimizer = nnetbuild.NaturalGradientSGD(net)
    reads = []

    def watched(read):
        def record(tensor):
            reads.append(not torch.equal(net.components["final"].weight, before))
            return read(tensor)

        return record

    for step in range(12):
        optimizer.zero_grad()
        net(inputs_for(net, 20, 8)).square().sum().backward()
        before = net.components["final"].weight.detach().clone()
        if step == 11:
            for name in ("item", "tolist", "numpy", "__bool__", "__float__", "__int__"):
                monkeypatch.setattr(torch.Tensor, name, watched(getattr(torch.Tensor, name)))
        optimizer.step()
    assert reads == [True]


def trained(net, device, steps):
    net = copy.deepcopy(net).to(device)
    optimizer = nnetbuild.NaturalGradientSGD(net, lr=0.001)
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        optimizer.zero_grad()
        y = net(inputs_for(net, 20, 8, generator=generator, dtype=torch.float64).to(device))
        (y - 1).square().sum().backward()
        optimizer.step()
    return [tensor.detach().cpu() for tensor in (y, *net.state_dict().values())]


@pytest.mark.cuda
@given(convolutional_configs())
def test_cuda_equals_cpu(config):
    net = network(config.replace("proportion=0.2", "proportion=0")).double()
    torch.testing.assert_close(
        trained(net, "cuda", 1), trained(net, "cpu", 1), rtol=1e-4, atol=1e-6
    )


@pytest.mark.cuda
def test_natural_gradient_on_cuda_equals_cpu():
    config = TOY_CONFIG.replace("$feat_dim", "8").replace("$num_targets", "8")
    net = network(config.replace("proportion=0.1", "proportion=0")).double()
    torch.testing.assert_close(
        trained(net, "cuda", 15), trained(net, "cpu", 15), rtol=1e-4, atol=1e-6
    )


@pytest.mark.cuda
def test_demo_on_cuda(tmp_path):
    result = run_ok("run", DEMO / "recipe.yaml", "--dir", tmp_path, "--device=cuda")
    assert "steps on cuda:0" in result.err
    assert float(result.out.split()[1]) < 10
