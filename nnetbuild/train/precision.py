"""The precision of a network's products in training."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from nnetbuild.parallel.devices import cuda_products


class Precision:
    """Contexts for the passes over one device. `name` is auto, float32, tf32 or bf16.

    With AMX, the processor rounds float32 to bf16 inside each product. That is faster than
    autocast, which converts every operand and result. With `has_one_shape`, cuDNN tries out its
    kernels first. It would do that again for each width of minibatch.
    """

    def __init__(self, name: str, device: torch.device, *, has_one_shape: bool) -> None:
        has_amx = device.type == "cpu" and _can_use_amx()
        has_bf16 = has_amx or (device.type == "cpu" and torch.cpu._is_avx512_bf16_supported())
        self.name = ("bf16" if has_bf16 else "float32") if name == "auto" else name
        self._device = device
        self._has_one_shape = has_one_shape
        self._uses_amx = has_amx and self.name == "bf16"

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Lower the precision for a network's forward pass."""
        casts = self.name == "bf16" and not self._uses_amx
        with self.backward(), torch.autocast(self._device.type, torch.bfloat16, enabled=casts):
            yield

    def backward(self) -> AbstractContextManager[None]:
        """Lower it for the backward pass, in which autocast needs no context."""
        if self._device.type == "cuda":
            return cuda_products(
                self._device, allow_tf32=self.name != "float32", tries_kernels=self._has_one_shape
            )
        return _amx_products() if self._uses_amx else nullcontext()


def _can_use_amx() -> bool:
    """Return whether the processor has AMX, and torch is recent enough to use it for float32."""
    return torch.cpu._is_amx_tile_supported() and hasattr(torch.backends.mkldnn, "matmul")


@contextmanager
def _amx_products() -> Iterator[None]:
    mkldnn: Any = torch.backends.mkldnn
    operations = (mkldnn.matmul, mkldnn.conv)
    before = [operation.fp32_precision for operation in operations]
    for operation in operations:
        operation.fp32_precision = "bf16"
    try:
        yield
    finally:
        for operation, precision in zip(operations, before, strict=True):
            operation.fp32_precision = precision
