"""Running a network over whole utterances."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from nnetbuild.errors import InputError
from nnetbuild.io.reader import Array
from nnetbuild.nnet.network import Network

# Long utterances go through in pieces of about this many frames. That bounds the memory and keeps
# activations in the cache, and the result is that of one piece. A network whose result would
# change, such as a recurrent one, gets the whole utterance.
_PIECE_FRAMES = 512
_SMALLEST_PRIOR = 1e-20


class Evaluator:
    """One output frame for each input frame (or each nth), with the edge frames repeated."""

    def __init__(
        self,
        network: Network,
        device: torch.device,
        *,
        stride: int = 1,
        use_priors: bool = False,
        extra_context: tuple[int, int] = (0, 0),
    ) -> None:
        self.network = network.to(device).eval()
        self._device, self._stride, self._extra = device, stride, extra_context
        graph = network.graph
        self.input_dim = graph.inputs[graph.main_input]
        self.output_dim = graph.outputs[graph.main_output]
        self._log_priors = None
        if use_priors and network.priors is not None:
            if len(network.priors) != self.output_dim:
                raise InputError(
                    f"the model has {len(network.priors)} priors for {self.output_dim} outputs"
                )
            self._log_priors = np.log(np.maximum(network.priors, _SMALLEST_PRIOR), dtype=np.float32)

    def __call__(self, features: Array, vectors: Mapping[str, Array] | None = None) -> Array:
        if features.shape[1] != self.input_dim:
            raise InputError(
                f"the features have dimension {features.shape[1]}, "
                f"but the network takes {self.input_dim}"
            )
        output = np.empty((-(-len(features) // self._stride), self.output_dim), np.float32)
        network, filled = self.network, 0
        left, right = network.left_context + self._extra[0], network.right_context + self._extra[1]
        with torch.inference_mode():
            inputs = {name: self._batch_of_one(v) for name, v in (vectors or {}).items()}
            for start, end in self._pieces(len(features)):
                last = end - 1 - (end - 1) % self._stride  # As in Kaldi, no more is offered.
                frames = np.arange(start - left, last + 1 + right)
                padded = features.take(frames, axis=0, mode="clip")
                inputs[network.graph.main_input] = self._batch_of_one(padded)
                (result,) = network.run(inputs, None, self._stride, None, self._extra).values()
                torch.from_numpy(output[filled : filled + len(result)]).copy_(result[:, 0])
                filled += len(result)
        if self._log_priors is not None:
            output -= self._log_priors
        return output

    def _batch_of_one(self, values: Array) -> torch.Tensor:
        return torch.as_tensor(values[None], dtype=torch.float32, device=self._device)

    def _pieces(self, length: int) -> Iterator[tuple[int, int]]:
        context = self.network.left_context + self.network.right_context
        size = max(_PIECE_FRAMES, 16 * context) * (1 if self._device.type == "cpu" else 16)
        count = max(1, round(length / size)) if self.network.graph.is_local else 1
        size = -(-length // (count * self._stride)) * self._stride
        return ((start, min(start + size, length)) for start in range(0, length, max(size, 1)))
