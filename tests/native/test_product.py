"""Our own matrix product, which is run here on whatever processor this is."""

import ctypes
import mmap

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nnetbuild
from nnetbuild.native import product as product_module
from nnetbuild.native.product import processor_suits, product
from tests.support.networks import TOY_CONFIG, inputs_for, network
from tests.support.threads import on_threads

SIZES = st.one_of(st.integers(1, 40), st.sampled_from([64, 65, 129, 385, 800]))
LAYOUTS = st.sampled_from(["rows", "columns", "padded rows", "padded columns", "sparse"])
ADDENDS = st.sampled_from(["none", "row", "matrix", "out"])
CASES = st.tuples(SIZES, SIZES, SIZES, LAYOUTS, LAYOUTS, ADDENDS)


@pytest.fixture(autouse=True, scope="module")
def with_the_kernel():
    """Make products use the kernel, on any processor."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(product_module, "processor_suits", lambda: True)
        yield


def fenced(*shape):
    """Return whole numbers, so that sums are exact, that end at a page that cannot be touched."""
    size = 4 * torch.Size(shape).numel()
    end = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, end + mmap.PAGESIZE)
    tensor = torch.frombuffer(memory, dtype=torch.float32, count=size // 4, offset=end - size)
    fence = ctypes.c_void_p(tensor.data_ptr() + size)
    no_access = 0
    assert not ctypes.CDLL(None).mprotect(fence, mmap.PAGESIZE, no_access)
    return tensor.random_(-9, 10).view(shape)


def matrix(rows, columns, layout):
    """Return a fenced matrix with the strides that one of LAYOUTS names."""
    if layout.endswith("columns"):
        return matrix(columns, rows, layout.replace("columns", "rows")).T
    if layout == "sparse":
        return fenced(rows, columns, 2)[..., 1]
    return fenced(rows, columns + 3)[:, 3:] if "padded" in layout else fenced(rows, columns)


def assert_equals_torchs(rows, depth, columns, left_layout, right_layout, adding):
    """The product must be torch's, and must leave the memory around its output alone."""
    left = matrix(rows, depth, left_layout)
    right = matrix(depth, columns, right_layout)
    whole = fenced(rows, columns + 1)
    out = whole[:, 1:]
    border = whole[:, 0].clone()
    addends = {"none": None, "row": fenced(columns), "matrix": fenced(rows, columns), "out": out}
    addend = addends[adding]
    expected = left @ right + (0 if addend is None else addend)
    if addend is not out:
        out.fill_(torch.nan)
    assert torch.equal(product(left, right, addend, out), expected)
    assert torch.equal(whole[:, 0], border)


@given(CASES)
def test_it_equals_torchs_and_touches_nothing_else(case):
    assert_equals_torchs(*case)


@pytest.mark.slow
@pytest.mark.before_release
@settings(max_examples=20 * settings().max_examples)
@given(CASES)
def test_it_equals_torchs_in_many_more_cases(case):
    assert_equals_torchs(*case)


@given(CASES, st.integers(2, 4))
def test_threads_share_it_out(case, count):
    with on_threads(count), pytest.MonkeyPatch.context() as patch:
        patch.setattr(product_module, "_LEAST_SHARE", 1)
        assert_equals_torchs(*case)


@pytest.mark.parametrize(("rows", "columns"), [(701, 130), (130, 701)])
def test_threads_do_not_change_its_rounding(rows, columns):
    left, right = torch.randn(rows, 500), torch.randn(500, columns)
    alone = product(left, right)
    with on_threads(3):
        assert torch.equal(product(left, right), alone)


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
    results = []
    used_kernel = []
    for suits in (True, False):
        monkeypatch.setattr(product_module, "processor_suits", lambda suits=suits: suits)
        before = product_module._kernel_sizes.cache_info()
        torch.manual_seed(0)
        net = network(config)
        optimizer = nnetbuild.NaturalGradientSGD(net, lr=1e-4)
        for _ in range(3):
            optimizer.zero_grad()
            (net(inputs_for(net, 20, 8)) - 1).square().sum().backward()
            optimizer.step()
        results.append(net.state_dict())
        used_kernel.append(product_module._kernel_sizes.cache_info() != before)
    assert used_kernel == [True, False]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_a_variable_turns_the_kernel_off(monkeypatch):
    monkeypatch.setenv("NNETBUILD_NATIVE", "0")
    assert not processor_suits.__wrapped__()
