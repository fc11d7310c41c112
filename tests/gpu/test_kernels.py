"""Triton's kernels against the CPU's code: in the interpreter, and on a GPU if there is one."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nnetbuild.graph.denominator import Denominator, WeightedNumerator
from nnetbuild.graph.numerator import TIMED_ARC
from nnetbuild.io.fst import Fst
from nnetbuild.lfmmi.denominator import denominator_posteriors, tensors_of
from nnetbuild.lfmmi.numerator import numerator_posteriors
from tests.support.networks import network
from tests.support.paths import ROOT
from tests.support.stand_in_gpu import DEVICE

FEW = settings(max_examples=4)  # The interpreter is slow.
SEEDS = st.integers(0, 1000)
LENGTHS = st.lists(st.integers(0, 3), min_size=1, max_size=2)


@pytest.fixture
def device(request):
    if torch.cuda.is_available():
        yield torch.device("cuda")
    else:
        gpu = request.getfixturevalue("gpu")
        yield DEVICE
        assert gpu.launches["triton"]


def assert_close(actual, expected):
    actual = [tensor.detach().cpu() for tensor in actual]
    torch.testing.assert_close(
        actual, list(expected), atol=2e-5, rtol=1e-4, check_dtype=False, equal_nan=True
    )


def random_denominator(random, num_states, num_pdfs):
    """Return a cycle with further arcs, many of which enter or leave the first states."""
    ends = (num_states * random.random((4 * num_states, 2)) ** 4).astype(int).tolist()
    ends += [(state, (state + 1) % num_states) for state in range(num_states)]
    labels = random.integers(1, num_pdfs + 1, len(ends)).tolist()
    arcs = [(*pair, n, n, 3 * random.random()) for pair, n in zip(ends, labels, strict=True)]
    return Denominator(Fst.from_arcs(arcs, {0: 0.0}), num_pdfs)


@FEW
@given(SEEDS, st.integers(1, 60), LENGTHS, st.sampled_from([0, 0.1]))
@example(0, 2100, [2], 0.1)  # More states than a tile holds.
def test_the_denominator(device, seed, num_states, lengths, leak):
    denominator = random_denominator(np.random.default_rng(seed), num_states, num_pdfs=7)
    output = 3 * torch.randn(3, len(lengths), 7)

    def results(scores):
        ends = torch.tensor(lengths, device=scores.device)
        return denominator_posteriors(tensors_of(denominator, scores), scores, ends, leak)

    assert_close(results(output.to(device)), results(output.double()))


def random_numerator(random, num_states, frames):
    """Return a graph with a loop at its start, so that some path is as long as the frames."""
    arcs = np.zeros(6 * num_states, TIMED_ARC)
    arcs["source"][1:], arcs["target"][1:] = random.integers(num_states, size=(2, len(arcs) - 1))
    arcs["pdf"] = random.integers(7, size=len(arcs))
    arcs["first"][1:] = random.integers(frames, size=len(arcs) - 1)
    arcs["end"] = np.minimum(arcs["first"] + 2, frames)
    arcs["end"][0] = frames
    is_final = np.arange(num_states) % 2 == 0
    return WeightedNumerator(arcs, random.random(len(arcs), np.float32), is_final)


@FEW
@given(SEEDS, st.integers(1, 9), LENGTHS)
@example(0, 300, [0, 3])
def test_the_numerators(device, seed, num_states, lengths):
    random = np.random.default_rng(seed)
    numerators = [random_numerator(random, num_states, n) if n else None for n in lengths]
    output = 30 * torch.randn(3, len(lengths), 7)
    expected = numerator_posteriors(numerators, output.double())
    assert_close(numerator_posteriors(numerators, output.to(device)), expected)


def layer_config(dim, block_dim, has_finish):
    sizes = f"dim={dim} block-dim={block_dim}"
    config = f"""
    input-node name=input dim={dim}
    component name=relu type=RectifiedLinearComponent {sizes} self-repair-scale=0.1
    component-node name=relu component=relu input=input
    component name=norm type=BatchNormComponent {sizes} target-rms=0.5
    component-node name=norm component=norm input=relu
    """
    if not has_finish:
        return f"{config}output-node name=output input=norm"
    return f"""{config}
    component name=drop type=GeneralDropoutComponent dim={dim} dropout-proportion=0.3
    component-node name=drop component=drop input=norm
    component name=sum type=NoOpComponent dim={dim}
    component-node name=sum component=sum input=Sum(Scale(0.66, Offset(input, 1)), drop)
    output-node name=output input=sum
    """


@pytest.mark.parametrize(
    ("dim", "block_dim", "has_finish", "stride"),
    [(130, 130, True, 1), (15, 5, True, 3), (6, 6, False, 1)],
)
def test_the_fused_layer(device, dim, block_dim, has_finish, stride, monkeypatch):
    monkeypatch.setattr("nnetbuild.gpu.rectified_norm._MOST_CHUNKS", 2)
    original = network(layer_config(dim, block_dim, has_finish))
    # Some units are never on and some always, so that both kinds of repair act.
    offsets = 6 * (torch.arange(dim) % block_dim % 3 - 1)
    minibatches = torch.randn(3, 3, 23, dim) + offsets
    minibatches[-1, 0, 0, 0] = torch.nan  # It must leave the statistics as they were.
    masks = torch.rand(1, 3, dim)

    def results(place):
        net = copy.deepcopy(original).to(place)
        if has_finish:
            net.components["drop"].masks = lambda *_: masks.to(place)
        tensors = []
        for minibatch in minibatches[[0, 2, 1]]:
            inputs = minibatch.to(place).requires_grad_()
            output = net.run({"input": inputs}, None, stride)["output"]
            output.backward(torch.arange(output.numel()).cos().view(output.shape).to(place))
            if minibatch.isfinite().all():
                tensors += [output.detach(), inputs.grad]
        return [*tensors, *net.buffers()]

    assert_close(results(device), results("cpu"))


@pytest.mark.slow
def test_every_kernel_compiles_for_sm_90(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = sys.executable, "-m", "tests.gpu.compile_kernels"
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert len(set(result.stdout.split())) == 11
