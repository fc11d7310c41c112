"""Our own matrix product, which is run here on whatever processor this is."""

import ctypes
import mmap

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nnetbuild
from nnetbuild.native import product as module
from nnetbuild.native.product import product
from tests.support.networks import TOY_CONFIG, inputs_for, network

SIZES = st.one_of(st.integers(1, 40), st.sampled_from([64, 65, 129, 385, 800]))
LAYOUTS = st.sampled_from(["rows", "columns", "padded rows", "padded columns", "sparse"])


@pytest.fixture(autouse=True, scope="module")
def with_the_kernel():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "processor_suits", lambda: True)
        yield
    torch.set_num_threads(threads)


def fenced(*shape):
    """Whole numbers, so that sums are exact, ending at a page that cannot be touched."""
    size = 4 * torch.Size(shape).numel()
    end = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, end + mmap.PAGESIZE)
    tensor = torch.frombuffer(memory, dtype=torch.float32, count=size // 4, offset=end - size)
    assert not ctypes.CDLL(None).mprotect(
        ctypes.c_void_p(tensor.data_ptr() + size), mmap.PAGESIZE, 0
    )
    return tensor.random_(-9, 10).view(shape)


def matrix(rows, columns, layout):
    if layout.endswith("columns"):
        return matrix(columns, rows, layout.replace("columns", "rows")).T
    if layout == "sparse":
        return fenced(rows, columns, 2)[..., 1]
    return fenced(rows, columns + 3)[:, 3:] if "padded" in layout else fenced(rows, columns)


@settings(max_examples=20 * settings().max_examples)
@given(SIZES, SIZES, SIZES, LAYOUTS, LAYOUTS, st.sampled_from(["none", "row", "matrix", "out"]))
def test_it_equals_torchs_and_touches_nothing_else(rows, depth, columns, first, second, adding):
    left, right = matrix(rows, depth, first), matrix(depth, columns, second)
    whole = fenced(rows, columns + 1)
    out, border = whole[:, 1:], whole[:, 0].clone()
    addend = {"none": None, "row": fenced(columns), "matrix": fenced(rows, columns), "out": out}[
        adding
    ]
    expected = left @ right + (0 if addend is None else addend)
    if addend is not out:
        out.fill_(torch.nan)
    assert torch.equal(product(left, right, addend, out), expected)
    assert torch.equal(whole[:, 0], border)


def test_a_nan_spoils_only_its_own_row():
    left = torch.ones(20, 30)
    left[19, 3] = torch.nan
    assert product(left, torch.ones(30, 20)).isnan().all(1).tolist() == [False] * 19 + [True]


@pytest.mark.parametrize(("right", "addend"), [((31, 20), (20,)), ((30, 20), (21,))])
def test_wrong_shapes_are_refused(right, addend):
    with pytest.raises(RuntimeError):
        product(torch.ones(20, 30), torch.ones(right), torch.ones(addend))


def test_training_gives_what_it_gives_with_torchs_products(monkeypatch):
    config = TOY_CONFIG.replace("$feat_dim", "8").replace("$num_targets", "20")
    results, calls = [], []
    for suits in (True, False):
        monkeypatch.setattr(module, "processor_suits", lambda suits=suits: suits)
        before = module._kernel_sizes.cache_info()
        torch.manual_seed(0)
        net = network(config)
        optimizer = nnetbuild.NaturalGradientSGD(net, lr=1e-4)
        for _ in range(3):
            optimizer.zero_grad()
            (net(inputs_for(net, 20, 8)) - 1).square().sum().backward()
            optimizer.step()
        results.append(net.state_dict())
        calls.append(module._kernel_sizes.cache_info() != before)
    assert calls == [True, False]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
