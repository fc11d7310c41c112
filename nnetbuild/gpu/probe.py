"""The smallest kernel, which shows whether Triton works."""

import triton
import triton.language as tl

from nnetbuild.gpu.annotations import Pointer


@triton.jit
def write_one(target: Pointer) -> None:
    """Set the first value of a float32 tensor to 1."""
    tl.store(target, 1.0)
