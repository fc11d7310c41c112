"""The types of a kernel's arguments. Triton accepts only its own classes as annotations."""

from typing import TypeAlias

import triton.language as tl

Pointer: TypeAlias = tl.tensor  # The address of a contiguous tensor.
Values: TypeAlias = tl.tensor  # A scalar, or a block of them.
