"""Components' options: values that come from files, and the message for each mistake."""

import pytest
import torch

import nnetbuild
from tests.support.files import write_matrix
from tests.support.networks import layer, network, wrapped


@pytest.mark.parametrize(
    ("kind", "options", "content", "expected"),
    [
        ("PerElementScale", "vector=FILE", [2, 3], [2, 6]),
        ("NaturalGradientPerElementScale", "scales=FILE", [2, 3], [2, 6]),
        ("PerElementOffset", "vector=FILE", [2, 3], [3, 5]),
        ("PerElementOffset", "vector=FILE dim=2", [2], [3, 4]),
        ("FixedBias", "bias=FILE", [2, 3], [3, 5]),
        ("Linear", "matrix=FILE", [[2, 3]], [8]),
        (
            "Composite",
            "num-components=1 component1='type=LinearComponent matrix=FILE'",
            [[2, 3]],
            [8],
        ),
    ],
)
def test_values_from_a_file(kind, options, content, expected, tmp_path):
    write_matrix(tmp_path / "values", content)
    options = options.replace("FILE", str(tmp_path / "values"))
    net = network(wrapped(2, layer("c", kind, options, "input"), "c"))
    assert net(torch.tensor([[[1.0, 2]]])).flatten().tolist() == expected


TANH = "'type=TanhComponent dim=4'"


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("Linear", "input-dim=4 output-dim=2 bias-stddev=1", "unknown option 'bias-stddev'"),
        ("Permute", "column-map=0,1,1,3", "lacks 2"),
        ("ElementwiseProduct", "input-dim=4 output-dim=3", "must divide"),
        ("SumGroup", "sizes=4,0", "at least 1"),
        ("SumGroup", "sizes=2,2 input-dim=4", "not both"),
        ("SumGroup", "input-dim=4", "missing option"),
        ("SumGroup", "input-dim=4 output-dim=3", "must divide"),
        ("SumGroup", "sizes=2000000000,2000000000", "above the limit"),
        ("PerElementScale", "param-mean=1", "missing option dim="),
        ("PerElementOffset", "dim=4 block-dim=3", "must divide"),
        ("FixedBias", "", "missing option bias="),
        ("GruNonlinearity", "cell-dim=1 recurrent-dim=2", "cannot be above"),
        ("LstmNonlinearity", "cell-dim=1 sigmoid-self-repair-threshold=0.5", "above the limit"),
        ("RepeatedAffine", "input-dim=4 output-dim=3 num-repeats=2", "must divide output-dim=3"),
        ("BlockAffine", "input-dim=4 output-dim=3 num-blocks=3", "must divide input-dim=4"),
        ("Composite", f"num-components=2 component1={TANH}", "missing option component2="),
        ("Composite", f"num-components=1 component1={TANH} component2={TANH}", "component2 is"),
        ("Composite", "num-components=1 component1='dim=4'", "component1: add .* type="),
        ("Composite", "num-components=1 component1='type=DropoutComponent'", "cannot be part"),
        (
            "Composite",
            f"num-components=2 component1={TANH} component2='type=TanhComponent dim=3'",
            "component1 gives 4 values, but component2 takes 3",
        ),
    ],
)
def test_bad_options(kind, options, message):
    with pytest.raises(nnetbuild.InputError, match=message):
        network(wrapped(4, layer("c", kind, options, "input"), "c"))
