"""Running a network on a minibatch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nnetbuild.data.batches import Batch, Batches
from nnetbuild.data.ivectors import IVECTOR_NODE
from nnetbuild.nnet.network import Network
from nnetbuild.nnet.plan import Observer


def feed(
    network: Network,
    batch: Batch,
    source: Batches[Any],
    device: torch.device,
    outputs: Sequence[str] | None = None,
    observe: Observer | None = None,
) -> list[Tensor]:
    """The outputs, time-major."""
    # The copy is in torch's aligned memory, on which BLAS gives the same result every time.
    inputs = {network.graph.main_input: torch.tensor(batch.features, device=device)}
    if batch.ivectors is not None:
        inputs[IVECTOR_NODE] = torch.tensor(batch.ivectors, device=device)
    stride = source.stride * source.subsampling
    results = network.run(inputs, outputs, stride, observe, source.extra_context)
    return [results[name] for name in outputs or results]
