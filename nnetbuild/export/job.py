"""`nnetbuild export`: translate, perhaps quantize, and check the result before writing it."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization

from nnetbuild.errors import InputError, NnetbuildError, quoted, some_of
from nnetbuild.export.slices import by_slices
from nnetbuild.export.translation import Translation
from nnetbuild.io.atomic import write_bytes
from nnetbuild.nnet.network import Network

log = logging.getLogger(__name__)

_MOST_PARAMETERS = 500_000_000  # An ONNX file holds 2 GB.
_CHECKED_SHAPES = ((1, 1), (3, 20), (2, 61))  # Sequences and frames.
_TOLERANCE, _INT8_TOLERANCE = 1e-3, 0.5  # Of the output's root mean square.


def export_onnx(network: Network, path: Path, *, stride: int = 1, int8: bool = False) -> None:
    if network.num_parameters > _MOST_PARAMETERS:
        raise InputError(f"an ONNX file cannot hold more than {_MOST_PARAMETERS:,} parameters")
    network, main = network.eval(), network.graph.main_output
    contexts = {name: network.graph.context(name) for name in network.outputs}
    outputs = [
        main,
        *(
            name
            for name, own in contexts.items()
            if name != main and np.all(np.less_equal(own, contexts[main]))
        ),
    ]
    if others := [name for name in contexts if name not in outputs]:
        log.warning("%s need more context than %s, and are left out", some_of(others), quoted(main))
    translation = Translation(by_slices(network), outputs, stride)
    data = translation.model().SerializeToString()
    error = _checked(data, network, translation.inputs, outputs, stride, _TOLERANCE)
    if int8:
        data = _quantized(data, translation.sensitive)
        error = _checked(data, network, translation.inputs, outputs, stride, _INT8_TOLERANCE)
    write_bytes(path, data)
    log.info("wrote %s; on random input, ONNX Runtime differs by %.1e of the output", path, error)


def _quantized(data: bytes, excluded: list[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        disabled = logging.root.manager.disable
        logging.disable(logging.WARNING)  # It advises a step that does nothing for these graphs.
        try:
            quantization.quantize_dynamic(
                onnx.load_model_from_string(data),
                path := Path(folder, "int8.onnx"),
                op_types_to_quantize=["MatMul"],
                per_channel=True,
                reduce_range=True,  # Without VNNI, sums of full 8-bit products overflow.
                nodes_to_exclude=excluded,
                extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            )
        finally:
            logging.disable(disabled)
        return path.read_bytes()


def _checked(
    data: bytes,
    network: Network,
    has_frames: Mapping[str, bool],
    outputs: Sequence[str],
    stride: int,
    tolerance: float,
) -> float:
    """The largest error, relative to the output."""
    options, random = onnxruntime.SessionOptions(), np.random.default_rng(0)
    options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    errors = [0.0]
    for batch, frames in _CHECKED_SHAPES:
        length = network.left_context + frames + network.right_context
        inputs = {
            name: random.standard_normal(
                (batch, *[length] * timed, network.inputs[name]), np.float32
            )
            for name, timed in has_frames.items()
        }
        tensors = {name: torch.from_numpy(value) for name, value in inputs.items()}
        try:
            with torch.no_grad():
                expected = network.compute(tensors, outputs, frame_subsampling_factor=stride)
        except InputError:
            if frames == 1:  # Some networks need more than one, whatever their context.
                continue
            raise
        for name, actual in zip(outputs, session.run(outputs, inputs), strict=True):
            wanted = expected[name].numpy()
            difference = actual - wanted if actual.shape == wanted.shape else np.inf
            errors.append(
                float(np.sqrt(np.mean(np.square(difference)) / (np.mean(wanted**2) + 1e-4)))
            )
            if not errors[-1] <= tolerance:
                raise NnetbuildError(
                    f"in ONNX Runtime, {quoted(name)} differs from the network's by "
                    f"{errors[-1]:.1e} of its size, so nothing is written"
                )
    return max(errors)
