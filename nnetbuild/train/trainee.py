"""The network under training, and the ways in which the trainer runs it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from nnetbuild.data.batches import Batch, ChunkShape
from nnetbuild.nnet.files.sources import save
from nnetbuild.nnet.inference import Evaluator
from nnetbuild.nnet.network import Network
from nnetbuild.nnet.plan.plan import Observer
from nnetbuild.train.controls import Controls
from nnetbuild.train.feeding import feed
from nnetbuild.train.objectives.base import Evaluated, Quality
from nnetbuild.train.training_data import TrainingData


@dataclass(frozen=True)
class Trainee:
    """A network, with the outputs that are trained, what is imposed on it, and its device."""

    network: Network
    outputs: tuple[str, ...]
    controls: Controls
    device: torch.device

    def forward(
        self, batch: Batch, shape: ChunkShape, observe: Observer | None = None
    ) -> list[Tensor]:
        """Return the trained outputs for a minibatch, each of shape (frames, chunks, dim)."""
        return feed(self.network, batch, shape, self.device, self.outputs, observe)

    def evaluate(self, data: TrainingData) -> Quality:
        """Score the network on whole held-out utterances, and leave it in training mode."""
        quality = data.objective.evaluate(self._evaluated(data))
        self.network.train()
        return quality

    def _evaluated(self, data: TrainingData) -> Iterator[Evaluated]:
        shape = data.batches.shape
        evaluator = Evaluator(
            self.network, self.device, stride=shape.subsampling, extra_context=shape.extra_context
        )
        # A sequence loss is as costly as the network, and so runs where that does.
        loss_device = self.device if data.objective.is_sequential else "cpu"
        examples = data.examples
        requests = (examples.whole(example) for example in data.for_evaluation)
        for example, output in evaluator.many(requests):
            yield Evaluated(
                output=torch.from_numpy(output).to(loss_device),
                labels=examples.labels(example),
                target=examples.target(example),
            )

    def save(self, path: Path) -> None:
        """Write the network as a model, with nothing frozen."""
        with self.controls.thawed():
            save(self.network, path)
