"""The packages that ONNX needs, which are an extra. This module imports neither."""

from importlib.util import find_spec

from nnetbuild.errors import InputError


def require_onnx(purpose: str) -> None:
    """Raise an InputError, which starts with `purpose`, unless they are installed."""
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError(f"{purpose} needs onnx and onnxruntime: pip install 'nnetbuild[onnx]'")
