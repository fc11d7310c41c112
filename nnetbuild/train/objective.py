"""The cross-entropy objective."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nnetbuild.data.chunks import NO_LABEL, Batch, Chunker
from nnetbuild.data.ivectors import IVECTOR_NODE
from nnetbuild.errors import InputError
from nnetbuild.io.reader import Array
from nnetbuild.nnet.components.softmax import LogSoftmaxComponent
from nnetbuild.nnet.inference import Evaluator
from nnetbuild.nnet.network import Network
from nnetbuild.nnet.nodes import ComponentNode, OutputNode
from nnetbuild.nnet.plan import Observer


class Quality(NamedTuple):
    objective: float  # Log probability of the label, per frame.
    accuracy: float
    mean_posteriors: Array

    def figures(self) -> dict[str, float]:
        return {"objective": self.objective, "accuracy": self.accuracy}


class CrossEntropy:
    def __init__(self, network: Network, device: torch.device, chunker: Chunker) -> None:
        self._network, self._device, self._chunker = network, device, chunker

    @staticmethod
    def check(network: Network, num_pdfs: int) -> None:
        graph = network.graph
        output = graph.nodes[graph.main_output]
        if graph.dims[output.name] != num_pdfs:
            raise InputError(
                f"the output has dimension {graph.dims[output.name]}, but the alignments have "
                f"{num_pdfs} pdfs; write $num_targets in the config",
                output.place,
            )
        sources = [graph.nodes[term.node] for term in output.input.terms()]
        normalized = len(sources) == 1 and all(
            isinstance(node, ComponentNode)
            and isinstance(network.components[node.component], LogSoftmaxComponent)
            for node in sources
        )
        if not (normalized and isinstance(output, OutputNode) and output.objective == "linear"):
            raise InputError(
                "cross-entropy needs an output with objective=linear that reads a "
                "LogSoftmaxComponent",
                output.place,
            )

    def output(self, batch: Batch, observe: Observer | None = None) -> Tensor:
        # The copy is in torch's aligned memory, on which BLAS gives the same result every time.
        features = torch.tensor(batch.features, device=self._device)
        inputs = {self._network.graph.main_input: features}
        if batch.ivectors is not None:
            inputs[IVECTOR_NODE] = torch.tensor(batch.ivectors, device=self._device)
        stride = self._chunker.stride * self._chunker.subsampling
        (output,) = self._network.run(
            inputs, stride=stride, observe=observe, extra_context=self._chunker.extra_context
        ).values()
        return output

    def loss(self, batch: Batch) -> tuple[Tensor, int]:
        """Summed over the labelled frames, and their number."""
        labels = torch.as_tensor(batch.labels.T.ravel(), device=self._device)
        output = self.output(batch).flatten(0, 1)
        loss = functional.nll_loss(output, labels, ignore_index=NO_LABEL, reduction="sum")
        return loss, int((batch.labels != NO_LABEL).sum())

    def evaluate(self, utterances: Iterable[tuple[Array, Array, dict[str, Array]]]) -> Quality:
        """On whole utterances, as decoding would see them."""
        evaluate = Evaluator(
            self._network,
            self._device,
            stride=self._chunker.subsampling,
            extra_context=self._chunker.extra_context,
        )
        total, correct, frames = 0.0, 0, 0
        posteriors = np.zeros(evaluate.output_dim)
        for features, labels, vectors in utterances:
            output = evaluate(features, vectors)
            total += float(output[np.arange(len(labels)), labels].sum(dtype=np.float64))
            correct += int((output.argmax(1) == labels).sum())
            frames += len(labels)
            posteriors += np.exp(output).sum(0)
        self._network.train()
        return Quality(total / frames, correct / frames, posteriors / frames)
