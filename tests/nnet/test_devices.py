"""Networks on other devices than the CPU. The meta device stands in for a GPU."""

import copy
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given

import nnetbuild
from nnetbuild.nnet import inference
from nnetbuild.parallel.devices import cuda_products
from nnetbuild.train.precision import Precision
from nnetbuild.train.trainee import Trainee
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


CUDA = torch.device("cuda")


def cudnn_flags():
    return torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark


def test_inference_does_not_convolve_in_tf32(monkeypatch):
    monkeypatch.setattr(inference, "cuda_products", lambda _: cuda_products(CUDA))
    net = network(config_of("TanhComponent", "dim=2"))
    seen = []
    net.components["c"].register_forward_hook(lambda *_: seen.append(cudnn_flags()))
    inference.Evaluator(net, torch.device("cpu"))(np.zeros((3, 2)))
    assert seen == [(False, False)]
    assert cudnn_flags() == (True, False)


@pytest.mark.parametrize("has_one_shape", [True, False])
@pytest.mark.parametrize("name", ["float32", "tf32"])
def test_cudnn_tries_kernels_only_for_one_shape(name, has_one_shape):
    with Precision(name, CUDA, has_one_shape=has_one_shape).backward():
        assert cudnn_flags() == (name == "tf32", has_one_shape)


@pytest.mark.parametrize(("is_sequential", "device"), [(True, "meta"), (False, "cpu")])
def test_a_held_out_sequence_loss_runs_on_the_device(is_sequential, device, monkeypatch):
    evaluator = Mock(many=lambda _: [(None, np.zeros((3, 2)))])
    monkeypatch.setattr("nnetbuild.train.trainee.Evaluator", Mock(return_value=evaluator))
    data = Mock(for_evaluation=[], objective=Mock(is_sequential=is_sequential, evaluate=list))
    (evaluated,) = Trainee(Mock(), (), Mock(), torch.device("meta")).evaluate(data)
    assert evaluated.output.device.type == device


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
