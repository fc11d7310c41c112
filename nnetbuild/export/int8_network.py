"""A network's main output from its quantized ONNX form, which is never written to a file."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nnetbuild.export.quantization import quantize
from nnetbuild.export.sliced_network import sliced_network
from nnetbuild.export.translation import translate
from nnetbuild.export.verification import start_session
from nnetbuild.nnet.network import Network


class Int8Network:
    """Gives every `stride`-th frame of the network's main output. Threads may share one."""

    def __init__(self, network: Network, stride: int) -> None:
        outputs = [network.graph.main_output]
        translation = translate(sliced_network(network.eval()), outputs, stride)
        self._inputs = list(translation.inputs)
        self._model = quantize(translation.model.SerializeToString(), translation.feature_nodes)

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the output, (frames, batch, dim), of inputs as `Network.run` takes them."""
        (output,) = self._session.run(None, {name: inputs[name].numpy() for name in self._inputs})
        return torch.from_numpy(output).transpose(0, 1)

    @cached_property
    def _session(self) -> Any:
        """Started on first use, since its threads would be lost in a fork."""
        return start_session(self._model)
