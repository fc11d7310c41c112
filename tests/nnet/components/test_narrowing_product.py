"""The product of a wide input's offsets, beside one of their splice."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.nnet.components.narrowing_product import narrowing_offsets
from nnetbuild.nnet.components.spliced_product import spliced_affine
from nnetbuild.nnet.frames import Piece, join


@given(st.lists(st.integers(1, 5), min_size=2, max_size=4), st.integers(1, 3), st.booleans())
def test_it_equals_the_product_of_the_splice(starts, sequences, has_bias):
    source, weight, bias = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((32, sequences, 128), (5, 128 * len(starts)), 5)
    )
    leaves = [source, weight, bias][: 2 + has_bias]
    bias = bias if has_bias else None
    pieces = [Piece(source, slice(start, start + 25)) for start in starts]
    assert narrowing_offsets(pieces, len(weight))
    ours = spliced_affine(torch.nn.Identity(), pieces, weight, bias)
    plain = torch.nn.functional.linear(join(pieces), weight, bias)
    derivative = torch.randn_like(plain)
    results = ([y, *torch.autograd.grad(y, leaves, derivative)] for y in (ours, plain))
    torch.testing.assert_close(*results)
