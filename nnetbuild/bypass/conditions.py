"""Whether compiled loops may take the place of torch's operations on some tensors."""

import torch
from torch import Tensor, nn

from nnetbuild.bypass.threads import MOST_THREADS


def can_bypass_torch(*tensors: Tensor) -> bool:
    """Return whether these are plain memory, and nothing traces or transforms their operations."""
    is_watched = (
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    )
    if is_watched:
        return False
    return all(type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu for tensor in tensors)


def suits_compiled_loops(*tensors: Tensor) -> bool:
    """Return whether numba's loops can take these, and would outrun torch."""
    has_one_type = {tensor.dtype for tensor in tensors} in ({torch.float32}, {torch.float64})
    return has_one_type and torch.get_num_threads() <= MOST_THREADS and can_bypass_torch(*tensors)
