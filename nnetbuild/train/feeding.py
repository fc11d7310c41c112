"""Getting minibatches to the device, and running a network on them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from nnetbuild.arrays import Array
from nnetbuild.data.batches import Batch, ChunkShape
from nnetbuild.features.ivector.tables import IVECTOR_NODE
from nnetbuild.nnet.network import Network
from nnetbuild.nnet.plan.plan import Observer

Item = TypeVar("Item")


def prefetched(items: Iterator[Item]) -> Iterator[Item]:
    """Yield the items, making each in a thread while the one before is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def uploaded(values: Array, device: torch.device) -> Tensor:
    """Return a copy of an array on a device. The host does not wait for a GPU to get it."""
    if device.type == "cuda":
        return torch.from_numpy(values).pin_memory().to(device, non_blocking=True)
    # The copy is in torch's aligned memory, on which BLAS gives the same result every time.
    return torch.tensor(values, device=device)


def feed(
    network: Network,
    batch: Batch,
    shape: ChunkShape,
    device: torch.device,
    outputs: Sequence[str] | None = None,
    observe: Observer | None = None,
) -> list[Tensor]:
    """Return the named outputs, or all, for a minibatch, each of shape (frames, chunks, dim)."""
    inputs = {network.graph.main_input: uploaded(batch.features, device)}
    if batch.ivectors is not None:
        inputs[IVECTOR_NODE] = uploaded(batch.ivectors, device)
    results = network.run(inputs, outputs, shape.input_stride, observe, shape.extra_context)
    return [results[name] for name in outputs or results]
