"""The average of the last models, and batch-norm statistics to match it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from nnetbuild.nnet.components.batch_norm import BatchNormComponent
from nnetbuild.nnet.network import Network


class ModelAverage:
    """A running mean of the parameters, so it costs one copy however many models it covers."""

    def __init__(self, network: Network) -> None:
        self._parameters = dict(network.named_parameters())
        self.count = 0
        self.means: dict[str, Tensor] = {}

    def restore(self, count: int, means: dict[str, Tensor]) -> None:
        """Go on from the means, by parameter, of `count` earlier models."""
        self.count = count
        self.means = {
            name: mean.to(self._parameters[name].device, copy=True) for name, mean in means.items()
        }

    def add(self) -> None:
        """Take the network's present parameters into the means."""
        self.count += 1
        present = {name: parameter.detach() for name, parameter in self._parameters.items()}
        if self.count == 1:
            self.means = {name: values.clone() for name, values in present.items()}
        else:
            means = [self.means[name] for name in present]
            torch._foreach_lerp_(means, list(present.values()), 1 / self.count)

    def swap(self) -> None:
        """Exchange the network's parameters with their means."""
        with torch.no_grad():
            for name, mean in self.means.items():
                self.means[name] = self._parameters[name].clone()
                self._parameters[name].copy_(mean)


@contextmanager
def measuring_batch_norm(network: Network) -> Iterator[bool]:
    """Replace the fading statistics by those of the minibatches run inside the block.

    Dropout is off, as it will be in decoding. Yields whether there is anything to measure.
    """
    norms = [
        component
        for component in network.modules()
        if isinstance(component, BatchNormComponent) and not component.options.test_mode
    ]
    scales_and_counts = [(norm.stats_scale, norm.count.clone()) for norm in norms]
    network.eval()
    for norm in norms:
        norm.train()
        norm.stats_scale = 1.0
        norm.count.zero_()
    with torch.no_grad():
        yield bool(norms)
    for norm, (scale, count) in zip(norms, scales_and_counts, strict=True):
        norm.stats_scale = scale
        if not norm.count:  # It serves another output, and was not run.
            norm.count.copy_(count)
    network.train()
