"""Getting minibatches to the device, and running a network on them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from nnetbuild.data.batches import Batch, ChunkShape
from nnetbuild.features.ivector.tables import IVECTOR_NODE
from nnetbuild.nnet.network import Network
from nnetbuild.nnet.plan.plan import Observer
from nnetbuild.parallel.devices import uploaded

Item = TypeVar("Item")


def prefetched(items: Iterator[Item]) -> Iterator[Item]:
    """Yield the items, making each in a thread while the one before is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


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
