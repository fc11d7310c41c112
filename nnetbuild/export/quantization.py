"""Making an ONNX model smaller and faster, with 8-bit matrix products."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from onnxruntime import quantization


def quantize(model: bytes, excluded_nodes: list[str]) -> bytes:
    """Return a serialized model with int8 weights in each MatMul that is not excluded."""
    # ONNX Runtime advises a step that does nothing for these graphs.
    with tempfile.TemporaryDirectory() as folder, _without_warnings():
        path = Path(folder, "int8.onnx")
        quantization.quantize_dynamic(
            onnx.load_model_from_string(model),
            path,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=True,  # Without VNNI, sums of full 8-bit products overflow.
            nodes_to_exclude=excluded_nodes,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        return path.read_bytes()


@contextmanager
def _without_warnings() -> Iterator[None]:
    level_before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(level_before)
