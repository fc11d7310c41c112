"""Running a network over whole utterances: long ones in pieces, and short ones together.

Neither changes the result. A network whose output depends on where its input ends, such as one
with a backward recurrence, therefore gets each utterance whole and alone.

Online i-vectors do cut the output into stretches, each computed with the i-vector of its middle.
For a feedforward network these are Kaldi's chunks. A recurrence runs on through longer ones.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.features.ivector.tables import FurtherInputs, Track
from nnetbuild.io.long_matrix import LongMatrix, as_array
from nnetbuild.nnet.network import Network
from nnetbuild.nnet.plan.demand import is_causal
from nnetbuild.nnet.plan.memory import Memory
from nnetbuild.parallel.devices import cuda_products

Tag = TypeVar("Tag")
# Whatever the caller wants back, the features, and the further inputs.
TaggedInput = tuple[Tag, Array, FurtherInputs]
# Gives the main output as `Network.run` would, at the evaluator's stride.
Substitute = Callable[[dict[str, torch.Tensor]], torch.Tensor]

# Frames in one call. So few keep activations in a CPU's cache, but a recurrence needs more.
_PIECE_FRAMES = 1024
_RECURRENT_FRAMES = 4096
_GPU_FACTOR = 16

# Pieces overlap, so each is at least this many times as long as the overlap.
_CONTEXTS_PER_PIECE = 16
_REACHES_PER_PIECE = 4
# In pieces, an LSTM cannot run as one operation, and takes over twice as long. So it gets an
# input whole, if that is no longer than this many pieces.
_RECURRENT_PIECES_RUN_WHOLE = 2.5

_CHUNK_FRAMES = 50  # They share an online i-vector. This is nnet3-compute's --frames-per-chunk.

_CALLS_SORTED_TOGETHER = 4  # So many calls' worth of utterances are grouped by length.
_MOST_PADDING = 1.2  # The ratio of the longest utterance of a group to the shortest.
_LONGEST_HELD = 8192  # Frames. `streamed` never holds the whole output of a longer utterance.
_SMALLEST_PRIOR = 1e-20


class _Input(NamedTuple):
    features: Array
    vectors: FurtherInputs

    @property
    def is_online(self) -> bool:
        """Whether a further input changes through time."""
        return any(isinstance(value, Track) for value in self.vectors.values())

    def vector(self, name: str, stretch: range) -> Array:
        """Return a further input, (dim,), for the output at these input frames."""
        value = self.vectors[name]
        if not isinstance(value, Track):
            return value
        present = range(stretch.start, min(stretch.stop, len(self.features)), stretch.step)
        last = present[-1] if present else stretch.start  # It may all be padding.
        return value.at((stretch.start + last) // 2)


class Evaluator:
    """Computes a network's main output for utterances, with their edge frames repeated as context.

    There is one output frame for every `stride` input frames. With `use_priors`, the log priors
    are subtracted, if the network has any. `extra_context` is as in `Network.compute`. The network
    is moved to `device` and put in evaluation mode.
    """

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
        graph = network.graph
        self.input_dim = graph.inputs[graph.main_input]
        self.output_dim = graph.outputs[graph.main_output]
        self._device = device
        self._stride = stride
        self._chunk_frames = _rounded_up(_CHUNK_FRAMES, stride)
        self._extra_left, self._extra_right = extra_context
        self._is_causal = graph.is_local or is_causal(graph)
        self._frames_per_call = _PIECE_FRAMES if graph.is_local else _RECURRENT_FRAMES
        if device.type != "cpu":
            self._frames_per_call *= _GPU_FACTOR
        self._substitute: Substitute | None = None
        self._log_priors = None
        if use_priors and network.priors is not None:
            if len(network.priors) != self.output_dim:
                raise InputError(
                    f"the model has {len(network.priors)} priors for {self.output_dim} outputs"
                )
            self._log_priors = np.log(np.maximum(network.priors, _SMALLEST_PRIOR), dtype=np.float32)

    def compute_with(self, substitute: Substitute) -> None:
        """Call something else in place of the network. It keeps no state between calls."""
        graph = self.network.graph
        self._is_causal = graph.is_local and not graph.has_choices
        if not self._is_causal and (self._extra_left or self._extra_right or len(graph.inputs) > 1):
            raise InputError("a recurrent network takes no i-vectors and no extra context")
        self._substitute = substitute

    def check(self, features: Array) -> None:
        """Raise InputError unless the features are (frames, input_dim), or have no frames."""
        if len(features) and features.shape[1] != self.input_dim:
            raise InputError(
                f"the features have dimension {features.shape[1]}, "
                f"but the network takes {self.input_dim}"
            )

    def __call__(self, features: Array, vectors: FurtherInputs | None = None) -> Array:
        """Return the output, (frames / stride, output_dim), of features (frames, input_dim).

        `vectors` has a vector, or a track of them, for each further input, such as "ivector".
        """
        self.check(features)
        (output,) = self._evaluate_together([_Input(features, vectors or {})])
        return output

    def many(self, utterances: Iterable[TaggedInput[Tag]]) -> Iterator[tuple[Tag, Array]]:
        """Yield each utterance's tag and output, in order. Features must have passed `check`."""
        tags: list[Tag] = []
        inputs: list[_Input] = []
        num_frames = 0
        for tag, features, vectors in utterances:
            tags.append(tag)
            inputs.append(_Input(features, vectors))
            num_frames += len(features)
            if num_frames >= _CALLS_SORTED_TOGETHER * self._frames_per_call:
                yield from zip(tags, self._evaluate_in_groups(inputs), strict=True)
                tags = []
                inputs = []
                num_frames = 0
        yield from zip(tags, self._evaluate_in_groups(inputs), strict=True)

    def streamed(
        self, utterances: Iterable[TaggedInput[Tag]]
    ) -> Iterator[tuple[Tag, Array | LongMatrix]]:
        """Do as `many` does, but compute a long utterance's output while it is being used."""
        for are_long, consecutive in groupby(utterances, _is_long):
            if not are_long:
                yield from self.many(consecutive)
                continue
            for tag, features, vectors in consecutive:
                shape = self._output_length(features), self.output_dim
                pieces = self._evaluate([_Input(features, vectors)])
                yield tag, LongMatrix(shape, (piece[:, 0] for piece in pieces))

    def less_priors(self, output: Array) -> Array:
        """Return the network's output less the log priors, if those are used."""
        return output if self._log_priors is None else output - self._log_priors

    def _output_length(self, features: Array) -> int:
        return math.ceil(len(features) / self._stride)

    def _evaluate_in_groups(self, inputs: Sequence[_Input]) -> list[Array]:
        outputs: dict[int, Array] = {}
        for group in self._groups([len(features) for features, _ in inputs]):
            results = self._evaluate_together([inputs[index] for index in group])
            outputs.update(zip(group, results, strict=True))
        return [outputs[index] for index in range(len(inputs))]

    def _groups(self, lengths: Sequence[int]) -> list[list[int]]:
        """Return the indexes of the utterances that are to share each call, longest first."""
        groups: list[list[int]] = []
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            group = groups[-1] if groups else []
            if group and self._can_join(lengths[group[0]], len(group), lengths[index]):
                group.append(index)
            else:
                groups.append([index])
        return groups

    def _can_join(self, longest: int, group_size: int, length: int) -> bool:
        """Whether an utterance of `length` frames can be padded to join a group."""
        if self._substitute:  # Its rounding may depend on all that a call holds.
            return False
        shortest_allowed = longest / _MOST_PADDING if self._is_causal else longest
        has_room = longest * (group_size + 1) <= self._frames_per_call
        return has_room and 0 < shortest_allowed <= length

    def _evaluate_together(self, inputs: Sequence[_Input]) -> list[Array]:
        """Return the output of each input. The first must be the longest."""
        lengths = [self._output_length(features) for features, _ in inputs]
        shape = lengths[0], len(inputs), self.output_dim
        output = as_array(LongMatrix(shape, self._evaluate(inputs)))
        return [
            np.ascontiguousarray(output[:length, index]) for index, length in enumerate(lengths)
        ]

    def _evaluate(self, inputs: Sequence[_Input]) -> Iterator[Array]:
        """Yield the output in pieces of shape (frames, inputs, dim), as long as the first input."""
        graph = self.network.graph
        if not (inputs[0].is_online and self._is_causal):
            return self._evaluate_pieces(inputs, self._piece_frames(len(inputs[0].features)))
        if graph.is_local:
            return self._evaluate_chunks(inputs)
        piece_frames = _rounded_up(_REACHES_PER_PIECE * graph.reach, self._chunk_frames)
        return self._evaluate_pieces(inputs, piece_frames)

    @torch.inference_mode()
    def _evaluate_chunks(self, inputs: Sequence[_Input]) -> Iterator[Array]:
        """Compute each chunk with its own context and i-vector, many chunks to a call."""
        network = self.network
        length = len(inputs[0].features)
        width = self._chunk_frames
        window = np.arange(-network.left_context, width - self._stride + 1 + network.right_context)
        piece_frames = width * max(1, self._frames_per_call // (width * len(inputs)))
        for start in range(0, length, piece_frames):
            end = min(start + piece_frames, length)
            chunks = [
                (utterance, range(first, first + width, self._stride))
                for first in range(start, end, width)
                for utterance in inputs
            ]
            tensors = self._further_tensors(chunks)
            tensors[network.graph.main_input] = self._batch(
                [
                    utterance.features.take(window + stretch.start, axis=0, mode="clip")
                    for utterance, stretch in chunks
                ]
            )
            output = self._run(tensors)
            # From (frames of a chunk, chunks * inputs, dim) to (frames, inputs, dim).
            by_chunk = output.reshape(len(output), -1, len(inputs), self.output_dim)
            in_order = by_chunk.transpose(0, 1).flatten(0, 1)
            yield self._scores(in_order[: math.ceil((end - start) / self._stride)])

    @torch.inference_mode()
    def _evaluate_pieces(self, inputs: Sequence[_Input], piece_frames: int) -> Iterator[Array]:
        """Compute one piece of every input in each call, carrying any recurrence on to the next."""
        network = self.network
        length = len(inputs[0].features)
        needs_memory = piece_frames < length and not network.graph.is_local
        memory = Memory(piece_frames) if needs_memory else None
        for start in range(0, length, piece_frames):
            last = min(start + piece_frames, length) - 1
            last -= last % self._stride  # As in Kaldi, no more is offered.
            extra_left = self._extra_left
            if start > 0:  # It overlaps the piece before, by as far as anything can look back.
                extra_left = min(network.graph.reach, start + self._extra_left)
            frames = np.arange(
                start - network.left_context - extra_left,
                last + 1 + network.right_context + self._extra_right,
            )
            stretch = range(start, last + 1, self._stride)
            tensors = self._further_tensors([(utterance, stretch) for utterance in inputs])
            padded = [features.take(frames, axis=0, mode="clip") for features, _ in inputs]
            tensors[network.graph.main_input] = self._batch(padded)
            yield self._scores(self._run(tensors, (extra_left, self._extra_right), memory))
            if memory:
                memory.advance()

    def _run(
        self,
        tensors: dict[str, torch.Tensor],
        extra_context: tuple[int, int] = (0, 0),
        memory: Memory | None = None,
    ) -> torch.Tensor:
        if self._substitute:
            name = self.network.graph.main_input
            left, right = extra_context  # Where there is any, it has no effect on this network.
            return self._substitute(tensors | {name: tensors[name][:, left : -right or None]})
        with cuda_products(self._device):
            (output,) = self.network.run(
                tensors, stride=self._stride, extra_context=extra_context, memory=memory
            ).values()
        return output

    def _further_tensors(self, batch: Sequence[tuple[_Input, range]]) -> dict[str, torch.Tensor]:
        """Return each further input, (batch, dim), for these stretches of these utterances."""
        first_utterance, _ = batch[0]
        return {
            name: self._batch([utterance.vector(name, stretch) for utterance, stretch in batch])
            for name in first_utterance.vectors
        }

    def _scores(self, output: torch.Tensor) -> Array:
        return self.less_priors(output.cpu().float().contiguous().numpy())

    def _batch(self, arrays: Sequence[Array]) -> torch.Tensor:
        return torch.as_tensor(np.stack(arrays), dtype=torch.float32, device=self._device)

    def _piece_frames(self, length: int) -> int:
        """Return the input frames in each piece: a multiple of the stride that splits evenly."""
        output_frames = math.ceil(length / (self._num_pieces(length) * self._stride))
        return max(1, output_frames) * self._stride

    def _num_pieces(self, length: int) -> int:
        if not self._is_causal:
            return 1
        graph = self.network.graph
        context = self.network.left_context + self.network.right_context
        ideal_frames = max(self._frames_per_call, _CONTEXTS_PER_PIECE * context)
        if not graph.is_local:
            ideal_frames = max(ideal_frames, _REACHES_PER_PIECE * graph.reach)
            if length <= _RECURRENT_PIECES_RUN_WHOLE * ideal_frames:
                return 1
        return max(1, round(length / ideal_frames))


def _rounded_up(frames: int, unit: int) -> int:
    return math.ceil(frames / unit) * unit


def _is_long(utterance: TaggedInput[Tag]) -> bool:
    _, features, _ = utterance
    return len(features) > _LONGEST_HELD
