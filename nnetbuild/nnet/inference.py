"""Running a network over whole utterances: long ones in pieces, and short ones together.

Neither changes the result. A network whose output depends on where its input ends, such as one
with a backward recurrence, therefore gets each utterance whole and alone.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.io.long_matrix import LongMatrix, whole
from nnetbuild.nnet.network import Network
from nnetbuild.nnet.plan.demand import is_causal
from nnetbuild.nnet.plan.recurrence import Memory

Tag = TypeVar("Tag")
Utterance = tuple[Tag, Array, Mapping[str, Array]]  # With its features and its further inputs.

# Frames in one call. So few keep activations in a CPU's cache, but a recurrence needs more.
_PIECE_FRAMES, _RECURRENT_FRAMES, _GPU_FACTOR = 1024, 4096, 16
_CALLS_SORTED_TOGETHER = 4
_LONGEST_HELD = 8192
_MOST_PADDING = 1.2
_SMALLEST_PRIOR = 1e-20


class _Request(NamedTuple):
    features: Array
    vectors: Mapping[str, Array]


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
        self._is_causal = graph.is_local or is_causal(graph)
        frames = _PIECE_FRAMES if graph.is_local else _RECURRENT_FRAMES
        self._frames_at_once = frames * (1 if device.type == "cpu" else _GPU_FACTOR)
        self._log_priors = None
        if use_priors and network.priors is not None:
            if len(network.priors) != self.output_dim:
                raise InputError(
                    f"the model has {len(network.priors)} priors for {self.output_dim} outputs"
                )
            self._log_priors = np.log(np.maximum(network.priors, _SMALLEST_PRIOR), dtype=np.float32)

    def check(self, features: Array) -> None:
        if len(features) and features.shape[1] != self.input_dim:
            raise InputError(
                f"the features have dimension {features.shape[1]}, "
                f"but the network takes {self.input_dim}"
            )

    def __call__(self, features: Array, vectors: Mapping[str, Array] | None = None) -> Array:
        self.check(features)
        return self._together([_Request(features, vectors or {})])[0]

    def many(self, utterances: Iterable[Utterance[Tag]]) -> Iterator[tuple[Tag, Array]]:
        """In the order given, each with its tag. The features must have passed `check`."""
        tags, requests, frames = [], [], 0
        for tag, features, vectors in utterances:
            tags.append(tag)
            requests.append(_Request(features, vectors))
            if (frames := frames + len(features)) >= _CALLS_SORTED_TOGETHER * self._frames_at_once:
                yield from zip(tags, self._grouped(requests), strict=True)
                tags, requests, frames = [], [], 0
        yield from zip(tags, self._grouped(requests), strict=True)

    def streamed(
        self, utterances: Iterable[Utterance[Tag]]
    ) -> Iterator[tuple[Tag, Array | LongMatrix]]:
        """As `many`, but a long utterance's output is computed while it is being used."""
        for is_long, run in groupby(utterances, lambda own: len(own[1]) > _LONGEST_HELD):
            if not is_long:
                yield from self.many(run)
                continue
            for tag, features, vectors in run:
                shape = -(-len(features) // self._stride), self.output_dim
                pieces = self._pieces([_Request(features, vectors)])
                yield tag, LongMatrix(shape, (piece[:, 0] for piece in pieces))

    def _grouped(self, requests: Sequence[_Request]) -> list[Array]:
        lengths = [len(request.features) for request in requests]
        groups: list[list[int]] = []
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            longest = lengths[groups[-1][0]] if groups else 0
            shortest = longest / _MOST_PADDING if self._is_causal else longest
            if (
                0 < shortest <= lengths[index]
                and longest * (len(groups[-1]) + 1) <= self._frames_at_once
            ):
                groups[-1].append(index)
            else:
                groups.append([index])
        outputs: dict[int, Array] = {}
        for group in groups:
            outputs.update(zip(group, self._together([requests[n] for n in group]), strict=True))
        return [outputs[index] for index in range(len(requests))]

    def _together(self, requests: Sequence[_Request]) -> list[Array]:
        """The first is the longest."""
        lengths = [-(-len(own.features) // self._stride) for own in requests]
        shape = lengths[0], len(requests), self.output_dim
        output = whole(LongMatrix(shape, self._pieces(requests)))
        return [np.ascontiguousarray(output[:length, n]) for n, length in enumerate(lengths)]

    @torch.inference_mode()
    def _pieces(self, requests: Sequence[_Request]) -> Iterator[Array]:
        """Each is (frames, requests, dim)."""
        network, stride, length = self.network, self._stride, len(requests[0].features)
        inputs = {
            n: self._tensor([own.vectors[n] for own in requests]) for n in requests[0].vectors
        }
        size = self._piece_size(length)
        memory = None if network.graph.is_local or size >= length else Memory(size)
        for start in range(0, length, size):
            last = min(start + size, length) - 1
            last -= last % stride  # As in Kaldi, no more is offered.
            # A later piece overlaps the one before, by as far as anything can look back.
            overlap = min(network.graph.reach, start + self._extra[0]) if start else self._extra[0]
            left, right = network.left_context + overlap, network.right_context + self._extra[1]
            frames = np.arange(start - left, last + 1 + right)
            padded = [own.features.take(frames, axis=0, mode="clip") for own in requests]
            inputs[network.graph.main_input] = self._tensor(padded)
            extra = overlap, self._extra[1]
            (result,) = network.run(inputs, None, stride, None, extra, memory).values()
            piece = result.cpu().float().contiguous().numpy()
            yield piece if self._log_priors is None else piece - self._log_priors
            if memory:
                memory.advance()

    def _tensor(self, rows: Sequence[Array]) -> torch.Tensor:
        return torch.as_tensor(np.stack(rows), dtype=torch.float32, device=self._device)

    def _piece_size(self, length: int) -> int:
        graph, context = self.network.graph, self.network.left_context + self.network.right_context
        size = max(self._frames_at_once, 16 * context, 0 if graph.is_local else 4 * graph.reach)
        # In pieces, an LSTM cannot run as one operation, and takes over twice as long.
        is_whole = not self._is_causal or (not graph.is_local and length <= 2.5 * size)
        count = 1 if is_whole else max(1, round(length / size))
        return max(1, -(-length // (count * self._stride))) * self._stride
