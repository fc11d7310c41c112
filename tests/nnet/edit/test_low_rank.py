"""`apply-svd` and `reduce-rank`, against Kaldi's."""

import pytest
import torch

import nnetbuild
from nnetbuild.optim.sgd import NaturalGradientSGD
from tests.support.commands import run_ok
from tests.support.networks import layer, wrapped

LEARNING = "learning-rate=0.01 learning-rate-factor=0.5 max-change=0.75 l2-regularize=0.02"
# `loop` reads itself, `again` shares its component, and nothing reads `orphan`.
NETWORK = wrapped(
    8,
    layer("a", "Affine", f"input-dim=16 output-dim=20 {LEARNING}", "Append(Offset(input,-1),input)")
    + "dim-range-node name=part input-node=a dim-offset=2 dim=12\n"
    + layer(
        "loop",
        "NaturalGradientAffine",
        "input-dim=24 output-dim=12 orthonormal-constraint=-1 alpha=2 param-stddev=0.1",
        "Append(part, IfDefined(Offset(loop, -1)))",
    )
    + "component-node name=again component=loop input=Append(loop, part)\n"
    + layer("linear", "Linear", "input-dim=12 output-dim=12", "again")
    + layer("narrow", "Affine", "input-dim=12 output-dim=10", "linear")
    + layer("orphan", "Tanh", "dim=12", "part"),
    "narrow",
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("low_rank")
    (folder / "net.config").write_text(NETWORK)
    run_ok("init", folder / "net.config", folder / "0.raw")
    return folder / "0.raw"


def description(network):
    components = [(name, part.type_name, part.options) for name, part in network.components.items()]
    return [str(node) for node in network.graph.nodes.values()], components


@pytest.mark.parametrize(
    "edits",
    [
        "apply-svd name=* bottleneck-dim=4",
        "apply-svd name=* bottleneck-dim=8",  # `narrow` would grow.
        "apply-svd name=* bottleneck-dim=10",  # All would, so the orphan stays.
        "apply-svd name=* bottleneck-dim=4 shrinkage-threshold=0.48",
        "apply-svd name=* energy-threshold=0.6",
        "apply-svd name=lo* energy-threshold=0.5 bottleneck-dim=2 shrinkage-threshold=0.9",
        "reduce-rank name=* rank=3",
        "reduce-rank name=* rank=10",
        "reduce-rank name=a rank=5; apply-svd name=a energy-threshold=0.999",
    ],
)
def test_they_give_kaldis_network(edits, model, kaldi, tmp_path):
    kaldi("nnet3-copy", f"--edits={edits}", model, tmp_path / "kaldi.raw")
    run_ok("copy", f"--edits={edits}", model, tmp_path / "ours.raw")
    kaldi("nnet3-copy", tmp_path / "ours.raw", tmp_path / "reread.raw")
    expected, actual = (nnetbuild.load(tmp_path / name) for name in ("kaldi.raw", "reread.raw"))
    assert description(actual) == description(expected)
    for name, value in expected.state_dict().items():  # A singular vector may have either sign.
        torch.testing.assert_close(actual.state_dict()[name].abs(), value.abs(), atol=1e-4, rtol=0)
    features = torch.randn(2, 6, 8)
    torch.testing.assert_close(actual(features), expected(features), atol=1e-4, rtol=1e-4)


def test_a_component_that_stays_whole_is_named(model, tmp_path):
    log = run_ok("copy", "--edits=apply-svd name=* bottleneck-dim=10", model, tmp_path / "out").err
    assert "narrow is left as it is: its rank is 10 already" in log
    assert "loop is left as it is: at rank 10 it would have 1.25 times its weights" in log


def test_the_factors_can_be_trained(model, tmp_path):
    run_ok("copy", "--edits=apply-svd name=* bottleneck-dim=4", model, tmp_path / "out")
    network = nnetbuild.load(tmp_path / "out").train()
    optimizer = NaturalGradientSGD(network, 0.001)
    features = torch.randn(4, 6, 8)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = network(features).square().sum()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
