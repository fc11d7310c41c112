"""A strict stand-in for a GPU, which computes on the CPU and counts what a real one would do.

Its tensors say that they are on the meta device, since a CPU build of torch can have no CUDA ones.
It refuses mixed devices and `.numpy()`. Triton's kernels run in Triton's interpreter.
"""

import os
from collections import Counter
from contextlib import nullcontext
from functools import wraps

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from nnetbuild.gpu import launching
from nnetbuild.parallel import devices

DEVICE = torch.device("meta")
CPU = torch.device("cpu")

if not torch.cuda.is_available():  # Triton reads this when it is imported, which torch may do.
    os.environ["TRITON_INTERPRET"] = "1"

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FURTHER_VIEWS = {"_unsafe_view", "lift_fresh", "is_same_size", "_local_scalar_dense"}
# The host needs a size or a status from these.
_WAITING = {
    *("_local_scalar_dense", "nonzero", "equal", "masked_select", "repeat_interleave", "bincount"),
    *("_unique2", "_linalg_eigh", "_linalg_svd", "_linalg_check_errors", "_ctc_loss"),
}
_TWO_KERNELS = {"slice_backward", "select_backward", "constant_pad_nd", "trace", "_foreach_norm"}
_TENSORS_IN_A_LAUNCH = 64  # Of a concatenation, or of a foreach operation.


class DeviceTensor(torch.Tensor):
    """A tensor on the stand-in. Its real data is `on_host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, on_host):
        form = {}
        if on_host.layout == torch.strided:
            form = {"strides": on_host.stride(), "storage_offset": on_host.storage_offset()}
        with torch.inference_mode(on_host.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, on_host.shape, dtype=on_host.dtype, device=DEVICE, **form
            )
        tensor.on_host = on_host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        raise RuntimeError(f"{operation} was called outside the stand-in")

    def __repr__(self):
        return f"DeviceTensor({self.on_host!r})"

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("a tensor on the device cannot become a NumPy array")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype).to(DEVICE)


def _on_host(value):
    return value.on_host if isinstance(value, DeviceTensor) else value


class StandInGpu(TorchDispatchMode):
    """`launches` and `waits` count by operation. A copy that the host waits for is both."""

    def __init__(self):
        super().__init__()
        self.launches = Counter()
        self.waits = Counter()
        self.runs_kernels = True  # The interpreter is slow, and counting needs only some numbers.

    def reset(self):
        self.launches.clear()
        self.waits.clear()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = dict(options or {})
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if torch.is_tensor(leaf)]
        is_on_device = [isinstance(tensor, DeviceTensor) for tensor in tensors]
        target = options.get("device")
        if not any(is_on_device) and target != DEVICE:
            return operation(*arguments, **options)
        name = operation.overloadpacket.__name__
        if operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # In inference mode, these arrive whole.
                return operation.decompose(*arguments, **options)
        self._check(name, tensors, is_on_device)
        self._count(operation, name, arguments, options, is_on_device)

        if target is not None:
            options["device"] = CPU
        result = operation(*tree_map(_on_host, arguments), **tree_map(_on_host, options))
        if name in _ALLOCATIONS and result.is_floating_point():
            result.fill_(torch.nan if self.runs_kernels else 0)  # So that reading it shows.
        if target == CPU:
            return result
        given = {id(_on_host(tensor)): tensor for tensor in tensors}

        def on_device(value):
            if not torch.is_tensor(value):
                return value
            is_given = operation._schema.is_mutable and id(value) in given
            return given[id(value)] if is_given else DeviceTensor(value)

        return tree_map(on_device, result)

    def _check(self, name, tensors, is_on_device):
        if name in ("copy_", "_to_copy") or not any(is_on_device):
            return
        for position, (tensor, is_there) in enumerate(zip(tensors, is_on_device, strict=True)):
            is_written = position == 0 and name.endswith("_")
            is_allowed = tensor.is_cpu and not is_written and (not tensor.ndim or "ctc" in name)
            if not (is_there or is_allowed):
                raise RuntimeError(f"{name} got tensors on the device and on {tensor.device}")

    def _count(self, operation, name, arguments, options, is_on_device):
        if name == "_to_copy":
            crosses = (options.get("device", DEVICE) == DEVICE) != is_on_device[0]
        else:
            crosses = name == "copy_" and not all(is_on_device)
        is_non_blocking = options.get("non_blocking") or (name == "copy_" and any(arguments[2:]))
        has_mask = name.startswith("index") and any(
            torch.is_tensor(index) and index.dtype == torch.bool
            for index in tree_leaves(arguments[1:2])
        )
        if name in _WAITING or has_mask or (crosses and not is_non_blocking):
            self.waits[name] += 1
        if not (operation.is_view or name in _ALLOCATIONS | _FURTHER_VIEWS):
            self.launches[name] += _kernels_of(name, arguments)

    def start(self, kernel, grid, arguments, options):
        """Run a Triton kernel in the interpreter."""
        for argument in filter(torch.is_tensor, arguments):
            assert isinstance(argument, DeviceTensor), "a kernel got a tensor on the host"
            assert argument.is_contiguous(), "a kernel got a tensor with gaps"
        self.launches["triton"] += 1
        with _disable_current_modes(), np.errstate(all="ignore"):
            if self.runs_kernels:
                kernel[grid](*map(_on_host, arguments), **options)
            else:  # Each kernel's first argument is its result.
                arguments[0].on_host.uniform_()


def _kernels_of(name, arguments):
    """Return how many kernels CUDA would launch for an operation."""
    first = arguments[0] if arguments else None
    each = 2 if name in _TWO_KERNELS else 1
    if torch.is_tensor(first) and name.endswith("_") and not first.numel():
        return 0
    if name.startswith("_foreach"):
        tensors = list(filter(torch.is_tensor, tree_leaves(arguments)))
        is_alike = len({tensor.dtype for tensor in tensors}) == 1
        if not (is_alike and all(tensor.is_contiguous() for tensor in tensors)):
            return len(first)
    if isinstance(first, list | tuple) and all(map(torch.is_tensor, first)) and first:
        return each * -(-len(first) // _TENSORS_IN_A_LAUNCH)
    return each


def _made_on_host(factory):
    """Return a factory that keeps its data, which torch would drop for the meta device."""

    @wraps(factory)
    def make(*arguments, device=None, **options):
        if factory.__name__ == "sparse_csr_tensor" and isinstance(arguments[0], DeviceTensor):
            with _disable_current_modes():
                return DeviceTensor(factory(*map(_on_host, arguments), **options))
        if device is None or torch.device(device) != DEVICE:
            return factory(*arguments, device=device, **options)
        return factory(*arguments, **options).to(DEVICE)

    return make


@pytest.fixture
def gpu(monkeypatch):
    """The stand-in, in force. `--device cuda` chooses it, and Triton's kernels run on it."""
    if not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("beside a real GPU, the stand-in needs TRITON_INTERPRET=1")
    stand_in = StandInGpu()
    autocast = torch.autocast
    for name in ("tensor", "as_tensor", "sparse_csr_tensor"):
        monkeypatch.setattr(torch, name, _made_on_host(getattr(torch, name)))
    monkeypatch.setattr(
        torch,
        "autocast",
        lambda kind, *more, **options: (
            nullcontext() if kind == DEVICE.type else autocast(kind, *more, **options)
        ),
    )
    monkeypatch.setattr(devices, "_gpu_named", lambda *_: DEVICE)
    monkeypatch.setattr(launching, "_triton_works", lambda _: True)
    monkeypatch.setattr(launching, "_start", stand_in.start)
    with stand_in:
        yield stand_in
