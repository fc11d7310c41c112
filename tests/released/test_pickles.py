"""What a release saved with `torch.save` must keep loading. Never regenerate these fixtures.

Version 1 is from commit 2c35441. Each of its networks had been run, and so holds plans too.
"""

import copy
import gzip
import io
import pickle

import pytest
import torch

import nnetbuild
from tests.support.networks import inputs_for
from tests.support.paths import FIXTURES


def unpickled(name, version=1):
    data = gzip.decompress((FIXTURES / f"pickles_v{version}/{name}.pt.gz").read_bytes())
    return torch.load(io.BytesIO(data), weights_only=False)


@pytest.fixture
def cases():
    """A network of each component, and some of several layers, with an input and its output."""
    return unpickled("networks")


def test_every_network_gives_its_old_output(cases):
    assert len(cases) == 87
    for name, case in cases.items():
        assert isinstance(case["network"], nnetbuild.Network)
        output = case["network"].compute(case["inputs"])["output"]
        torch.testing.assert_close(output, case["output"], msg=name)


def test_every_network_can_be_copied_and_pickled_again(cases):
    for name, case in cases.items():
        net = pickle.loads(pickle.dumps(copy.deepcopy(case["network"])))
        torch.testing.assert_close(net.compute(case["inputs"])["output"], case["output"], msg=name)


def test_a_plans_action_loads_when_python_pickled_it_by_name():
    """Python 3.11.2, for one, pickles a member of an enum as getattr(its class, its name)."""
    for name in ("COPY", "NARROW", "ROWS", "SHARED", "SWEEP", "POOL", "HOISTED"):
        pickle.loads(
            f"cbuiltins\ngetattr\n(cnnetbuild.nnet.lowering\nAction\nV{name}\ntR.".encode()
        )


def test_every_network_can_be_saved_and_trained(cases, tmp_path):
    for name, case in cases.items():
        net = case["network"]
        nnetbuild.save(net, tmp_path / "net.mdl")
        output = nnetbuild.load(tmp_path / "net.mdl").eval().compute(case["inputs"])["output"]
        torch.testing.assert_close(output, case["output"], msg=name)

        features = inputs_for(net, 9, 1, requires_grad=True)
        output = net.train().compute(case["inputs"] | {"input": features})["output"]
        (output.sum() + features.sum()).backward()  # Some components read no input.
        assert all(parameter.grad.isfinite().all() for parameter in net.parameters()), name


def test_an_acoustic_model_keeps_its_transitions_and_priors(cases, tmp_path):
    nnetbuild.save(cases["acoustic model"]["network"], tmp_path / "final.mdl")
    saved = nnetbuild.load(tmp_path / "final.mdl")
    original = nnetbuild.load(FIXTURES / "v1/work/model/final.mdl")
    assert saved.transitions.states == original.transitions.states
    assert saved.priors.tolist() == original.priors.tolist()


def test_training_goes_on_from_an_optimizers_state():
    stored = unpickled("training")
    net = stored["network"]
    optimizer = nnetbuild.NaturalGradientSGD(net, lr=0.01, momentum=0.5)
    optimizer.load_state_dict(stored["optimizer"])
    optimizer.zero_grad()
    torch.manual_seed(0)
    net.compute(stored["inputs"])["output"][..., 0].sum().backward()
    optimizer.step()
    torch.testing.assert_close(net.state_dict(), stored["after"], atol=1e-4, rtol=1e-4)


def test_a_loss_and_a_numerator_give_their_old_value():
    stored = unpickled("loss")
    loss = stored["criterion"](stored["output"], [stored["numerator"]])
    torch.testing.assert_close(loss, stored["loss"])


def test_a_version_2_pickle_gives_its_old_output():
    for name, case in unpickled("networks", version=2).items():
        output = case["network"].compute(case["inputs"])["output"]
        torch.testing.assert_close(output, case["output"], msg=name)
