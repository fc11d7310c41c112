"""Getting minibatches to the device, and running a network on them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from nnetbuild.arrays import Array
from nnetbuild.data.batches import Batch, Batches
from nnetbuild.features.ivector.tables import IVECTOR_NODE
from nnetbuild.nnet.network import Network
from nnetbuild.nnet.plan.plan import Observer

Item = TypeVar("Item")


def prefetched(items: Iterator[Item]) -> Iterator[Item]:
    """Each is made in a thread while the one before is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


@contextmanager
def computing_in(precision: str, device: torch.device) -> Iterator[None]:
    """For a forward and backward pass. The optimizer's step, outside, has full precision."""
    if device.type != "cuda":
        yield
        return
    before, fast = torch.backends.cuda.matmul.allow_tf32, precision != "float32"
    torch.backends.cuda.matmul.allow_tf32 = fast
    try:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=fast):
            yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def uploaded(values: Array, device: torch.device) -> Tensor:
    if device.type == "cuda":
        return torch.from_numpy(values).pin_memory().to(device, non_blocking=True)
    # The copy is in torch's aligned memory, on which BLAS gives the same result every time.
    return torch.tensor(values, device=device)


def feed(
    network: Network,
    batch: Batch,
    source: Batches[Any],
    device: torch.device,
    outputs: Sequence[str] | None = None,
    observe: Observer | None = None,
) -> list[Tensor]:
    """The outputs, time-major."""
    inputs = {network.graph.main_input: uploaded(batch.features, device)}
    if batch.ivectors is not None:
        inputs[IVECTOR_NODE] = uploaded(batch.ivectors, device)
    stride = source.stride * source.subsampling
    results = network.run(inputs, outputs, stride, observe, source.extra_context)
    return [results[name] for name in outputs or results]
