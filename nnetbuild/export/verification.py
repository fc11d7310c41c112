"""Checking that ONNX Runtime computes from an exported model what the network does."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime
import torch

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, NnetbuildError, quoted
from nnetbuild.export.frame_grids import shortest_output
from nnetbuild.nnet.network import Network

_CHECKED_SHAPES = ((1, 0), (3, 19), (2, 60))  # Sequences, and frames beyond the fewest.
_POWER_FLOOR = 1e-4  # Added to an output's mean square, which may be 0.
_LOG_ONLY_ERRORS = 3  # ONNX Runtime's severity level.


def verify(
    model: bytes,
    network: Network,
    *,
    inputs: Mapping[str, bool],
    outputs: Sequence[str],
    stride: int,
    tolerance: float,
) -> float:
    """Run a serialized model and the network on random input, and return the largest error.

    `inputs` says whether each input has frames. An error is a root mean square, relative to that
    of the network's output. One above `tolerance` raises `NnetbuildError`.
    """
    session = start_session(model)
    random = np.random.default_rng(0)
    largest_error = 0.0
    fewest_frames = shortest_output(network.graph, outputs)
    for sequences, further_frames in _CHECKED_SHAPES:
        arrays = _random_inputs(random, network, inputs, sequences, fewest_frames + further_frames)
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        try:
            with torch.no_grad():
                expected = network.compute(tensors, outputs, frame_subsampling_factor=stride)
        except InputError:
            if not further_frames:  # A ReplaceIndex may take a frame beyond the context.
                continue
            raise
        for name, actual in zip(outputs, session.run(outputs, arrays), strict=True):
            error = _relative_error(actual, expected[name].numpy())
            if math.isnan(error) or error > tolerance:
                raise NnetbuildError(
                    f"in ONNX Runtime, {quoted(name)} differs from the network's by "
                    f"{error:.1e} of its size, so nothing is written"
                )
            largest_error = max(largest_error, error)
    return largest_error


def start_session(model: bytes) -> Any:
    """Return ONNX Runtime's session for a serialized model, with as many threads as torch has."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ONLY_ERRORS
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _random_inputs(
    random: np.random.Generator,
    network: Network,
    inputs: Mapping[str, bool],
    sequences: int,
    frames: int,
) -> dict[str, Array]:
    """Draw the inputs for so many frames of output, with their context."""
    length = network.left_context + frames + network.right_context
    arrays = {}
    for name, has_frames in inputs.items():
        dim = network.inputs[name]
        shape = (sequences, length, dim) if has_frames else (sequences, dim)
        arrays[name] = random.standard_normal(shape, np.float32)
    return arrays


def _relative_error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return math.inf
    error_power = np.mean(np.square(actual - expected))
    return float(np.sqrt(error_power / (np.mean(expected**2) + _POWER_FLOOR)))
